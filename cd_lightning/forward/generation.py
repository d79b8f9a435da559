"""Generates many prompts' responses in batches, each checked against the plain forward pass."""

import logging
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from cd_lightning.base.devices import (
    exact_inference,
    is_out_of_memory,
    release_memory,
    without_cudnn_attention,
)
from cd_lightning.config.errors import InputError, Notice, described
from cd_lightning.forward.greedy import Generated, GreedyDecoder
from cd_lightning.forward.linear_kernels import fast_products, layers_to_speed_up
from cd_lightning.forward.tolerance import is_rounding
from cd_lightning.llm.architecture import (
    hidden_width,
    input_device,
    longest_batchable,
    text_config,
)
from cd_lightning.llm.endings import Ending
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.loading import MEMORY_ADVICE
from cd_lightning.llm.quantization import computes_in_int8
from cd_lightning.llm.token_ids import TokenIds

# A batch's most rows, and its most prompt tokens to compute. A killed run loses one batch.
CPU_BATCH = (128, 4096)
GPU_BATCH = (512, 65536)
# How far a response's log-probabilities may lie from the plain pass's, on average.
TOLERANCE = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.5}
# And the most that they may, where the plain pass's own rounding moves them about as far.
CEILING = {torch.float64: 1e-3, torch.float32: 0.1, torch.float16: 1.0, torch.bfloat16: 1.0}
WORK_VECTORS = 32  # Of a prompt's token inside one layer, each as wide as the model.
Strategy = Literal["shrinking", "padded", "single"]
_SLOWER: dict[Strategy, Strategy] = {"shrinking": "padded", "padded": "single"}

log = logging.getLogger(__name__)


class Generator:
    """Generates with the fastest strategy that agrees with the plain pass, within `memory` bytes.

    Attributes:
        notices: Warnings for the user, such as that prompts had to go one at a time.
    """

    def __init__(self, llm: LoadedLlm, ending: Ending, max_new_tokens: int, memory: float) -> None:
        self._llm = llm
        self._decoder = GreedyDecoder(llm, ending, max_new_tokens)
        self._max_new_tokens = max_new_tokens
        self._memory = memory
        self._device = input_device(llm.tower)
        self._text_config = text_config(llm.tower.config)
        self._most_rows, self._most_tokens = CPU_BATCH if self._device.type == "cpu" else GPU_BATCH
        self._fast_layers = layers_to_speed_up(llm.tower)
        # int8 picks its outliers per batch, so a response would depend on its neighbours.
        is_int8 = computes_in_int8(llm.tower)
        self._strategy: Strategy = "single" if is_int8 else "shrinking"
        self.notices: list[Notice] = []

    def batches(self, prompts: Sequence[TokenIds]) -> Iterator[dict[TokenIds, Generated]]:
        """Yields what followed each prompt. The longest come first, so a lack of memory shows."""
        left = sorted(prompts, key=lambda ids: (-len(ids), ids))
        while left:
            batch = left[: self._batch_size(left)]
            found = self._attempt(batch)
            if found is None:
                release_memory()
                continue
            yield dict(zip(batch, found, strict=True))
            del left[: len(batch)]

    def _batch_size(self, left: Sequence[TokenIds]) -> int:
        """How many of the next prompts go together."""
        longest = len(left[0])
        length = longest + self._max_new_tokens
        if self._strategy == "single" or length > longest_batchable(self._text_config):
            return 1
        computed = longest
        if self._strategy == "shrinking":
            computed -= self._decoder.shared_prefix(left[: self._most_rows])
        vector_bytes = hidden_width(self._text_config) * self._llm.tower.dtype.itemsize
        # Keys and values in every layer, a layer's work, and a few copies of one step's logits.
        row_bytes = vector_bytes * (2 * len(self._llm.layers) * length + WORK_VECTORS * computed)
        row_bytes += 4 * 4 * self._text_config.vocab_size
        most = min(self._most_rows, self._most_tokens // computed, int(self._memory / row_bytes))
        batches = -(-len(left) // max(1, most))
        return -(-len(left) // batches)  # Of one size, so that no small batch is left over.

    def _attempt(self, prompts: list[TokenIds]) -> list[Generated] | None:
        """Runs one batch. After a fault it prepares a safer next try, and returns None."""
        try:
            with exact_inference(self._device), without_cudnn_attention():
                if len(prompts) == 1:
                    return self._decoder.padded(prompts)
                is_shrinking = self._strategy == "shrinking"
                decode = self._decoder.shrinking if is_shrinking else self._decoder.padded
                with fast_products(self._fast_layers if is_shrinking else []):
                    found = decode(prompts)
                fault = self._fault(prompts, found)
        except Exception as failure:  # Models fail in every possible way.
            self._recover(failure, prompts)
            return None
        if fault is None:
            return found
        self._slow_down(fault)
        return None

    def _fault(self, prompts: list[TokenIds], found: list[Generated]) -> str | None:
        """How one row's log-probabilities differ from the plain pass's, unless it is by rounding.

        It is the row that a fault would hit most: the most padded, with the longest response.
        """
        rows = zip(prompts, found, strict=True)
        prompt, row = min(rows, key=lambda each: (len(each[0]), -len(each[1].tokens)))

        def plain_log_probs() -> Tensor:
            """[2, tokens]: those of the row's tokens, and of the likeliest ones."""
            plain = self._decoder.plain_log_probs(prompt, row.tokens).cpu()
            return torch.stack([plain[range(len(plain)), row.tokens], plain.amax(-1)])

        expected = plain_log_probs()

        def error_of(log_probs: Tensor) -> Tensor:
            return (log_probs - expected).abs().amax(0).mean(0, keepdim=True)

        def error_of_plain_pass() -> Tensor:
            return error_of(plain_log_probs())

        error = error_of(torch.tensor(row.log_probs))
        dtype = self._llm.tower.dtype
        if is_rounding(self._llm, error, TOLERANCE[dtype], error_of_plain_pass, CEILING[dtype]):
            return None
        return f"was off by {float(error):.1e} against the plain forward pass"

    def _recover(self, failure: Exception, prompts: list[TokenIds]) -> None:
        longest = len(prompts[0])
        if len(prompts) > 1 and is_out_of_memory(failure):
            self._most_rows = len(prompts) // 2
            log.warning("Out of memory. Going on with batches of %d prompts.", self._most_rows)
        elif len(prompts) > 1:
            self._slow_down(f"raised {type(failure).__name__}")
        elif is_out_of_memory(failure):
            raise InputError(
                f"Out of memory, even with one prompt at a time, of up to {longest:,} tokens. "
                f"Lower --data.max_tokens or --data.max_new_tokens. {MEMORY_ADVICE}."
            ) from failure
        else:
            raise InputError(
                f"The LLM failed to generate after a prompt of {longest:,} tokens: "
                f"{described(failure)}. Lower --data.max_tokens, or try another --data.dtype, "
                "--data.quantization or --data.llm."
            ) from failure

    def _slow_down(self, fault: str) -> None:
        self._strategy = _SLOWER[self._strategy]
        if self._strategy == "single":
            message = f"Generating in batches {fault}. Prompts were answered one at a time instead."
            self.notices.append(Notice("slow_path", message))
