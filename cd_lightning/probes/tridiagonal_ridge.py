"""Ridge regression on fewer rows than features, for many λ without an eigendecomposition.

With K = XXᵀ and G = (K + λ)⁻¹, the weights are XᵀGy, and row i, had it been left out, would have
the error (Gy)ᵢ / Gᵢᵢ. For that it is enough to bring K into the form QTQᵀ with a tridiagonal T,
which is the first of an eigendecomposition's three stages.
"""

import numpy as np
import torch
from torch import Tensor

LEAST_ROWS = 200  # With fewer, an eigendecomposition is as quick.
LEAST_PENALTY = 1e-12  # A λ below this share of K's trace would drown in K's rounding.
LAPACK_BLOCK = 64
STEPS_AT_ONCE = 16


class TridiagonalRidge:
    """One layer's ridge fits on the CPU, for all λ at once. It overwrites `gram`.

    centred_rows: [rows, width]; mean: [width]; gram, the lower triangle of K: [rows, rows];
    targets: [rows, targets]; penalties: [λ].
    """

    def __init__(
        self, centred_rows: Tensor, mean: Tensor, gram: Tensor, targets: Tensor, penalties: Tensor
    ) -> None:
        from scipy.linalg import lapack  # Slow to import. torch has no such reduction.

        count = len(gram)
        self.target_means = targets.mean(0)
        self._centred_rows = centred_rows
        self._mean = mean
        self._targets = targets - self.target_means
        self._penalties = penalties
        # Centring leaves K an eigenvalue of 0, whose 1/λ would swamp G. So it is raised.
        raised = gram.trace() / count
        gram += raised / count
        self._of_intercept = 1 / (count * (raised + penalties))
        reflectors, diagonal, beside, scales, _ = lapack.dsytrd(
            gram.numpy(), lower=True, lwork=LAPACK_BLOCK * count
        )
        self._basis = gram.zero_().T  # Q, by columns.
        self._basis[0, 0] = 1
        self._basis[1:, 1:] = torch.linalg.householder_product(
            torch.from_numpy(reflectors)[1:, :-1], torch.from_numpy(scales)
        )
        # T + λ = L·diag(pivots)·Lᵀ, where L has ones on its diagonal and `links` below that.
        factors = [lapack.dpttrf(diagonal + each, beside)[:2] for each in penalties.tolist()]
        self._pivots, self._links = (
            torch.tensor(np.array(each)) for each in zip(*factors, strict=True)
        )
        turned = (self._basis.T @ self._targets).numpy()
        solved = np.array([lapack.dpttrs(*each, turned)[0].T for each in factors])
        self._duals = torch.from_numpy(solved) @ self._basis.T  # Gy: [λ, targets, rows].

    @staticmethod
    def suits(gram: Tensor, penalties: Tensor) -> bool:
        is_large = gram.is_cpu and len(gram) >= LEAST_ROWS
        return is_large and bool(0 < LEAST_PENALTY * gram.trace() <= penalties.min())

    def weights(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The weight, [targets, width], and the bias, [targets], for each target's index of λ."""
        weight = self._chosen_duals(choices) @ self._centred_rows
        return weight, self.target_means - weight @ self._mean

    def explained(self, choices: Tensor) -> Tensor:
        """By how much each target's fit lowers the penalized sum of squares: [targets]."""
        errors = self._penalties[choices, None] * self._chosen_duals(choices)
        return (self._targets.T * (self._targets.T - errors)).sum(1)

    def left_out_errors(self) -> Tensor:
        """The sum of squared errors, with each row left out in turn: [λ, targets]."""
        diagonals = self._inverse_diagonals() - self._of_intercept[:, None]
        return (self._duals / diagonals[:, None]).square().sum(2)

    def _chosen_duals(self, choices: Tensor) -> Tensor:
        return self._duals[choices, torch.arange(len(choices))]

    def _inverse_diagonals(self) -> Tensor:
        """G's diagonal, [λ, rows]: the squares of L⁻¹Qᵀ over the pivots, summed by column."""
        count = len(self._basis)
        links = torch.nn.functional.pad(self._links, (1, 0)).T[..., None].unbind()
        columns = self._basis.unbind(1)
        total = self._pivots.new_zeros(len(self._pivots), 1, count)
        block = self._pivots.new_zeros(STEPS_AT_ONCE, len(self._pivots), count)
        last = block[-1].clone()
        for start in range(0, count, STEPS_AT_ONCE):
            steps = range(start, min(start + STEPS_AT_ONCE, count))
            for step, row in zip(steps, block, strict=False):
                last = torch.addcmul(columns[step], links[step], last, value=-1, out=row)
            last = last.clone()
            squares = block[: len(steps)].square_().transpose(0, 1)
            total.baddbmm_(1 / self._pivots[:, None, start : steps.stop], squares)
        return total[:, 0]
