"""Labelled hidden states, handed out block by block, and the ranks that share them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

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

    It is not a dataclass, since Lightning would take one apart and copy it in every epoch.

    Attributes:
        parts: [rows]. In cross-validation, the part of the design that did not train on a test row.
        units: [rows]. Test rows that share a group or a prompt have the same number.
    """

    def __init__(
        self,
        states: States,
        labels: Tensor,
        budget: MemoryBudget | None = None,
        ids: Sequence[int] = (),
    ) -> None:
        self.states = states
        self.labels = labels
        self.ids = ids
        self.budget = budget or MemoryBudget()
        self.parts = self.units = torch.zeros(len(labels), dtype=torch.long)

    def blocks(
        self, start: int = 0, stop: int | None = None, layers: slice = ALL
    ) -> Iterator[slice]:
        """Cuts the rows from `start` to `stop` into blocks whose `layers` fit the memory budget."""
        n_layers, rows, width = self.states.shape
        row_bytes = 4 * width * len(range(n_layers)[layers])
        size = max(1, self.budget.block_bytes // row_bytes)
        stop = rows if stop is None else stop
        return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
