"""Labelled hidden states, handed out block by block, and the ranks that share them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cd_lightning.probes.budget import MemoryBudget
from cd_lightning.store.stored_states import States

ALL = slice(None)


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks that share the rows.

    `add_up` sums a tensor over all ranks. All ranks must call it together, and `any` too.
    """

    index: int = 0
    count: int = 1
    add_up: Callable[[Tensor], Tensor] = lambda total: total

    def any(self, flags: Tensor) -> Tensor:
        """For each flag, whether any rank has it set.

        Loops are decided by this: every rank must take the same number of steps, even where their
        rounding differs.
        """
        return flags if self.count == 1 else self.add_up(flags.float()) > 0


class StateBatch:
    """One rank's labelled rows, which may be none. states: [layers, rows, width]; labels: [rows].

    The states are a tensor, or are read from the cache as they are sliced, so that they need not
    fit in memory. It is not a dataclass, which Lightning would take apart and copy in every epoch.

    Attributes:
        weights: [fits, rows]. How much a row counts in each fit: 0 in the fold that holds it out.
        parts: [rows]. In cross-validation, the part of the design that did not train on a test row.
        units: [rows]. Test rows that share a group or a prompt have the same number.
    """

    def __init__(
        self,
        states: States,
        labels: Tensor,
        budget: MemoryBudget | None = None,
        ids: Sequence[int] = (),
        *,
        weights: Tensor | None = None,
        parts: Tensor | None = None,
        units: Tensor | None = None,
    ) -> None:
        self.states = states
        self.labels = labels
        self.budget = budget or MemoryBudget()
        self.ids = ids
        self.weights = torch.ones(1, len(labels)) if weights is None else weights
        self.parts = torch.zeros(len(labels), dtype=torch.long) if parts is None else parts
        self.units = torch.arange(len(labels)) if units is None else units

    def but(self, **changes: Any) -> "StateBatch":
        """A copy with other values for some attributes."""
        return StateBatch(**vars(self) | changes)

    def total(self) -> Tensor:
        """The sum of the rows' states, in float64 and on the CPU: [layers, width]."""
        layers, _, width = self.states.shape
        total = torch.zeros(layers, width, dtype=torch.float64)
        for block in self.blocks():
            total += self.states[ALL, block].double().sum(1)
        return total

    def blocks(
        self, start: int = 0, stop: int | None = None, layers: slice = ALL
    ) -> Iterator[slice]:
        """Cuts the rows from `start` to `stop` into blocks whose `layers` fit the memory budget."""
        n_layers, rows, width = self.states.shape
        row_bytes = 4 * width * len(range(n_layers)[layers])
        size = max(1, self.budget.block_bytes // row_bytes)
        stop = rows if stop is None else stop
        return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
