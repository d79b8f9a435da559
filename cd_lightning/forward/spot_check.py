"""Compares a few rows of real batches with the plain forward pass.

The self-check sees only the shapes of its own small sample, and a kernel can be wrong on others.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from cd_lightning.config.errors import InputError
from cd_lightning.forward.batch_size import BatchSize
from cd_lightning.forward.near_ties import OppositeTies
from cd_lightning.forward.passes import PLAIN, Batch, BatchingStrategy, Passes
from cd_lightning.forward.requests import Request
from cd_lightning.forward.tolerance import (
    TOLERANCE,
    is_rounding,
    relative_errors,
)
from cd_lightning.llm.architecture import has_experts, text_config

SHARE = 0.02  # Of the batches' work, which the comparisons may add.
UNCHECKED_TOKENS = 512  # Less work than this is about as small as the self-check's sample.
# The worst of many rows rounds further off than the worst of the self-check's few.
SLACK = 3
LEAST_TOLERANCE = 1e-3


class WrongBatchError(InputError):
    """A batch disagreed with the plain pass, so its `strategy`'s earlier ones are in doubt too."""

    def __init__(self, strategy: str, fault: str) -> None:
        super().__init__(strategy, fault)
        self.strategy = strategy
        self.fault = fault

    def __str__(self) -> str:
        return (
            f"Checked against the plain forward pass, the {self.strategy} pass {self.fault}. "
            "Try another --data.dtype, or another version of torch."
        )


class SpotCheck:
    """Runs batches, and compares two rows of one whenever `SHARE` of the work has paid for it.

    The first comparison is made on credit. Each strategy has one account for batches with edits
    and one for those without, so that each kind is compared early on.

    Args:
        count: Is told the tokens and the seconds that each comparison took.
    """

    def __init__(
        self, passes: Passes, size: BatchSize, count: Callable[[int, float], None]
    ) -> None:
        self._count = count
        self._passes = passes
        self._size = size

    def run(self, strategy: BatchingStrategy, requests: Sequence[Request]) -> Iterator[Batch]:
        """As `Passes.run`, but raises `WrongBatchError` in place of a batch that is wrong."""
        batches = self._passes.run(strategy, requests, self._size)
        if strategy == PLAIN:
            yield from batches
            return
        credits = self._passes.loaded.check_results.credits
        # A fork's token skips half of the layers, on average.
        share = SHARE / 2 if strategy.name == "forked" else SHARE
        for batch in batches:
            edited = [each for each in batch.requests if each.edits]
            candidates = edited or list(batch.requests)
            account = (strategy.name, bool(edited))
            credit = credits.get(account, -share * UNCHECKED_TOKENS) + share * batch.tokens
            if candidates and credit >= 0:
                at_random = random.Random(credit).choice(candidates)
                # Kernels tend to go wrong at the end of a batch, in a tile that is not full.
                for request in dict.fromkeys([at_random, candidates[-1]]):
                    self._compare(strategy, request, batch.states[request])
                    credit -= self._size.cost_of_pass(len(request.ids))
            credits[account] = credit
            yield batch

    def _compare(self, strategy: BatchingStrategy, request: Request, found: Tensor) -> None:
        """Raises unless a request's states, [layers, width], are those of the plain pass."""
        expected = self._plain_states(request)
        if not expected.isfinite().all():  # That is the dtype's fault, which the caller reports.
            return
        llm = self._passes.loaded
        dtype = llm.tower.dtype
        errors = relative_errors(found, expected)
        allowed = torch.full_like(errors, max(SLACK * TOLERANCE[dtype], LEAST_TOLERANCE))

        def errors_of_plain_pass() -> Tensor:
            return relative_errors(self._plain_states(request), expected)

        if (errors > allowed).any() and has_experts(text_config(llm.tower.config)):
            # The batch's routers may have broken near ties otherwise. How far could that lead?
            with OppositeTies(TOLERANCE[dtype]):
                allowed += SLACK * errors_of_plain_pass().cummax(0).values
        if not is_rounding(llm, errors, allowed, errors_of_plain_pass):
            fault = f"was off by {float(errors.max()):.1e} on a real batch"
            llm.check_results.faults[strategy.name] = fault
            raise WrongBatchError(strategy.name, fault)

    def _plain_states(self, request: Request) -> Tensor:
        started = time.perf_counter()
        # Passes of its own, since the others are in the middle of a run.
        (batch,) = Passes(self._passes.loaded, self._passes.layers).run(PLAIN, [request], 0)
        states = batch.states[request]
        self._count(batch.tokens, time.perf_counter() - started)
        return states
