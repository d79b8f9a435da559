"""Runs requests with the fastest correct batching strategy, and recovers when a batch fails."""

import logging
import time
from collections.abc import Iterator, Sequence

from cd_lightning.base.devices import is_out_of_memory, release_memory
from cd_lightning.config.errors import InputError, Notice, described
from cd_lightning.forward.batch_size import BatchSize
from cd_lightning.forward.passes import PLAIN, Batch, BatchingStrategy, Passes
from cd_lightning.forward.requests import Request
from cd_lightning.forward.self_check import (
    MAX_UNCHECKED_PROMPTS,
    SelfCheck,
    StrategyChoice,
    kind_of,
    known_fault,
)
from cd_lightning.forward.spot_check import SpotCheck
from cd_lightning.llm.architecture import longest_batchable, text_config
from cd_lightning.llm.loading import MEMORY_ADVICE
from cd_lightning.llm.quantization import computes_in_int8

log = logging.getLogger(__name__)


class Batcher:
    """Runs requests in batches, with the strategy that the self-check picks.

    A few rows of the batches are compared with the plain pass too. If one differs, `batches` raises
    `WrongBatchError`, and later calls do without that strategy. See `store/redoing.py`.

    Attributes:
        check_tokens: The tokens that both checks have sent through the LLM so far.
        check_seconds: The time that both checks have taken so far.
        notices: Warnings for the user, such as that a slower strategy had to be used.
    """

    def __init__(self, passes: Passes, causal: bool) -> None:
        llm = passes.llm
        self._passes = passes
        self._causal = causal
        # int8 picks its outliers per batch, so a prompt's state would depend on its neighbours.
        self._one_at_a_time = computes_in_int8(llm)
        self._longest_batchable = longest_batchable(text_config(llm.config))
        self._size = BatchSize(llm)
        self.check_tokens = 0
        self.check_seconds = 0.0
        self.notices: list[Notice] = []

    def batches(self, requests: Sequence[Request]) -> Iterator[Batch]:
        """Yields batches until each distinct request has come out once, in any order."""
        llm = self._passes.loaded
        for request in requests:
            request.check(len(llm.layers))
        limit = self._longest_batchable
        batchable = [each for each in requests if len(each.ids) <= limit]
        too_long = [each for each in requests if len(each.ids) > limit]
        yield from self._run_with_retries(batchable, None)
        yield from self._run_with_retries(too_long, PLAIN)
        if len(too_long) > MAX_UNCHECKED_PROMPTS:
            message = (
                f"Prompts of more than {limit:,} tokens went one at a time, since past "
                "that length the LLM rescales its positions by the longest prompt of a batch."
            )
            self._note(Notice("slow_path", message))
        self._note(*llm.check_results.notices)

    def _run_with_retries(
        self, requests: Sequence[Request], forced: BatchingStrategy | None
    ) -> Iterator[Batch]:
        """Runs the requests, and starts again on the unfinished ones whenever a batch fails."""
        unfinished = dict.fromkeys(requests)
        spot_check = SpotCheck(self._passes, self._size, self._count_check)
        while unfinished:
            strategy = forced
            try:
                to_run = list(unfinished)
                if strategy is None:
                    strategy, to_run = self._choose_strategy(to_run)
                for batch in spot_check.run(strategy, to_run):
                    for request in batch.requests:
                        del unfinished[request]
                    yield batch
                    self._size.pace(batch.tokens, batch.seconds)
                continue
            except InputError:
                raise
            except Exception as error:  # Models fail in every possible way.
                self._recover(error, strategy, max(len(each.ids) for each in unfinished))
            # Outside the `except`, since the error's traceback keeps the batch's tensors alive.
            release_memory()

    def _choose_strategy(self, requests: list[Request]) -> tuple[BatchingStrategy, list[Request]]:
        """Picks a strategy, and the requests to run with it next.

        A self-check holds for prompts up to the longest that it tried. A handful of longer ones
        run one at a time, since a new self-check would cost more.
        """
        if self._one_at_a_time or len(requests) == 1:
            return PLAIN, requests
        results = self._passes.loaded.check_results
        choices = results.choices
        key = self._passes.layers, frozenset(map(kind_of, requests))
        choice = choices.get(key)
        if choice is None or known_fault(choice.strategy.name, results.faults):
            choice = StrategyChoice(PLAIN, longest=0)
        unchecked = [each for each in requests if len(each.ids) > choice.longest]
        if len(unchecked) > MAX_UNCHECKED_PROMPTS:
            started = time.perf_counter()
            check = SelfCheck(self._passes, requests)
            choice = check.choose(int(self._size), self._causal)
            choices[key] = choice
            self._count_check(check.tokens, time.perf_counter() - started)
        elif unchecked:
            return PLAIN, unchecked
        self._note(*choice.notices)
        return choice.strategy, requests

    def _recover(self, error: Exception, strategy: BatchingStrategy | None, longest: int) -> None:
        """Makes the next try use smaller batches or single prompts, or raises if nothing is left.

        `strategy` is None if the error came from the self-check.
        """
        if is_out_of_memory(error):
            if strategy == PLAIN or not self._size.halve():
                raise InputError(
                    f"Out of memory, even with one prompt at a time, of up to {longest:,} tokens. "
                    f"Lower --data.max_tokens. {MEMORY_ADVICE}."
                ) from error
            log.warning("Out of memory. Going on with batches of %d tokens.", int(self._size))
            return
        if strategy in (None, PLAIN):
            raise InputError(
                f"The LLM's plain forward pass failed on prompts of up to {longest:,} tokens: "
                f"{described(error)}. Lower --data.max_tokens, or try another --data.dtype, "
                "--data.quantization or --data.llm."
            ) from error
        message = f"A batch raised {type(error).__name__}. The rest went one prompt at a time."
        self._note(Notice("slow_path", message))
        self._one_at_a_time = True

    def _count_check(self, tokens: int, seconds: float) -> None:
        self.check_tokens += tokens
        self.check_seconds += seconds

    def _note(self, *notices: Notice) -> None:
        self.notices += [each for each in notices if each not in self.notices]
