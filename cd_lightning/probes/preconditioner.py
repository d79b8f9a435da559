"""A cheap stand-in for the inverse Hessian, shared by every fit on the same rows."""

import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from cd_lightning.base.errors import InputError
from cd_lightning.base.files import writing_to
from cd_lightning.probes.features import Features

CURVATURE = 0.05  # A typical p(1 - p) near the optimum.
_Key = tuple[int, float]  # A layer, and its fits' strength.


class Preconditioner:
    """(XᵀDX + decay·I)⁻¹ for each layer. At first each row's curvature, D, is a typical one.

    Fits with one λ share a factor. The ranks take the layers in turn: each factors, keeps and
    solves only its own.
    """

    def __init__(self, features: Features, weight_decay: float, strengths: Tensor) -> None:
        """strengths: [fits], as in `CrossEntropy`."""
        self._features, self._decay = features, weight_decay
        layers, width = features.centre.shape
        self._own = range(features.ranks.index, layers, features.ranks.count)
        self._fits = {each: strengths == each for each in sorted(set(strengths.tolist()))}
        spill = features.allowance.spill
        self._factors: dict[_Key, Tensor] | _FactorFile = (
            {} if spill is None else _FactorFile(spill, width + 1, features.centre.device)
        )
        typical = features.centre.new_full([features.n_rows], CURVATURE / features.n_rows)
        for layer, hessian in self._own_grams(dict.fromkeys(range(layers), typical)):
            for strength in self._fits:
                scaled = hessian if len(self._fits) == 1 == strength else strength * hessian
                self._factors[layer, strength] = self._factor(scaled)

    def refit(self, curvatures: Tensor, slow: Tensor) -> None:
        """Use the rows' own curvatures, which on separable rows are nearly all near 0.

        curvatures: [fits, layers, classes, rows]; slow: [fits, layers], the probes to serve.
        """
        for strength, fits in self._fits.items():
            served = slow & fits[:, None]
            means = {
                layer: curvatures[served[:, layer], layer].mean((0, 1))
                for layer in served.any(0).nonzero()[:, 0].tolist()
            }
            for layer, hessian in self._own_grams(means):
                self._factors[layer, strength] = self._factor(hessian)

    def __call__(self, gradients: Tensor, wanted: Tensor) -> Tensor:
        """gradients: [any, fits, layers, classes, width + 1]; wanted: [fits, layers]."""
        solved = torch.zeros_like(gradients)
        for strength, fits in self._fits.items():
            for layer in (wanted & fits[:, None]).any(0).nonzero()[:, 0].tolist():
                if layer in self._own:
                    upper, own = self._factors[layer, strength], gradients[:, fits, layer]
                    columns = own.flatten(0, 2).T.float()
                    half = torch.linalg.solve_triangular(upper.T, columns, upper=False)
                    whole = torch.linalg.solve_triangular(upper, half, upper=True)
                    solved[:, fits, layer] = whole.T.reshape_as(own).to(own.dtype)
        return self._features.ranks.add_up(solved)

    def _own_grams(self, curvatures: Mapping[int, Tensor]) -> Iterator[tuple[int, Tensor]]:
        for layer, hessian in self._features.grams(curvatures):
            if not hessian.diagonal().isfinite().all():
                raise InputError(
                    "The states are too large for float32 sums. Choose another --data.site."
                )
            if layer in self._own:
                yield layer, hessian

    def _factor(self, hessian: Tensor) -> Tensor:
        """Cholesky's upper factor."""
        # With large features the decay drowns in float32's rounding, so the diagonal is padded
        # until the matrix factors. That changes the way to the optimum, and not the optimum.
        diagonal = hessian.diagonal().clone()
        diagonal[:-1] += self._decay
        for padding in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1.0):
            hessian.diagonal().copy_(diagonal * (1 + padding) + 1e-30)
            lower, failed = torch.linalg.cholesky_ex(hessian)
            if not failed:
                upper: Tensor = lower.T.contiguous()
                return upper
        return hessian.diagonal().sqrt().diag()


class _FactorFile:
    """Factors in a file without a name, of which even a killed run leaves nothing."""

    def __init__(self, folder: Path, size: int, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._places: dict[_Key, int] = {}
        self._buffer = torch.empty(size, size, dtype=torch.float32)
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __setitem__(self, key: _Key, factor: Tensor) -> None:
        with writing_to(self._folder):
            self._file.seek(self._places.setdefault(key, len(self._places) * factor.nbytes))
            self._file.write(factor.cpu().numpy().data)
            self._file.flush()

    def __getitem__(self, key: _Key) -> Tensor:
        """Valid until the next one is read."""
        self._file.seek(self._places[key])
        self._file.readinto(self._buffer.numpy().data)
        return self._buffer.to(self._device)
