"""Picks the fastest pass that agrees with the plain one, since no list of models can be trusted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.base.errors import Notice
from cd_lightning.base.memory import is_out_of_memory
from cd_lightning.llm.options import TokenIds
from cd_lightning.llm.passes import Batch, Passes
from cd_lightning.llm.tree import build_tree

PROMPTS = 3
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}

Pass = Callable[[Sequence[TokenIds], int], Iterator[Batch]]


@dataclass(frozen=True)
class Choice:
    """The pass to use, the tokens that finding it took, and why it is not the fastest."""

    run: Pass
    tokens: int = 0
    notices: tuple[Notice, ...] = ()


def choose_pass(
    passes: Passes, prompts: Sequence[TokenIds], batch_tokens: int, causal: bool
) -> Choice:
    """Only a `causal` model can share prefixes. So few prompts as the check takes go plainly."""
    if len(prompts) <= PROMPTS:
        return Choice(passes.plain)
    by_length = sorted(prompts, key=len)
    trial = [by_length[0], by_length[len(prompts) // 2], by_length[-1]]
    # A twin that forks at the very token that is read, where a leak between branches shows most.
    twin = (*trial[0][:-1], abs(trial[0][-1] - 1))
    trial = list(dict.fromkeys([twin, *trial]))
    tokens = 0

    def states(batches: Iterable[Batch]) -> Tensor:
        nonlocal tokens
        found: dict[TokenIds, Tensor] = {}
        for batch in batches:
            tokens += batch.tokens
            found.update(zip(batch.prompts, batch.states, strict=True))
        return torch.stack([found[prompt] for prompt in trial])

    def fault(run: Pass, size: int) -> str | None:
        try:
            found = states(run(trial, size)).float()
        except Exception as error:  # Models reject what they cannot do in every possible way.
            if is_out_of_memory(error) and size <= batch_tokens:
                raise  # No fault of the pass: the caller tries smaller batches.
            return f"raised {type(error).__name__}"
        sizes = expected.float().norm(dim=-1).clamp(min=1e-30)
        worst = float(((found - expected).norm(dim=-1) / sizes).max())
        return None if worst <= TOLERANCE[expected.dtype] else f"was off by {worst:.1e}"

    def best_fault(run: Pass, size: int) -> str | None:
        """With the faster products if they pass, and else without them."""
        passes.sped_up = speedable
        if (found := fault(run, size)) is None or not speedable:
            return found
        passes.sped_up = []
        return fault(run, size)

    expected, speedable = states(passes.plain(trial)), passes.sped_up
    faults = []
    if causal:
        # At least two batches, so that the keys handed from one to the next are tried too.
        tree_fault = best_fault(passes.tree, min(batch_tokens, len(build_tree(trial)) * 2 // 3))
        if tree_fault is None:
            return Choice(passes.tree, tokens)
        faults.append(f"prefix sharing {tree_fault}")
    run, instead = passes.padded, "Slower padded batches were used"
    if padded_fault := best_fault(passes.padded, len(trial) * len(by_length[-1])):
        faults.append(f"padding {padded_fault}")
        run, instead = passes.plain, "Prompts went one at a time"
    message = f"Checked against the plain forward pass, {', and '.join(faults)}. {instead} instead."
    return Choice(run, tokens, (Notice("slow_path", message),) if faults else ())
