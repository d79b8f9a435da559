"""Labelled hidden states, handed out chunk by chunk."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

CHUNK_VALUES = 2**26

AllReduce = Callable[[Tensor], Tensor]
"""Adds a tensor up across the ranks that share the rows."""


def single_rank(total: Tensor) -> Tensor:
    return total


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype of parameters and sums. Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


class Rows:
    """One rank's rows. states: [layers, rows, width]; labels: [rows], each 0 or 1.

    Not a dataclass, which Lightning would take apart and copy in every epoch.
    """

    def __init__(self, states: Tensor, labels: Tensor) -> None:
        self.states = states
        self.labels = labels

    def chunks(self, device: torch.device) -> Iterator[Tensor]:
        """The states in row order, as float32 [layers, some rows, width]. There is at least one."""
        layers, _, width = self.states.shape
        for chunk in self.states.split(max(1, CHUNK_VALUES // (layers * width)), dim=1):
            yield chunk.to(device, torch.float32)


class WholeBatch:
    """A loader whose one batch is all of the rows, so that an epoch is one iteration.

    Not a DataLoader, which Lightning would give a sampler that repeats rows to even out the ranks.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Rows]:
        yield self.rows
