"""Picks the fastest pass that agrees with the plain one, since no list of models can be trusted."""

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
from cd_lightning.forward.passes import PLAIN, Passes, Way
from cd_lightning.forward.requests import Read, Request
from cd_lightning.forward.tree import build_tree
from cd_lightning.llm.architecture import has_experts, text_config

PROMPTS = 3
TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
SHALLOW = 12  # Past that many layers, 16 bits' tolerance grows as their root, as rounding does.


@dataclass(frozen=True)
class Choice:
    """The way to use for prompts of up to `longest` tokens, and why it is not the fastest."""

    way: Way
    longest: int
    notices: tuple[Notice, ...] = ()


class SelfCheck:
    """Compares the ways on some of the requests. `tokens` counts what that has taken."""

    def __init__(self, passes: Passes, requests: Sequence[Request]) -> None:
        self._passes, self._requests, self._trial = passes, requests, _trial(requests)
        self._tolerance, self.tokens = TOLERANCE[passes.llm.dtype], 0
        depths = torch.arange(1, 1 + (passes.layers or len(passes.loaded.layers)))
        growth = (depths / SHALLOW).clamp(min=1).sqrt() ** (passes.llm.dtype.itemsize == 2)
        self._allowed = self._tolerance * growth  # By layer. The head's input counts as the last.
        is_mixture = has_experts(text_config(passes.llm.config))
        self._ties = NearTies(passes.loaded.layers, self._tolerance) if is_mixture else None
        self._expected = self._states(PLAIN, 0)

    def choose(self, batch_tokens: int, causal: bool) -> Choice:
        """The fastest way that agrees with the plain one. Only a `causal` model shares prefixes."""
        prompts, requests = list({each.ids for each in self._trial}), self._requests
        longest, faults = max(map(len, prompts)), list[str]()
        # The tree gets at least two batches, so that the keys that it hands on are tried too.
        cut = min(batch_tokens, len(build_tree(prompts)) * 2 // 3)
        forks = causal and any(each.edits for each in requests) and all(map(can_fork, requests))
        ways = [
            *[("forked", batch_tokens, "starting at the edited layer", "")] * forks,
            *[("tree", cut, "prefix sharing", "All layers were computed")] * causal,
            ("padded", len(self._trial) * longest, "padding", "Slower padded batches were used"),
        ]
        for name, size, what, instead in ways:
            for sped_up in (True, False) if self._passes.speedable else (False,):
                way = Way(name, sped_up)  # type: ignore[arg-type]
                if (fault := self._fault(way, size, size <= batch_tokens)) is None:
                    return Choice(way, longest, _notices(faults, instead))
            faults.append(f"{what} {fault}")
        return Choice(PLAIN, longest, _notices(faults, "Prompts went one at a time"))

    def _fault(self, way: Way, size: int, should_fit: bool) -> str | None:
        try:
            found = self._states(way, size)
        except Exception as error:  # Models reject what they cannot do in every possible way.
            if is_out_of_memory(error) and should_fit:
                raise  # No fault of the pass: the caller tries smaller batches.
            return f"raised {type(error).__name__}"
        errors = [_errors(found[each], self._expected[each]) for each in self._trial]
        if all((each <= self._allowed[-len(each) :]).all() for each in errors):
            return None
        return f"was off by {float(torch.cat(errors).max()):.1e}"

    def _states(self, way: Way, size: int) -> dict[Request, Tensor]:
        found: dict[Request, Tensor] = {}
        with self._ties.watching(records=way == PLAIN) if self._ties else nullcontext():
            for batch in self._passes.run(way, self._trial, size):
                self.tokens += batch.tokens
                found |= batch.states
        return found


def kind_of(request: Request) -> Hashable:
    """Requests of one kind take the same path through a pass."""
    _, read, edits = request
    where = frozenset((edit.site, min(edit.layer, 2)) for edit in edits)
    return read.site, read.pooling, read.positions is None, can_fork(request), where


def _notices(faults: list[str], instead: str) -> tuple[Notice, ...]:
    message = f"Checked against the plain forward pass, {', and '.join(faults)}. {instead} instead."
    return (Notice("slow_path", message),) if faults else ()


def _trial(requests: Sequence[Request]) -> list[Request]:
    """The shortest, a middling and the longest request, and some of each kind of read and edit."""
    by_length = sorted(requests, key=lambda each: len(each.ids))
    kinds = defaultdict(list)
    for each in by_length:
        kinds[kind_of(each)].append(each)
    # Two with edits of one kind, since one must not reach the other.
    others = [each for own in kinds.values() for each in (own[-1], *own[: bool(own[0].edits)])]
    # A twin that forks at the very token that is read, where a leak between branches shows most.
    ids, read, edits = by_length[0]
    twin = Request((*ids[:-1], abs(ids[-1] - 1)), Read(read.site), edits)
    chosen = (by_length[at] for at in (0, len(requests) // 2, -1))
    return list(dict.fromkeys([twin, by_length[0]._replace(read=twin.read), *chosen, *others]))


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Each layer's relative error. Both are [layers, width]."""
    errors: Tensor = (found.float() - expected).norm(dim=-1)
    sizes: Tensor = expected.float().norm(dim=-1)
    return errors / sizes.clamp(min=1e-30)
