"""Cholesky factors of Hessians, kept two to a square, in memory or on disk."""

import tempfile
import weakref
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor

from cd_lightning.base.files import writing_to


class Factors:
    """Solves systems with any of several Hessians, each [size, size] and named by a key.

    A Hessian is factored as L·diag(pivots)·Lᵀ, where L is triangular with ones on its diagonal. So
    one square holds the L of one Hessian below its diagonal, and the Lᵀ of another above it.
    """

    def __init__(self, size: int, device: torch.device, spill: Path | None) -> None:
        self._squares: dict[int, Tensor] | _SquareFile = (
            {} if spill is None else _SquareFile(spill, size, device)
        )
        self._numbers: dict[Hashable, int] = {}
        self._pivots: dict[Hashable, Tensor] = {}

    def factor(self, key: Hashable, hessian: Tensor) -> None:
        """Factors a Hessian, of which only the lower triangle is read."""
        lower = _cholesky(hessian)
        roots = lower.diagonal().clone()
        lower /= roots
        self._pivots[key] = roots.square()[:, None]
        is_new = key not in self._numbers
        place, is_second = divmod(self._numbers.setdefault(key, len(self._numbers)), 2)
        if is_new and not is_second:
            self._squares[place] = lower.T
            return
        square = self._squares[place]
        if is_second:
            self._squares[place] = square.triu_().add_(lower.contiguous())
        else:
            self._squares[place] = square.tril_().add_(lower.T)

    def solve(self, key: Hashable, values: Tensor) -> Tensor:
        """The inverse of a Hessian times `values`: [size, any]."""
        place, is_second = divmod(self._numbers[key], 2)
        lower = self._squares[place] if is_second else self._squares[place].T
        half = torch.linalg.solve_triangular(lower, values, upper=False, unitriangular=True)
        half /= self._pivots[key]
        whole: Tensor = torch.linalg.solve_triangular(lower.T, half, upper=True, unitriangular=True)
        return whole


def _cholesky(hessian: Tensor) -> Tensor:
    """The lower Cholesky factor of `hessian`, or of a matrix near it."""
    # With large features the decay drowns in float32's rounding, so the diagonal is padded
    # until the matrix factors. That changes the way to the optimum, and not the optimum.
    diagonal = hessian.diagonal().clone()
    for padding in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1.0):
        hessian.diagonal().copy_(diagonal * (1 + padding) + 1e-30)
        lower: Tensor
        lower, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            return lower
    return hessian.diagonal().sqrt().diag()


class _SquareFile:
    """Keeps squares on disk, in a file without a name, so that even a killed run leaves nothing."""

    def __init__(self, folder: Path, size: int, device: torch.device) -> None:
        self._folder = folder
        self._device = device
        self._buffer = torch.empty(size, size, dtype=torch.float32)
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __setitem__(self, place: int, square: Tensor) -> None:
        with writing_to(self._folder):
            self._file.seek(place * self._buffer.nbytes)
            self._file.write(square.cpu().contiguous().numpy().data)
            self._file.flush()

    def __getitem__(self, place: int) -> Tensor:
        """Reads a square into a shared buffer, so it is valid only until the next read."""
        self._file.seek(place * self._buffer.nbytes)
        self._file.readinto(self._buffer.numpy().data)
        return self._buffer.to(self._device)
