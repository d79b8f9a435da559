"""Picks the fastest batching strategy whose states agree with the plain forward pass.

It is tried on the model at hand, since no list of models that support a strategy can be trusted.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.base.devices import is_out_of_memory
from cd_lightning.config.errors import Notice
from cd_lightning.forward.forks import can_fork
from cd_lightning.forward.near_ties import NearTies
from cd_lightning.forward.passes import PLAIN, BatchingStrategy, Passes, StrategyName
from cd_lightning.forward.requests import Read, Request
from cd_lightning.forward.tolerance import (
    TOLERANCE,
    is_rounding,
    relative_errors,
)
from cd_lightning.forward.tree import build_tree
from cd_lightning.llm.architecture import has_experts, text_config

MAX_UNCHECKED_PROMPTS = 3  # Up to this many prompts cost less one at a time than a self-check.
# Of longer prompts, the sample has only the longest. `SpotCheck` compares some of the others.
SHORT_PROMPT = 32
# For the user's notice: what each strategy is called when it fails, and what is said when it is
# used in place of a faster one.
_WORDING = {
    "forked": ("starting at the edited layer", ""),
    "tree": ("prefix sharing", "All layers were computed"),
    "padded": ("padding", "Slower padded batches were used"),
}


@dataclass(frozen=True)
class StrategyChoice:
    """The strategy for prompts of up to `longest` tokens. `notices` say why no faster one is."""

    strategy: BatchingStrategy
    longest: int
    notices: tuple[Notice, ...] = ()


class SelfCheck:
    """Compares the strategies on a sample of the requests. `tokens` counts the tokens it ran."""

    def __init__(self, passes: Passes, requests: Sequence[Request]) -> None:
        self.tokens = 0
        self._passes = passes
        self._requests = requests
        self._sample = _sample(requests)
        self._tolerance = TOLERANCE[passes.llm.dtype]
        is_mixture = has_experts(text_config(passes.llm.config))
        self._ties = NearTies(passes.loaded.layers, self._tolerance) if is_mixture else None
        self._expected = self._states(PLAIN, self._sample, records_ties=True)

    def choose(self, batch_tokens: int, causal: bool) -> StrategyChoice:
        """Tries the strategies from the fastest on, until one agrees with the plain pass."""
        longest = max(len(each.ids) for each in self._sample)
        on_real_batches = self._passes.loaded.check_results.faults
        may_speed_up = self._passes.layers_to_speed_up and not on_real_batches
        fast_products_options = (True, False) if may_speed_up else (False,)
        faults: list[str] = []
        for name, size in self._candidates(batch_tokens, causal, longest).items():
            description, instead = _WORDING[name]
            if known := known_fault(name, on_real_batches):
                faults.append(f"{description} {known}")
                continue
            for fast_products in fast_products_options:
                strategy = BatchingStrategy(name, fast_products)
                fault = self._fault(strategy, size, should_fit=size <= batch_tokens)
                if fault is None:
                    notices = _notices(faults, instead, bool(on_real_batches))
                    return StrategyChoice(strategy, longest, notices)
            faults.append(f"{description} {fault}")
        notices = _notices(faults, "Prompts went one at a time", bool(on_real_batches))
        return StrategyChoice(PLAIN, longest, notices)

    def _candidates(self, batch_tokens: int, causal: bool, longest: int) -> dict[StrategyName, int]:
        """The strategies to try, fastest first, each with the batch size to try it at."""
        sizes: dict[StrategyName, int] = {}
        if causal:  # Otherwise a prefix's states depend on what follows, and cannot be shared.
            has_edits = any(each.edits for each in self._requests)
            if has_edits and all(map(can_fork, self._requests)):
                sizes["forked"] = batch_tokens
            # The tree gets at least two batches, so that the keys that it hands on are tried too.
            n_nodes = len(build_tree([each.ids for each in self._sample]))
            sizes["tree"] = min(batch_tokens, n_nodes * 2 // 3)
        sizes["padded"] = len(self._sample) * longest
        return sizes

    def _fault(self, strategy: BatchingStrategy, size: int, should_fit: bool) -> str | None:
        """What goes wrong with a strategy, in words, or None if it agrees with the plain pass."""
        try:
            found = self._states(strategy, self._sample, size)
        except Exception as error:  # Models reject what they cannot do in every possible way.
            if is_out_of_memory(error) and should_fit:
                raise  # Not the strategy's fault: the caller tries smaller batches.
            return f"raised {type(error).__name__}"
        errors = {each: relative_errors(found[each], self._expected[each]) for each in self._sample}
        if all(self._is_rounding(request, own) for request, own in errors.items()):
            return None
        return f"was off by {float(torch.cat(list(errors.values())).max()):.1e}"

    def _is_rounding(self, request: Request, errors: Tensor) -> bool:
        def errors_of_plain_pass() -> Tensor:
            return relative_errors(self._states(PLAIN, [request])[request], self._expected[request])

        return is_rounding(self._passes.loaded, errors, self._tolerance, errors_of_plain_pass)

    def _states(
        self,
        strategy: BatchingStrategy,
        requests: Sequence[Request],
        size: int = 0,
        records_ties: bool = False,
    ) -> dict[Request, Tensor]:
        found: dict[Request, Tensor] = {}
        with self._ties.watching(records=records_ties) if self._ties else nullcontext():
            for batch in self._passes.run(strategy, requests, size):
                self.tokens += batch.tokens
                found |= batch.states
        return found


def known_fault(name: StrategyName, faults: dict[str, str]) -> str | None:
    """What a real batch has shown to be wrong with a strategy. Forks are built on the tree."""
    return faults.get(name) or (faults.get("tree") if name == "forked" else None)


def kind_of(request: Request) -> Hashable:
    """A key that is equal for requests that take the same code path through a pass."""
    _, read, edits = request
    where = frozenset((edit.site, min(edit.layer, 2), edit.replaces is None) for edit in edits)
    return read.site, read.pooling, read.positions is None, can_fork(request), where


def _notices(faults: list[str], instead: str, doubts_cache: bool) -> tuple[Notice, ...]:
    if not faults:
        return ()
    message = f"Checked against the plain forward pass, {', and '.join(faults)}. {instead} instead."
    if doubts_cache:
        message += (
            " What the step had stored was computed again. If earlier runs on this device stored "
            "states of this LLM, remove them with `cd-lightning cache`."
        )
    return (Notice("slow_path", message),)


def _sample(requests: Sequence[Request]) -> list[Request]:
    """The requests to check: two twins, the longest of each kind, and more if they are short."""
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
