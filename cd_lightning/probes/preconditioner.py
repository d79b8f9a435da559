"""A cheap stand-in for the inverse Hessian, shared by every fit on the same rows."""

import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor

from cd_lightning.base.files import writing_to
from cd_lightning.probes.budget import factors_per_layer
from cd_lightning.probes.features import Features, check_summable
from cd_lightning.probes.objective import penalized
from cd_lightning.probes.sketch import Sketch

NEGLECTED = 0.01  # Of the rows' curvature.
_Key = tuple[int, float, int]  # A layer, its fits' strength, and the first class that it serves.


class Preconditioner:
    """(XᵀDX + decay·I)⁻¹ for each layer: at first from a sketch, and after a refit in full.

    Fits with one λ share a factor. The ranks take the layers in turn: each factors, keeps and
    solves only its own.
    """

    def __init__(self, features: Features, weight_decay: float, strengths: Tensor) -> None:
        """strengths: [fits], as in `Objective`."""
        self._features, self._decay = features, weight_decay
        layers, width = features.centre.shape
        self._own = range(features.ranks.index, layers, features.ranks.count)
        self._fits = {each: strengths == each for each in sorted(set(strengths.tolist()))}
        spill = features.budget.spill
        self._factors: dict[_Key, Tensor] | _FactorFile = (
            {} if spill is None else _FactorFile(spill, width + 1, features.centre.device)
        )
        self._refitted: set[tuple[int, float]] = set()
        self._turns = slice(features.ranks.index, None, features.ranks.count)
        self._sketch = Sketch(features, self._turns, weight_decay, strengths)

    def refit(self, curvatures: Tensor, slow: Tensor) -> None:
        """Use the rows' own curvatures, which on separable rows are nearly all near 0.

        curvatures: [fits, layers, classes, rows]; slow: [fits, layers], the probes to serve.
        """
        for strength, fits in self._fits.items():
            served = slow & fits[:, None]
            layers = served.any(0).nonzero()[:, 0].tolist()
            for classes in self._class_groups(curvatures.shape[2]):
                means = {
                    layer: _without_lightest(
                        curvatures[served[:, layer], layer, classes].mean((0, 1))
                    )
                    for layer in layers
                }
                for layer, hessian in self._features.grams(means):
                    check_summable(hessian.diagonal())
                    if layer in self._own:
                        self._factors[layer, strength, classes.start] = self._factor(hessian)
                        self._refitted.add((layer, strength))

    def __call__(self, gradients: Tensor, wanted: Tensor) -> Tensor:
        """gradients: [any, fits, layers, classes, width + 1]; wanted: [fits, layers]."""
        solved = torch.zeros_like(gradients)
        solved[:, :, self._turns] = self._sketch(gradients[:, :, self._turns])
        for strength, fits in self._fits.items():
            for layer in (wanted & fits[:, None]).any(0).nonzero()[:, 0].tolist():
                if (layer, strength) in self._refitted:
                    solved[:, fits, layer] = self._solve(layer, strength, gradients[:, fits, layer])
        return self._features.ranks.add_up(solved)

    def _solve(self, layer: int, strength: float, gradients: Tensor) -> Tensor:
        """gradients: [any, fits, classes, width + 1]."""
        groups, solved = self._class_groups(gradients.shape[2]), torch.empty_like(gradients)
        # A softmax ignores what all classes share, so that part meets only the penalty.
        shared = gradients.mean(2, keepdim=True) * (len(groups) > 1)
        gradients = gradients - shared
        for classes in groups:
            upper, own = self._factors[layer, strength, classes.start], gradients[:, :, classes]
            half = torch.linalg.solve_triangular(upper.T, own.flatten(0, 2).T.float(), upper=False)
            whole = torch.linalg.solve_triangular(upper, half, upper=True)
            solved[:, :, classes] = whole.T.reshape_as(own)
        if len(groups) == 1:
            return solved
        return solved - solved.mean(2, keepdim=True) + penalized(shared) / self._decay

    def _class_groups(self, classes: int) -> list[slice]:
        size = classes // factors_per_layer(classes, *self._features.centre.shape)
        return [slice(start, start + size) for start in range(0, classes, size)]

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


def _without_lightest(curvatures: Tensor) -> Tensor:
    """With 0 for the lightest rows. On separable rows those are most, and cost most of the time."""
    ordered = curvatures.sort()
    light = ordered.values.cumsum(0) < NEGLECTED * curvatures.sum()
    return curvatures.index_fill(0, ordered.indices[light], 0)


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
