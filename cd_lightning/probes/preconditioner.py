"""A cheap stand-in for the inverse Hessian, shared by every fit on the same rows."""

import torch
from torch import Tensor

from cd_lightning.base.errors import InputError
from cd_lightning.probes.features import Features

CURVATURE = 0.05  # A typical p(1 - p) near the optimum.


class Preconditioner:
    """(XᵀDX + decay·I)⁻¹ for each layer. At first each row's curvature, D, is a typical one."""

    def __init__(self, features: Features, weight_decay: float) -> None:
        self._features, self._decay = features, weight_decay
        layers, width = features.centre.shape
        self._factors = features.centre.new_empty(layers, width + 1, width + 1).mT
        for layer in range(layers):
            self._factor(layer, features.gram(layer).mul_(CURVATURE / features.n_rows))

    def refit(self, layer: int, curvatures: Tensor) -> None:
        """Use the rows' real curvatures, [rows], which on separable rows are nearly all near 0."""
        self._factor(layer, self._features.gram(layer, curvatures))

    def __call__(self, gradient: Tensor) -> Tensor:
        """gradient: [fits, layers, classes, width + 1] -> the same shape."""
        fits, layers, classes, _ = gradient.shape
        columns = gradient.permute(1, 3, 0, 2).flatten(2).float()
        half = torch.linalg.solve_triangular(self._factors, columns, upper=False)
        solved: Tensor = torch.linalg.solve_triangular(self._factors.mT, half, upper=True)
        return solved.reshape(layers, -1, fits, classes).permute(2, 0, 3, 1).to(gradient.dtype)

    def _factor(self, layer: int, hessian: Tensor) -> None:
        # With large features the decay drowns in float32's rounding, so the diagonal is padded
        # until the matrix factors. That changes the way to the optimum, and not the optimum.
        diagonal = hessian.diagonal().clone()
        diagonal[:-1] += self._decay
        for padding in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1.0):
            hessian.diagonal().copy_(diagonal * (1 + padding) + 1e-30)
            factor, failed = torch.linalg.cholesky_ex(hessian)
            if not failed:
                self._factors[layer] = factor
                return
        raise InputError("The states are too large for float32 sums. Choose another --data.site.")
