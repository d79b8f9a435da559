"""The first preconditioner: the states' few strongest directions, found in one pass.

It is Nyström's, as in Frangella, Tropp and Udell 2023, "Randomized Nyström preconditioning".
"""

import torch
from torch import Tensor

from cd_lightning.probes.budget import SKETCH_RANK
from cd_lightning.probes.features import Features, check_summable

CURVATURE = 0.15  # A typical p(1 - p) on the way to the optimum.
WEAKEST = 1e-4  # The least eigenvalue ratio. Below it, float32 could make the inverse indefinite.


class Sketch:
    """An approximation of (c·XᵀX/n + decay·I)⁻¹ for some `layers`, where c is a typical curvature.

    Every direction that the sketch misses counts as strong as the weakest that it found.
    """

    def __init__(self, features: Features, layers: slice, decay: float, strengths: Tensor) -> None:
        width = features.centre.shape[1]
        rank = min(SKETCH_RANK, width)
        generator = torch.Generator().manual_seed(0)
        trials = torch.randn(width, rank, generator=generator, dtype=torch.float32)
        trials = torch.linalg.qr(trials).Q.T.to(features.centre.device)
        images = features.gram_times(trials).mul_(CURVATURE / features.n_rows)
        check_summable(images)
        roots = _whiten(images[layers] @ trials.T)[0] @ images[layers]
        whitening, values = _whiten(roots @ roots.mT)
        self._directions = whitening @ roots  # [layers, rank, width]
        values = values.to(strengths).maximum(WEAKEST * values[:, -1:].to(strengths))
        inverse = 1 / (strengths[:, None, None, None] * values[:, None] + decay)
        self._weakest_inverse = inverse[..., :1]
        self._excess = inverse - self._weakest_inverse
        self._intercept_inverse = 1 / (CURVATURE * strengths[:, None, None, None])

    def __call__(self, gradients: Tensor) -> Tensor:
        """Applies the inverse to `gradients`: [any, fits, sketched layers, classes, width + 1]."""
        weights = gradients[..., :-1]
        intercepts = gradients[..., -1:]
        shares = torch.einsum("aflcw,lkw->aflck", weights.float(), self._directions) * self._excess
        strong = torch.einsum("aflck,lkw->aflcw", shares.float(), self._directions)
        return torch.cat(
            [strong + weights * self._weakest_inverse, intercepts * self._intercept_inverse], -1
        )


def _whiten(squares: Tensor) -> tuple[Tensor, Tensor]:
    """Λ^(-1/2)·Vᵀ and the ascending eigenvalues Λ of symmetric matrices: [layers, rank, rank].

    A direction whose eigenvalue is lost in rounding gets a row of zeros.
    """
    values, vectors = torch.linalg.eigh(squares.cpu().double())
    scales = values.rsqrt().where(values > 1e-6 * values[:, -1:].clamp(min=1e-20), 0)
    return (scales[..., None] * vectors.mT).to(squares), values.clamp(min=0)
