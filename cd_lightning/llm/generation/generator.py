"""Generates many prompts' responses in batches, each checked against the plain forward pass."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cd_lightning.base.devices import (
    exact_inference,
    release_memory,
    without_cudnn_attention,
)
from cd_lightning.llm.architecture import (
    hidden_width,
    is_hybrid,
    longest_batchable,
)
from cd_lightning.llm.generation.endings import Ending
from cd_lightning.llm.generation.greedy import Generated, GreedyDecoder
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.fallbacks import Fallbacks
from cd_lightning.llm.passes.linear_kernels import fast_products, layers_to_speed_up
from cd_lightning.llm.passes.tolerance import OF_RESPONSE
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.llm.weights.placement import computes_in_int8

# A batch's most rows, and its most prompt tokens to compute. A killed run loses one batch.
CPU_BATCH = (128, 4096)
GPU_BATCH = (512, 65536)
WORK_VECTORS = 32  # Of a prompt's token inside one layer, each as wide as the model.
KEY_VECTORS = 4  # The same for any token, as a layer extends its cache and copies it for each head.


class Generator:
    """Generates with the fastest strategy that agrees with the plain pass, within `memory` bytes.

    Attributes:
        notices: Warnings for the user, such as that prompts had to go one at a time.
        faults: What went wrong with each strategy that was given up.
    """

    def __init__(self, llm: LoadedLlm, ending: Ending, max_new_tokens: int, memory: float) -> None:
        self._llm = llm
        self._decoder = GreedyDecoder(llm, ending, max_new_tokens)
        self._max_new_tokens = max_new_tokens
        self._memory = memory
        self._most_rows, self._most_tokens = CPU_BATCH if llm.device.type == "cpu" else GPU_BATCH
        self._rows = 1  # Of the latest batch.
        self._fast_layers = layers_to_speed_up(llm.tower)
        self._strategies = () if computes_in_int8(llm.tower) else ("shrinking", "left_padded")
        # Some let even the pads before a prompt into their state, and in 16 bits no check sees it.
        self._may_pad = not is_hybrid(llm.text) or llm.tower.dtype.itemsize > 2
        self._fallbacks = Fallbacks(llm, self._halve, "--data.max_tokens or --data.max_new_tokens")
        self.notices = llm.notices
        self.faults = self._fallbacks.faults

    def batches(self, prompts: Sequence[TokenIds]) -> Iterator[dict[TokenIds, Generated]]:
        """Yields what followed each prompt. The longest come first, so a lack of memory shows."""
        left = sorted(prompts, key=lambda ids: (-len(ids), ids))
        while left:
            strategy, notices = self._fallbacks.choose(self._strategies)
            self._llm.note(*notices)
            found = self._attempt(strategy, left)
            if found is None:
                release_memory()
                continue
            yield dict(zip(left, found, strict=False))
            del left[: len(found)]

    def _batch_size(self, strategy: str, left: Sequence[TokenIds]) -> int:
        """How many of the next prompts go together."""
        llm = self._llm
        longest = len(left[0])
        length = longest + self._max_new_tokens
        if strategy == "plain" or len(left) == 1 or length > longest_batchable(llm.text):
            return 1
        if not self._may_pad:
            left = [ids for ids in left if len(ids) == longest]
        computed = longest
        if strategy == "shrinking":
            computed -= self._decoder.shared_prefix(left[: self._most_rows])
        vector_bytes = hidden_width(llm.text) * llm.tower.dtype.itemsize
        token_bytes, state_bytes = self._decoder.cache_bytes
        # The cache, a layer's work, and a few copies of one step's logits.
        row_bytes = state_bytes + token_bytes * length
        row_bytes += vector_bytes * (KEY_VECTORS * length + WORK_VECTORS * computed)
        row_bytes += 4 * 4 * llm.text.vocab_size
        most = min(self._most_rows, self._most_tokens // computed, int(self._memory / row_bytes))
        batches = -(-len(left) // max(1, most))
        return -(-len(left) // batches)  # Of one size, so that no small batch is left over.

    def _halve(self) -> bool:
        self._most_rows = self._rows // 2
        return self._most_rows > 0

    def _attempt(self, strategy: str, left: list[TokenIds]) -> list[Generated] | None:
        """Runs the next batch. After a fault it prepares a safer next try, and returns None."""
        try:
            with exact_inference(self._llm.device), without_cudnn_attention():
                self._rows = self._batch_size(strategy, left)
                prompts = left[: self._rows]
                strategy = strategy if len(prompts) > 1 else "plain"
                if strategy == "shrinking":
                    with fast_products(self._fast_layers):
                        found = self._decoder.shrinking(prompts)
                else:
                    found = self._decoder.padded(prompts)
                if strategy == "plain" or not (excess := self._excess(prompts, found)):
                    return found
            self._fallbacks.faults[strategy] = f"was off by {excess:.1e}"
        except Exception as error:  # Models fail in every possible way.
            self._fallbacks.recover(error, strategy, len(left[0]))
        return None

    def _excess(self, prompts: list[TokenIds], found: list[Generated]) -> float | None:
        """How far one row's log-probabilities are from the plain pass's, unless it is by rounding.

        It is the row that a fault would hit most: the most padded, with the longest response.
        """
        rows = zip(prompts, found, strict=True)
        prompt, row = min(rows, key=lambda each: (len(each[0]), -len(each[1].tokens)))

        def plain() -> Tensor:
            """[2, tokens]: the log-probabilities of the row's tokens, and of the likeliest ones."""
            every = self._decoder.plain_log_probs(prompt, row.tokens).cpu()
            return torch.stack([every[range(len(every)), row.tokens], every.amax(-1)])

        return OF_RESPONSE.excess(self._llm, torch.tensor(row.log_probs), plain(), plain)
