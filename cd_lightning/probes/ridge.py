"""Ridge regression with a free intercept, for many λ from one eigendecomposition.

With the centred states in their principal axes, Z, and eigenvalues s, the fit is H y with
H = 1/n + Z diag(1/(s + λ)) Zᵀ. Had a group g of rows been left out, its errors would have been
(I − H_gg)⁻¹ times its errors in the full fit. So no fit is ever repeated.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cd_lightning.base.products import add_gram

NULL = 1e-13  # An eigenvalue below this share of the largest is only rounding.
ROWS_AT_ONCE = 1024  # Ranks exchange the rows, so this cannot follow one rank's budget.


class Ridge:
    """One layer's ridge fits, for all λ at once.

    `states_of` takes some rows' indices to their states: [rows, width]. targets: [rows, targets];
    penalties: [λ].
    """

    def __init__(
        self, states_of: Callable[[Tensor], Tensor], width: int, targets: Tensor, penalties: Tensor
    ) -> None:
        self._states_of = states_of
        self._count = count = len(targets)
        self._target_means = targets.mean(0)
        self._targets = targets - self._target_means
        self._centred_rows = None
        rows = torch.arange(count)
        if count > width:
            self._mean = targets.new_zeros(width)
            gram = targets.new_zeros(width, width)
            products = targets.new_zeros(width, targets.shape[1])
            for block in rows.split(ROWS_AT_ONCE):
                states = states_of(block)
                self._mean += states.sum(0) / count
                add_gram(gram, states.T)
                products.addmm_(states.T, self._targets[block])
            eigenvalues, self._vectors = _eigen(gram.addr_(self._mean, self._mean, alpha=-count))
            self._loads = self._vectors.T @ products  # Zᵀy: [rank, targets].
        else:  # XXᵀ is the smaller square, and has the same eigenvalues.
            states = states_of(rows)
            self._mean = states.mean(0)
            self._centred_rows = states.sub_(self._mean)
            eigenvalues, vectors = _eigen(add_gram(targets.new_zeros(count, count), states))
            self._vectors = vectors * eigenvalues.sqrt()  # Z itself: [rows, rank].
            self._loads = self._vectors.T @ self._targets
        self._eigenvalues = eigenvalues
        self._shrink = 1 / (eigenvalues + penalties[:, None])
        self.spreads = self._targets.square().sum(0)

    def weights(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The weight, [targets, width], and the bias, [targets], for each target's index of λ."""
        along_axes = self._shrink[choices] * self._loads.T
        if self._centred_rows is None:
            weight = along_axes @ self._vectors.T
        else:
            weight = along_axes / self._eigenvalues @ self._vectors.T @ self._centred_rows
        return weight, self._target_means - weight @ self._mean

    def objectives(self, choices: Tensor) -> Tensor:
        """Each target's penalized sum of squares, over twice the number of rows: [targets]."""
        explained = (self._shrink[choices].T * self._loads.square()).sum(0)
        return (self.spreads - explained) / (2 * self._count)

    def left_out_errors(self, units: Tensor) -> Tensor:
        """The sum of squared errors, with each unit left out in turn: [λ, targets].

        units: [rows]. Rows with the same number are left out together.
        """
        units, order = units.sort(stable=True)
        sizes = units.bincount()[units]
        total = self._shrink.new_zeros(len(self._shrink), len(self.spreads))
        for size in sizes.unique().tolist():
            for groups in order[sizes == size].view(-1, size).split(max(1, ROWS_AT_ONCE // size)):
                total += self._errors_without(groups).nan_to_num(torch.inf, torch.inf)
        return total

    def _errors_without(self, groups: Tensor) -> Tensor:
        """The left-out squared errors of groups of one size: [groups, rows] -> [λ, targets]."""
        if self._centred_rows is None:
            centred = self._states_of(groups.flatten()) - self._mean
            z = (centred @ self._vectors).unflatten(0, groups.shape)
        else:
            z = self._vectors[groups]
        fitted = torch.einsum("grk,akt->agrt", z, self._shrink[..., None] * self._loads)
        errors = self._targets[groups] - fitted
        if z.shape[1] == 1:
            leverage = 1 / self._count + self._shrink @ z[:, 0].square().T
            return errors.div(1 - leverage[..., None, None]).square().sum((1, 2))
        pairs = zip(self._shrink, errors, strict=True)
        return torch.stack([self._group_errors(z * each.sqrt(), own) for each, own in pairs])

    def _group_errors(self, scaled: Tensor, errors: Tensor) -> Tensor:
        """The left-out squared errors for one λ and groups of several rows: [targets].

        scaled: [groups, rows, rank], which is Z/√(s + λ); errors: [groups, rows, targets]. H_gg is
        WWᵀ, where W is `scaled` with a column of 1/√n. Of I − WWᵀ and I − WᵀW, the smaller is
        factored.
        """
        w = torch.nn.functional.pad(scaled, (0, 1), value=self._count**-0.5)
        is_tall = w.shape[1] > w.shape[2]
        square = w.mT @ w if is_tall else w @ w.mT
        square.neg_().diagonal(dim1=1, dim2=2).add_(1)
        factor, failed = torch.linalg.cholesky_ex(square)
        if failed.any():  # This λ is so small that rounding decides.
            return torch.full_like(errors[0, 0], torch.inf)
        if is_tall:  # By Woodbury's identity.
            left_out = errors + w @ torch.cholesky_solve(w.mT @ errors, factor)
        else:
            left_out = torch.cholesky_solve(errors, factor)
        return left_out.square().sum((0, 1))


def _eigen(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues that are more than rounding, and their eigenvectors as columns."""
    values, vectors = torch.linalg.eigh(gram)
    first = int((values <= NULL * values[-1].clamp(min=0)).sum())
    return values[first:], vectors[:, first:]
