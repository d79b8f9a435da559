"""Runs requests with the fastest correct batching strategy, and recovers when a batch fails."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from cd_lightning.base.devices import release_memory
from cd_lightning.config.errors import Notice
from cd_lightning.llm.architecture import longest_batchable
from cd_lightning.llm.passes.batch_size import BatchSize
from cd_lightning.llm.passes.checks import (
    MAX_UNCHECKED_PROMPTS,
    SelfCheck,
    SpotCheck,
    StrategyChoice,
    kind_of,
)
from cd_lightning.llm.passes.fallbacks import Fallbacks
from cd_lightning.llm.passes.strategies import PLAIN, Batch, BatchingStrategy, Passes
from cd_lightning.llm.requests import Request
from cd_lightning.llm.weights.placement import computes_in_int8


class Batcher:
    """Runs requests in batches, with the strategy that the self-check picks.

    A few rows of the batches are compared with the plain pass too. If one differs, `batches` raises
    `WrongBatchError`, and later calls do without that strategy. See `store/computing.py`.

    Attributes:
        notices: Warnings for the user, such as that a slower strategy had to be used.
    """

    def __init__(self, passes: Passes, causal: bool) -> None:
        llm = passes.llm
        self._passes = passes
        self._causal = causal
        self._one_at_a_time = computes_in_int8(llm.tower)
        self._size = BatchSize(llm)
        self._fallbacks = Fallbacks(llm, self._size.halve)
        self._spot_check = SpotCheck(passes, self._size)
        self.notices = llm.notices

    def states(self, requests: Iterable[Request]) -> dict[Request, Tensor]:
        """All requests' states at once, each [layers, width]."""
        found: dict[Request, Tensor] = {}
        for batch in self.batches(list(dict.fromkeys(requests))):
            found |= batch.states
        return found

    def stacked(self, rows: Sequence[Sequence[Request]]) -> list[Tensor]:
        """For each row, its requests' states in their order: [requests × layers, width]."""
        found = self.states(chain(*rows))
        return [torch.cat([found[request] for request in own]) for own in rows]

    def batches(self, requests: Sequence[Request]) -> Iterator[Batch]:
        """Yields batches until each distinct request has come out once, in any order."""
        llm = self._passes.llm
        for request in requests:
            request.check(len(llm.layers))
        limit = longest_batchable(llm.text)
        batchable = [each for each in requests if len(each.ids) <= limit]
        too_long = [each for each in requests if len(each.ids) > limit]
        yield from self._run_with_retries(batchable, None)
        yield from self._run_with_retries(too_long, PLAIN)
        if _trials(too_long) > MAX_UNCHECKED_PROMPTS:
            message = (
                f"Prompts of more than {limit:,} tokens went one at a time, since past "
                "that length the LLM rescales its positions by the longest prompt of a batch."
            )
            llm.note(Notice("slow_path", message))
        llm.note(*llm.check_results.notices)

    def _run_with_retries(
        self, requests: Sequence[Request], forced: BatchingStrategy | None
    ) -> Iterator[Batch]:
        """Runs the requests, and starts again on the unfinished ones whenever a batch fails."""
        unfinished = dict.fromkeys(requests)
        while unfinished:
            strategy = forced
            try:
                to_run = list(unfinished)
                if strategy is None:
                    strategy, to_run = self._choose_strategy(to_run)
                for batch in self._spot_check.run(strategy, to_run):
                    for request in batch.requests:
                        del unfinished[request]
                    yield batch
                    self._size.pace(batch.tokens // batch.passes, batch.seconds / batch.passes)
                continue
            except Exception as error:  # Models fail in every possible way.
                longest = max(len(each.ids) for each in unfinished)
                self._fallbacks.recover(error, strategy.name if strategy else None, longest)
            # Outside the `except`, since the error's traceback keeps the batch's tensors alive.
            release_memory()

    def _choose_strategy(self, requests: list[Request]) -> tuple[BatchingStrategy, list[Request]]:
        """Picks a strategy, and the requests to run with it next.

        A self-check holds for prompts up to the longest that it tried. A handful of longer ones
        run one at a time, since a new self-check would cost more.
        """
        if self._one_at_a_time or _trials(requests) == 1:
            return PLAIN, requests
        llm = self._passes.llm
        choices = llm.check_results.choices
        key = self._passes.layers, frozenset(map(kind_of, requests))
        choice = choices.get(key)
        if choice is None or self._fallbacks.fault(choice.strategy.name):
            choice = StrategyChoice(PLAIN, longest=0)
        unchecked = [each for each in requests if len(each.ids) > choice.longest]
        if _trials(unchecked) > MAX_UNCHECKED_PROMPTS:
            check = SelfCheck(self._passes, requests)
            choice = check.choose(self._fallbacks, int(self._size), self._causal)
            choices[key] = choice
        elif unchecked:
            return PLAIN, unchecked
        llm.note(*choice.notices)
        return choice.strategy, requests


def _trials(requests: Iterable[Request]) -> int:
    """The passes that the requests would take one at a time."""
    return sum(each.turns for each in requests)
