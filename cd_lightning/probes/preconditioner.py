"""A cheap stand-in for the inverse Hessian, shared by every fit on the same rows."""

import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from cd_lightning.base.errors import InputError
from cd_lightning.base.files import writing_to
from cd_lightning.probes.features import Features

CURVATURE = 0.05  # A typical p(1 - p) near the optimum.


class Preconditioner:
    """(XᵀDX + decay·I)⁻¹ for each layer. At first each row's curvature, D, is a typical one.

    The ranks take the layers in turn: each factors, keeps and solves only its own.
    """

    def __init__(self, features: Features, weight_decay: float) -> None:
        self._features, self._decay = features, weight_decay
        layers, width = features.centre.shape
        self._own = range(features.ranks.index, layers, features.ranks.count)
        spill = features.allowance.spill
        self._factors: dict[int, Tensor] | _FactorFile = (
            {} if spill is None else _FactorFile(spill, width + 1, features.centre.device)
        )
        typical = features.centre.new_full([features.n_rows], CURVATURE / features.n_rows)
        self.refit(dict.fromkeys(range(layers), typical))

    def refit(self, curvatures: Mapping[int, Tensor]) -> None:
        """Use these layers' curvatures, [rows], which on separable rows are nearly all near 0."""
        for layer, hessian in self._features.grams(curvatures):
            if not hessian.diagonal().isfinite().all():
                raise InputError(
                    "The states are too large for float32 sums. Choose another --data.site."
                )
            if layer in self._own:
                self._factors[layer] = self._factor(hessian)

    def __call__(self, gradient: Tensor, layers: Tensor) -> Tensor:
        """gradient: [fits, layers, classes, width + 1] -> the same. `layers` masks the work."""
        solved = torch.zeros_like(gradient)
        for layer in layers.nonzero()[:, 0].tolist():
            if layer in self._own:
                upper, columns = self._factors[layer], gradient[:, layer].flatten(0, 1).T.float()
                half = torch.linalg.solve_triangular(upper.T, columns, upper=False)
                whole = torch.linalg.solve_triangular(upper, half, upper=True)
                solved[:, layer] = whole.T.reshape_as(solved[:, layer])
        return self._features.ranks.add_up(solved)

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
    """Factors by layer, in a file without a name, of which even a killed run leaves nothing."""

    def __init__(self, folder: Path, size: int, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._places: dict[int, int] = {}
        self._buffer = torch.empty(size, size, dtype=torch.float32)
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __setitem__(self, layer: int, factor: Tensor) -> None:
        with writing_to(self._folder):
            self._file.seek(self._places.setdefault(layer, len(self._places) * factor.nbytes))
            self._file.write(factor.cpu().numpy().data)
            self._file.flush()

    def __getitem__(self, layer: int) -> Tensor:
        """Valid until the next one is read."""
        self._file.seek(self._places[layer])
        self._file.readinto(self._buffer.numpy().data)
        return self._buffer.to(self._device)
