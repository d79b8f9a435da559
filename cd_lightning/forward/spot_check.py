"""Compares a few rows of real batches with the plain forward pass.

The self-check sees only the shapes of its own small sample, and a kernel can be wrong on others.
"""

import random
from collections.abc import Iterator, Sequence

from torch import Tensor

from cd_lightning.forward.batch_size import BatchSize
from cd_lightning.forward.fallbacks import WrongBatchError
from cd_lightning.forward.passes import PLAIN, Batch, BatchingStrategy, Passes
from cd_lightning.forward.requests import Request
from cd_lightning.forward.tolerance import OF_BATCH

SHARE = 0.02  # Of the batches' work, which the comparisons may add.
UNCHECKED_TOKENS = 512  # Less work than this is about as small as the self-check's sample.


class SpotCheck:
    """Runs batches, and compares two rows of one whenever `SHARE` of the work has paid for it.

    The first comparison is made on credit. Each strategy has one account for batches with edits
    and one for those without, so that each kind is compared early on.
    """

    def __init__(self, passes: Passes, size: BatchSize) -> None:
        self._passes = passes
        self._size = size

    def run(self, strategy: BatchingStrategy, requests: Sequence[Request]) -> Iterator[Batch]:
        """As `Passes.run`, but raises `WrongBatchError` in place of a batch that is wrong."""
        batches = self._passes.run(strategy, requests, self._size)
        if strategy == PLAIN:
            yield from batches
            return
        credits = self._passes.llm.check_results.credits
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

        def plain() -> Tensor:
            return self._passes.for_check(PLAIN, [request])[request]

        expected = plain()
        if not expected.isfinite().all():  # That is the dtype's fault, which the caller reports.
            return
        llm = self._passes.llm
        if excess := OF_BATCH.excess(llm, found, expected, plain):
            fault = f"was off by {excess:.1e} on a real batch"
            llm.check_results.faults[strategy.name] = fault
            raise WrongBatchError(strategy.name, fault)
