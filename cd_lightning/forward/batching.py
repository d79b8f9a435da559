"""Sends requests through the LLM by the best pass, in batches that fit the memory and the clock."""

import logging
from collections.abc import Iterator, Sequence

import torch

from cd_lightning.base.devices import is_out_of_memory, release_memory
from cd_lightning.config.errors import InputError, Notice, described
from cd_lightning.forward.passes import Batch, Passes
from cd_lightning.forward.requests import Request, sites_of
from cd_lightning.forward.self_check import Pass, choose_pass
from cd_lightning.llm.architecture import input_device, longest_batchable, text_config
from cd_lightning.llm.loading import SMALLER

CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 8192
# A killed run loses the batch that it was in. So a batch that takes longer than this is made
# smaller, though not so small that the time goes to fetching weights.
BATCH_SECONDS = 5.0
EFFICIENT_TOKENS = 64
THREAD_FLOP = 2e11  # What one CPU thread does in somewhat less than that time.
FEWEST_TOKENS = 8

log = logging.getLogger(__name__)


class Batcher:
    """Runs requests in batches, by the fastest pass that holds.

    After `batches`, `check_tokens` and `notices` tell of the self-check and of fallbacks.
    """

    def __init__(self, passes: Passes, causal: bool) -> None:
        self._passes, self._causal, llm = passes, causal, passes.llm
        # int8 picks its outliers per batch, so a prompt's state would depend on its neighbours.
        int8 = any(type(module).__name__ == "Linear8bitLt" for module in llm.modules())
        self._horizon = 0 if int8 else longest_batchable(text_config(llm.config))
        # Offloaded weights are fetched once per batch, however small it is.
        self._paced = not any(each.is_meta for each in llm.parameters())
        self._size = GPU_BATCH_TOKENS
        if input_device(llm).type == "cpu":
            self._size = CPU_BATCH_TOKENS
            flop = 2 * llm.num_parameters(exclude_embeddings=True) * self._size
            self._pace(flop / THREAD_FLOP / torch.get_num_threads())
        self._chosen: dict[frozenset[str], Pass] = {}  # By the sites that were tried.
        self.check_tokens = 0
        self.notices: list[Notice] = []

    def batches(self, requests: Sequence[Request]) -> Iterator[Batch]:
        llm = self._passes.loaded
        for each in requests:
            each.check(len(llm.layers))
        yield from self._finish([r for r in requests if len(r.ids) <= self._horizon], None)
        yield from self._finish(
            [r for r in requests if len(r.ids) > self._horizon], self._passes.plain
        )
        self.notices += [each for each in llm.notices if each not in self.notices]

    def _finish(self, requests: Sequence[Request], run: Pass | None) -> Iterator[Batch]:
        """Starts the pass again on what is left, whenever the batches change."""
        left = dict.fromkeys(requests)
        while left:
            try:
                run = run or self._choose(list(left))
                for batch in run(list(left), self._size):
                    for request in batch.states:
                        del left[request]
                    yield batch
                    if self._pace(batch.seconds / BATCH_SECONDS):
                        break
                continue
            except InputError:
                raise
            except Exception as error:  # Models fail in every possible way.
                run = self._recover(error, run, max(len(each.ids) for each in left))
            release_memory()  # Not before now, since the error held on to the batch.

    def _choose(self, requests: Sequence[Request]) -> Pass:
        if (sites := frozenset(sites_of(requests))) in self._chosen:
            return self._chosen[sites]
        choice = choose_pass(self._passes, requests, self._size, self._causal)
        if choice.tokens:
            self._chosen[sites] = choice.run
        self.check_tokens += choice.tokens
        self.notices += choice.notices
        return choice.run

    def _pace(self, overtime: float) -> bool:
        """Halves the batches until `overtime`, a ratio, would be 1. True if they changed."""
        before = self._size
        while self._paced and overtime > 1 and self._size > EFFICIENT_TOKENS:
            self._size, overtime = self._size // 2, overtime / 2
        return self._size != before

    def _recover(self, error: Exception, run: Pass | None, longest: int) -> Pass | None:
        """The pass to go on with. `None` is the self-check's choice, when it has made one."""
        plain = self._passes.plain
        if is_out_of_memory(error):
            if run == plain or self._size <= FEWEST_TOKENS:
                raise InputError(
                    f"Out of memory, even with one prompt at a time, of up to {longest:,} tokens. "
                    f"Lower --data.max_tokens. {SMALLER}."
                ) from error
            self._size //= 2
            log.warning("Out of memory. Going on with batches of %d tokens.", self._size)
            return run
        if run in (None, plain):
            raise InputError(
                f"The LLM's plain forward pass failed on prompts of up to {longest:,} tokens: "
                f"{described(error)}. Lower --data.max_tokens, or try another --data.dtype, "
                "--data.quantization or --data.llm."
            ) from error
        message = f"A batch raised {type(error).__name__}. The rest went one prompt at a time."
        self.notices.append(Notice("slow_path", message))
        self._chosen = dict.fromkeys(self._chosen, plain)
        return plain
