"""The first preconditioner: the states' few strongest directions, found in one pass.

It is Nyström's, as in Frangella, Tropp and Udell 2023, "Randomized Nyström preconditioning".
"""

import torch
from torch import Tensor

from cd_lightning.probes.budget import SKETCH_RANK
from cd_lightning.probes.features import Features, check_summable

CURVATURE = 0.15  # A typical p(1 - p) on the way to the optimum.
WEAKEST = 1e-4  # Of the strongest direction. Below it, float32 could make the inverse indefinite.


class Sketch:
    """(c·XᵀX/n + decay·I)⁻¹ for these `layers`. All other directions count as the weakest found."""

    def __init__(self, features: Features, layers: slice, decay: float, strengths: Tensor) -> None:
        width, generator = features.centre.shape[1], torch.Generator().manual_seed(0)
        trials = torch.randn(
            width, min(SKETCH_RANK, width), generator=generator, dtype=torch.float32
        )
        trials = torch.linalg.qr(trials).Q.T.to(features.centre.device)
        images = features.gram_times(trials).mul_(CURVATURE / features.n_rows)
        check_summable(images)
        roots = _whiten(images[layers] @ trials.T)[0] @ images[layers]
        turn, values = _whiten(roots @ roots.mT)
        self._directions = turn @ roots  # [layers, rank, width]
        values = values.to(strengths).maximum(WEAKEST * values[:, -1:].to(strengths))
        inverse = 1 / (strengths[:, None, None, None] * values[:, None] + decay)
        self._of_rest, self._excess = inverse[..., :1], inverse - inverse[..., :1]
        self._of_intercept = 1 / (CURVATURE * strengths[:, None, None, None])

    def __call__(self, gradients: Tensor) -> Tensor:
        """gradients: [any, fits, those layers, classes, width + 1]."""
        weights, intercepts = gradients[..., :-1], gradients[..., -1:]
        shares = torch.einsum("aflcw,lkw->aflck", weights.float(), self._directions) * self._excess
        strong = torch.einsum("aflck,lkw->aflcw", shares.float(), self._directions)
        return torch.cat([strong + weights * self._of_rest, intercepts * self._of_intercept], -1)


def _whiten(squares: Tensor) -> tuple[Tensor, Tensor]:
    """Λ^(-1/2)·Vᵀ and the rising Λ, of small symmetric matrices. What rounding hides becomes 0."""
    values, vectors = torch.linalg.eigh(squares.cpu().double())
    scales = values.rsqrt().where(values > 1e-6 * values[:, -1:].clamp(min=1e-20), 0)
    return (scales[..., None] * vectors.mT).to(squares), values.clamp(min=0)
