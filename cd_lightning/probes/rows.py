"""Labelled hidden states, handed out block by block, and the ranks that share them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from cd_lightning.probes.budget import Allowance

ALL = slice(None)


@dataclass(frozen=True)
class Ranks:
    """This rank among those that share the rows. `add_up` sums a tensor over all of them."""

    index: int = 0
    count: int = 1
    add_up: Callable[[Tensor], Tensor] = lambda total: total

    def any(self, flags: Tensor) -> Tensor:
        """For whatever steers a loop: ranks on unlike machines round unlike, and must not part."""
        return flags if self.count == 1 else self.add_up(flags.float()) > 0


class States(Protocol):
    """A tensor [layers, rows, width], or something that reads slices of one from a disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, layers_and_rows: tuple[slice, slice], /) -> Tensor: ...


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype of parameters and sums. Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


class Rows:
    """One rank's rows, which may be none. states: [layers, rows, width]; labels: [rows], from 0.

    Not a dataclass, which Lightning would take apart and copy in every epoch.
    """

    def __init__(
        self,
        states: States,
        labels: Tensor,
        allowance: Allowance | None = None,
        ids: Sequence[int] = (),
    ) -> None:
        self.ids = ids
        self.states, self.labels, self.allowance = states, labels, allowance or Allowance()

    def blocks(
        self, start: int = 0, stop: int | None = None, layers: slice = ALL
    ) -> Iterator[slice]:
        """The rows from `start` to `stop`, cut so that each block of these layers fits."""
        count, rows, width = self.states.shape
        size = max(1, self.allowance.block_bytes // (4 * width * len(range(count)[layers])))
        stop = rows if stop is None else stop
        return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


class WholeBatch:
    """A loader whose one batch is all of the rows, so that an epoch is one iteration.

    Not a DataLoader, which Lightning would give a sampler that repeats rows to even out the ranks.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Rows]:
        yield self.rows
