"""States that stay on disk until they are sliced."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from cd_lightning.base.devices import large_empty
from cd_lightning.base.files import unreadable
from cd_lightning.config.errors import InputError
from cd_lightning.store.shards import Shard

Place = tuple[Shard, int]
"""A shard, and a row in it."""


class States(Protocol):
    """A tensor [layers, rows, width], or something that reads slices of one when asked."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, layers_and_rows: tuple[slice, Any], /) -> Tensor: ...


class StoredStates:
    """Stands for a tensor [layers, rows, width]. Indexing by `[layers, rows]` reads from disk.

    `layers` must be a slice. The files are read and not mapped, since mapped pages count as the
    process's memory.
    """

    def __init__(
        self, places: Sequence[Place], layers: int, width: int, dtype: torch.dtype
    ) -> None:
        self.shape = (layers, len(places), width)
        self.dtype = dtype
        self._layer_bytes = width * dtype.itemsize
        self._paths = list(dict.fromkeys(shard.path for shard, _ in places))
        numbers = {path: number for number, path in enumerate(self._paths)}
        self._files = np.array([numbers[shard.path] for shard, _ in places], dtype=np.int64)
        self._offsets = np.array(
            [shard.states_at + row * layers * self._layer_bytes for shard, row in places],
            dtype=np.int64,
        )

    def __getitem__(self, layers_and_rows: tuple[slice, Any]) -> Tensor:
        layer_slice, rows = layers_and_rows
        layers = range(self.shape[0])[layer_slice]
        files = self._files[rows]
        offsets = self._offsets[rows] + layers.start * self._layer_bytes
        row_bytes = len(layers) * self._layer_bytes
        states = large_empty((len(files), len(layers), self.shape[2]), dtype=self.dtype)
        target = states.view(-1).view(torch.uint8).numpy().data
        # Rows that follow each other in a file are one read.
        breaks = (np.diff(files, prepend=-1) != 0) | (np.diff(offsets, prepend=0) != row_bytes)
        bounds = [*np.flatnonzero(breaks).tolist(), len(files)]
        runs = sorted(pairwise(bounds), key=lambda run: files[run[0]])
        for number, in_file in groupby(runs, key=lambda run: files[run[0]]):
            reads = [
                (offsets[first], target[first * row_bytes : stop * row_bytes])
                for first, stop in in_file
            ]
            _read(self._paths[number], reads)
        return states.transpose(0, 1)


def _read(path: Path, reads: list[tuple[int, memoryview]]) -> None:
    try:
        with path.open("rb") as file:
            for offset, target in reads:
                file.seek(offset)
                if file.readinto(target) != len(target):
                    raise EOFError
    except (FileNotFoundError, EOFError) as error:
        raise InputError(
            f"{path} was removed or damaged during the run. Run the same command again."
        ) from error
    except OSError as error:
        raise unreadable(path, error) from error
