"""Labelled hidden states, handed out block by block, and the ranks that share them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from cd_lightning.probes.budget import MemoryBudget

ALL = slice(None)


@dataclass(frozen=True)
class Ranks:
    """This rank among those that share the rows. `add_up` sums a tensor over all of them."""

    index: int = 0
    count: int = 1
    add_up: Callable[[Tensor], Tensor] = lambda total: total

    def any(self, flags: Tensor) -> Tensor:
        """Whether any rank has a flag set. Ranks may round unlike, but must loop alike."""
        return flags if self.count == 1 else self.add_up(flags.float()) > 0

    def largest(self, values: Tensor) -> Tensor:
        every = values.new_zeros(self.count, *values.shape)
        every[self.index] = values
        return self.add_up(every).amax(0)


class States(Protocol):
    """A tensor [layers, rows, width], or something that reads slices of one from a disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, layers_and_rows: tuple[slice, Any], /) -> Tensor: ...


class StateBatch:
    """One rank's rows, which may be none. states: [layers, rows, width]; labels: [rows].

    Not a dataclass, which Lightning would take apart and copy in every epoch.

    Attributes:
        parts: For test rows in cross-validation, the part of the design that did not train on each.
        units: For test rows, each one's set of rows that share a group or a prompt.
        held_out: With the training rows come the test rows, which are scored when training ends.
        repeats: And those of any further splits.
    """

    def __init__(
        self,
        states: States,
        labels: Tensor,
        budget: MemoryBudget | None = None,
        ids: Sequence[int] = (),
    ) -> None:
        self.states, self.labels, self.ids = states, labels, ids
        self.budget = budget or MemoryBudget()
        self.parts = self.units = torch.zeros(len(labels), dtype=torch.long)
        self.held_out: StateBatch | None = None
        self.repeats: list[StateBatch] = []

    def blocks(
        self, start: int = 0, stop: int | None = None, layers: slice = ALL
    ) -> Iterator[slice]:
        """The rows from `start` to `stop`, cut so that each block of these layers fits."""
        count, rows, width = self.states.shape
        size = max(1, self.budget.block_bytes // (4 * width * len(range(count)[layers])))
        stop = rows if stop is None else stop
        return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
