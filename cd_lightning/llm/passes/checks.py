"""The self-check and the spot check, which hold the fast paths to the plain forward pass.

The self-check picks the fastest batching strategy that agrees on the model at hand, since no list
of models that support a strategy can be trusted. It sees only the shapes of its own small sample,
and a kernel can be wrong on others. So the spot check compares a few rows of real batches too.
"""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from cd_lightning.base.devices import is_out_of_memory
from cd_lightning.config.errors import Notice
from cd_lightning.llm.architecture import has_experts
from cd_lightning.llm.passes.batch_size import BatchSize
from cd_lightning.llm.passes.fallbacks import Fallbacks, WrongBatchError
from cd_lightning.llm.passes.forks import can_fork
from cd_lightning.llm.passes.strategies import PLAIN, Batch, BatchingStrategy, Passes
from cd_lightning.llm.passes.tolerance import OF_BATCH, OF_SAMPLE, NearTies
from cd_lightning.llm.passes.tree import build_tree
from cd_lightning.llm.requests import Read, Request

MAX_UNCHECKED_PROMPTS = 3  # Up to this many prompts cost less one at a time than a self-check.
# Of longer prompts, the sample has only the longest. `SpotCheck` compares some of the others.
SHORT_PROMPT = 32


@dataclass(frozen=True)
class StrategyChoice:
    """The strategy for prompts of up to `longest` tokens. `notices` say why no faster one is."""

    strategy: BatchingStrategy
    longest: int
    notices: Sequence[Notice] = ()


class SelfCheck:
    """Compares the strategies with the plain pass, on a sample of the requests."""

    def __init__(self, passes: Passes, requests: Sequence[Request]) -> None:
        llm = passes.llm
        self._passes = passes
        self._requests = requests
        self._sample = _sample(requests)
        self._ties = NearTies(llm) if has_experts(llm.text) else None
        self._expected = self._states(PLAIN, self._sample, records_ties=True)

    def choose(self, fallbacks: Fallbacks, batch_tokens: int, causal: bool) -> StrategyChoice:
        """Tries the strategies from the fastest on, until one agrees with the plain pass."""
        longest = max(len(each.ids) for each in self._sample)
        sizes: dict[str, int] = {}  # The batch size to try each strategy at.
        if causal:  # Otherwise a prefix's states depend on what follows, and cannot be shared.
            has_edits = any(each.edits for each in self._requests)
            if has_edits and all(map(can_fork, self._requests)):
                sizes["forked"] = batch_tokens
            # The tree gets at least two batches, so that the keys that it hands on are tried too.
            n_nodes = len(build_tree([each.ids for each in self._sample]))
            sizes["tree"] = min(batch_tokens, n_nodes * 2 // 3)
        sizes["padded"] = len(self._sample) * longest
        was_wrong = self._passes.llm.check_results.faults
        may_speed_up = self._passes.layers_to_speed_up and not was_wrong
        passed = {"plain": PLAIN}

        def trial(name: str) -> str | None:
            for fast_products in (True, False) if may_speed_up else (False,):
                strategy = BatchingStrategy(name, fast_products)
                fault = self._fault(strategy, sizes[name], should_fit=sizes[name] <= batch_tokens)
                if fault is None:
                    passed[name] = strategy
                    break
            return fault

        name, notices = fallbacks.choose(sizes, trial)
        return StrategyChoice(passed[name], longest, notices)

    def _fault(self, strategy: BatchingStrategy, size: int, should_fit: bool) -> str | None:
        """What goes wrong with a strategy, in words, or None if it agrees with the plain pass."""
        try:
            found = self._states(strategy, self._sample, size)
        except Exception as error:  # Models reject what they cannot do in every possible way.
            if is_out_of_memory(error) and should_fit:
                raise  # Not the strategy's fault: the caller tries smaller batches.
            return f"raised {type(error).__name__}"
        for request, expected in self._expected.items():
            plain = partial(self._plain_states, request)
            if excess := OF_SAMPLE.excess(self._passes.llm, found[request], expected, plain):
                return f"was off by {excess:.1e}"
        return None

    def _plain_states(self, request: Request) -> Tensor:
        return self._states(PLAIN, [request])[request]

    def _states(
        self,
        strategy: BatchingStrategy,
        requests: Sequence[Request],
        size: int = 0,
        records_ties: bool = False,
    ) -> dict[Request, Tensor]:
        with self._ties.watching(records=records_ties) if self._ties else nullcontext():
            return self._passes.for_check(strategy, requests, size)


def kind_of(request: Request) -> Hashable:
    """A key that is equal for requests that take the same code path through a pass."""
    _, read, edits = request
    where = frozenset((edit.site, min(edit.layer, 2), edit.replaces is None) for edit in edits)
    return read.site, read.pooling, read.positions is None, can_fork(request), where


def _sample(requests: Sequence[Request]) -> list[Request]:
    """The requests to check: two twins, the longest of each kind, and more if they are short."""
    # Of an edit's turns, the first few take paths of their own, and the last skips the most.
    requests = [
        each.at_turn(turn)
        for each in requests
        for turn in sorted({*range(each.turns)[:3], each.turns - 1})
    ]
    by_length = sorted(requests, key=lambda each: len(each.ids))
    shortest = by_length[0]
    # Two prompts that differ only in the token that is read, where a leak between branches
    # shows most.
    ids = shortest.ids if shortest.edits else shortest.ids[:SHORT_PROMPT]
    last_token = Read(shortest.read.site)
    other_ids = (*ids[:-1], abs(ids[-1] - 1))
    sample = [Request(each, last_token, shortest.edits) for each in (other_ids, ids)]
    for request in (shortest, by_length[len(requests) // 2]):
        if len(request.ids) <= SHORT_PROMPT:
            sample.append(request)
    by_kind = defaultdict(list)
    for request in by_length:
        by_kind[kind_of(request)].append(request)
    for group in by_kind.values():
        sample.append(group[-1])
        if group[0].edits:  # A second one shows whether an edit leaks into another request.
            sample.append(group[0])
    return list(dict.fromkeys(sample))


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
                chance = random.Random(credit)
                # Kernels tend to go wrong at the end of a batch, in a tile that is not full.
                for request in dict.fromkeys([chance.choice(candidates), candidates[-1]]):
                    turn = chance.randrange(request.turns)
                    found = batch.states[request].chunk(request.turns)[turn].cpu()
                    self._compare(strategy, request.at_turn(turn), found)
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
