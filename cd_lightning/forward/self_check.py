"""Picks the fastest pass that agrees with the plain one, since no list of models can be trusted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.base.devices import is_out_of_memory
from cd_lightning.config.errors import Notice
from cd_lightning.forward.forks import can_fork
from cd_lightning.forward.passes import Batch, Passes
from cd_lightning.forward.requests import Read, Request
from cd_lightning.forward.tree import build_tree

PROMPTS = 3
TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}

Pass = Callable[[Sequence[Request], int], Iterator[Batch]]


@dataclass(frozen=True)
class Choice:
    """The pass to use, the tokens that finding it took, and why it is not the fastest."""

    run: Pass
    tokens: int = 0
    notices: tuple[Notice, ...] = ()


def choose_pass(
    passes: Passes, requests: Sequence[Request], batch_tokens: int, causal: bool
) -> Choice:
    """The fastest pass that agrees with the plain one on some of the requests.

    Only a `causal` model can share prefixes. So few requests as the check takes go plainly.
    """
    if len(requests) <= PROMPTS:
        return Choice(passes.plain)
    trial, tokens = _trial(requests), 0
    prompts = {each.ids for each in trial}

    def states(batches: Iterable[Batch]) -> dict[Request, Tensor]:
        nonlocal tokens
        found: dict[Request, Tensor] = {}
        for batch in batches:
            tokens += batch.tokens
            found |= batch.states
        return found

    def fault(run: Pass, size: int) -> str | None:
        try:
            found = states(run(trial, size))
        except Exception as error:  # Models reject what they cannot do in every possible way.
            if is_out_of_memory(error) and size <= batch_tokens:
                raise  # No fault of the pass: the caller tries smaller batches.
            return f"raised {type(error).__name__}"
        worst = float(torch.cat([_errors(found[each], expected[each]) for each in trial]).max())
        return None if worst <= TOLERANCE[passes.llm.dtype] else f"was off by {worst:.1e}"

    def best_fault(run: Pass, size: int) -> str | None:
        """With the faster products if they pass, and else without them."""
        passes.sped_up = speedable
        if (found := fault(run, size)) is None or not speedable:
            return found
        passes.sped_up = []
        return fault(run, size)

    expected, speedable = states(passes.plain(trial)), passes.sped_up
    faults = []
    if causal and any(each.edits for each in requests) and all(map(can_fork, requests)):
        if (fork_fault := best_fault(passes.forked, batch_tokens)) is None:
            return Choice(passes.forked, tokens)
        faults.append(f"starting at the edited layer {fork_fault}")
    if causal:
        # At least two batches, so that the keys handed from one to the next are tried too.
        tree_fault = best_fault(
            passes.tree, min(batch_tokens, len(build_tree(list(prompts))) * 2 // 3)
        )
        if tree_fault is None:
            return Choice(passes.tree, tokens, _notices(faults, "All layers were computed"))
        faults.append(f"prefix sharing {tree_fault}")
    run, instead = passes.padded, "Slower padded batches were used"
    if padded_fault := best_fault(passes.padded, len(trial) * max(map(len, prompts))):
        faults.append(f"padding {padded_fault}")
        run, instead = passes.plain, "Prompts went one at a time"
    return Choice(run, tokens, _notices(faults, instead))


def _notices(faults: list[str], instead: str) -> tuple[Notice, ...]:
    message = f"Checked against the plain forward pass, {', and '.join(faults)}. {instead} instead."
    return (Notice("slow_path", message),) if faults else ()


def _trial(requests: Sequence[Request]) -> list[Request]:
    """The shortest, a middling and the longest request, and some of each kind of read and edit."""
    by_length = sorted(requests, key=lambda each: len(each.ids))
    kinds = defaultdict(list)
    for at, (_, read, edits) in enumerate(by_length):
        where = {(edit.site, min(edit.layer, 2)) for edit in edits}
        kinds[read.site, read.pooling, read.positions is None, *where].append(at)
    # Two with edits of one kind, since one must not reach the other.
    places = [at for kind, own in kinds.items() for at in (own[-1], *own[: len(kind) > 3])]
    # A twin that forks at the very token that is read, where a leak between branches shows most.
    ids, read, edits = by_length[0]
    twin = Request((*ids[:-1], abs(ids[-1] - 1)), Read(read.site), edits)
    chosen = (by_length[at] for at in (0, len(requests) // 2, -1, *places))
    return list(dict.fromkeys([twin, by_length[0]._replace(read=twin.read), *chosen]))


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Each layer's relative error. Both are [layers, width]."""
    errors: Tensor = (found.float() - expected).norm(dim=-1)
    sizes: Tensor = expected.float().norm(dim=-1)
    return errors / sizes.clamp(min=1e-30)
