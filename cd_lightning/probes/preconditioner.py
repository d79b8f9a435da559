"""A cheap stand-in for the inverse Hessian, shared by every fit on the same rows."""

import torch
from torch import Tensor

from cd_lightning.base.errors import InputError
from cd_lightning.probes.features import Features

CURVATURE = 0.05  # A typical p(1 - p) near the optimum.


class Preconditioner:
    """(c·XᵀX/n + decay·I)⁻¹ for each layer, factored once."""

    def __init__(self, features: Features, weight_decay: float) -> None:
        layers, width = features.centre.shape
        self._factors = features.centre.new_empty(layers, width, width).mT
        for layer in range(layers):
            hessian = features.gram(layer).mul_(CURVATURE / features.n_rows)
            self._factors[layer] = _factor(hessian, weight_decay)

    def __call__(self, gradient: Tensor) -> Tensor:
        """gradient: [fits, layers, classes, width + 1] -> the same shape."""
        fits, layers, classes, _ = gradient.shape
        columns = gradient[..., :-1].permute(1, 3, 0, 2).flatten(2).float()
        half = torch.linalg.solve_triangular(self._factors, columns, upper=False)
        solved = torch.linalg.solve_triangular(self._factors.mT, half, upper=True)
        weight = solved.reshape(layers, -1, fits, classes).permute(2, 0, 3, 1)
        return torch.cat([weight, gradient[..., -1:] / CURVATURE], dim=-1)


def _factor(hessian: Tensor, weight_decay: float) -> Tensor:
    # With large features the decay drowns in float32's rounding, so the diagonal is padded until
    # the matrix factors. That changes the way to the optimum, and not the optimum.
    factor: Tensor
    diagonal = hessian.diagonal().clone()
    for padding in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1.0):
        hessian.diagonal().copy_(diagonal * (1 + padding) + weight_decay)
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            return factor
    raise InputError("The states are too large for float32 sums. Choose another --data.site.")
