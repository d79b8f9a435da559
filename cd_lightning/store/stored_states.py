"""States that stay on disk until they are sliced."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cd_lightning.base.devices import large_empty
from cd_lightning.base.files import unreadable
from cd_lightning.config.errors import InputError
from cd_lightning.store.shards import Shard

Place = tuple[Shard, int]
"""A shard, and a row in it."""


class StoredStates:
    """Stands for a tensor [layers, rows, width], of which `[layers, rows]` reads a slice of layers.

    It reads and does not map, since mapped pages count as the process's memory.
    """

    def __init__(
        self, places: Sequence[Place], layers: int, width: int, dtype: torch.dtype
    ) -> None:
        self.shape, self.dtype = (layers, len(places), width), dtype
        self._layer_bytes = width * dtype.itemsize
        self._paths = list(dict.fromkeys(shard.path for shard, _ in places))
        numbers = {path: number for number, path in enumerate(self._paths)}
        self._files = np.array([numbers[shard.path] for shard, _ in places], dtype=np.int64)
        self._offsets = np.array(
            [shard.states_at + row * layers * self._layer_bytes for shard, row in places],
            dtype=np.int64,
        )

    def __getitem__(self, part: tuple[slice, Any]) -> Tensor:
        layers = range(self.shape[0])[part[0]]
        files = self._files[part[1]]
        offsets = self._offsets[part[1]] + layers.start * self._layer_bytes
        size = len(layers) * self._layer_bytes
        states = large_empty((len(files), len(layers), self.shape[2]), dtype=self.dtype)
        target = states.view(-1).view(torch.uint8).numpy().data
        # Rows that follow each other in a file are one read.
        breaks = (np.diff(files, prepend=-1) != 0) | (np.diff(offsets, prepend=0) != size)
        runs = sorted(
            pairwise([*np.flatnonzero(breaks).tolist(), len(files)]), key=lambda run: files[run[0]]
        )
        for number, in_file in groupby(runs, key=lambda run: files[run[0]]):
            reads = [
                (offsets[first], target[first * size : stop * size]) for first, stop in in_file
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
