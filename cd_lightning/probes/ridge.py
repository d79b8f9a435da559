"""Ridge regression with a free intercept, for many λ from one eigendecomposition.

With the centred states in their principal axes, Z, and eigenvalues s, the fit is H y with
H = 1/n + Z diag(1/(s + λ)) Zᵀ. Had a group g of rows been left out, its errors would have been
(I − H_gg)⁻¹ times its errors in the full fit. So no fit is ever repeated.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.probes.tridiagonal_ridge import TridiagonalRidge

SumOverRanks = Callable[[Tensor], Tensor]
NULL = 1e-13  # An eigenvalue below this share of the largest is only rounding.


@dataclass(frozen=True)
class Ridge:
    """One layer's ridge fits, for all λ at once.

    Attributes:
        mean: The mean state: [width].
        axes: The principal axes: [width, rank]. Where `centred_rows` are kept, it is [rows, rank],
            and gives each axis as a combination of those rows.
        shrink: 1/(s + λ): [λ, rank].
        loads: Zᵀy: [rank, targets].
        target_means: [targets].
        count: The number of rows.
        centred_rows: [rows, width], kept only if there are no more rows than the width.
        row_coordinates: Z of all rows, [rows, rank], kept in the same case.
    """

    mean: Tensor
    axes: Tensor
    shrink: Tensor
    loads: Tensor
    target_means: Tensor
    count: int
    centred_rows: Tensor | None = None
    row_coordinates: Tensor | None = None

    def coordinates(self, states: Tensor) -> Tensor:
        """States, [..., width] -> Z: [..., rank]. Only for a fit without `row_coordinates`."""
        return (states - self.mean) @ self.axes

    def weights(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The weight, [targets, width], and the bias, [targets], for each target's index of λ."""
        weight = (self.shrink[choices] * self.loads.T) @ self.axes.T
        if self.centred_rows is not None:
            weight = weight @ self.centred_rows
        return weight, self.target_means - weight @ self.mean

    def explained(self, choices: Tensor) -> Tensor:
        """By how much each target's fit lowers the penalized sum of squares: [targets]."""
        return (self.shrink[choices].T * self.loads.square()).sum(0)

    def left_out_errors(self, z: Tensor, targets: Tensor) -> Tensor:
        """The sum of squared errors, with each group left out in turn: [λ, targets].

        z: [groups, rows, rank]; targets: [groups, rows, targets].
        """
        fitted = torch.einsum("grk,akt->agrt", z, self.shrink[..., None] * self.loads)
        errors = targets - self.target_means - fitted
        if z.shape[1] == 1:
            leverage = 1 / self.count + self.shrink @ z[:, 0].square().T
            totals = (errors / (1 - leverage)[..., None, None]).square().sum((1, 2))
        else:
            pairs = zip(self.shrink, errors, strict=True)
            totals = torch.stack([self._group_errors(z * each.sqrt(), own) for each, own in pairs])
        return totals.nan_to_num(torch.inf, torch.inf)

    def _group_errors(self, scaled: Tensor, errors: Tensor) -> Tensor:
        """The left-out squared errors for one λ and groups of several rows: [targets].

        scaled: [groups, rows, rank], which is Z/√(s + λ); errors: [groups, rows, targets]. H_gg is
        WWᵀ, where W is `scaled` with a column of 1/√n. Of I − WWᵀ and I − WᵀW, the smaller is
        factored.
        """
        w = torch.nn.functional.pad(scaled, (0, 1), value=self.count**-0.5)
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


def fit_ridge(
    blocks: Callable[[], Iterator[tuple[Tensor, Tensor]]],
    width: int,
    targets: Tensor,
    penalties: Tensor,
    add_up: SumOverRanks,
    has_groups: bool,
) -> Ridge | TridiagonalRidge:
    """Fits one layer for every λ. All ranks must call it together.

    `blocks` yields this rank's rows: their indices in `targets`, and their states, [rows, width].
    targets: [all ranks' rows, targets]; penalties: [λ]. `add_up` sums over the ranks. `has_groups`
    tells whether several rows will be left out together.
    """
    count = len(targets)
    target_means = targets.mean(0)
    centred_rows = row_coordinates = None
    if count > width:
        total = targets.new_zeros(width)
        gram = targets.new_zeros(width, width)
        products = targets.new_zeros(width, targets.shape[1])
        for places, states in blocks():
            total += states.sum(0)
            _add_lower_square(gram, states)
            products.addmm_(states.T, targets[places] - target_means)
        mean = add_up(total) / count
        eigenvalues, axes = torch.linalg.eigh(add_up(gram).addr_(mean, mean, alpha=-count))
        eigenvalues, axes = _without_null(eigenvalues, axes)
        loads = axes.T @ add_up(products)
    else:  # XXᵀ is the smaller square, and has the same eigenvalues.
        centred_rows = targets.new_zeros(count, width)
        for places, states in blocks():
            centred_rows[places] = states
        centred_rows = add_up(centred_rows)
        mean = centred_rows.mean(0)
        centred_rows -= mean
        gram = targets.new_zeros(count, count)
        _add_lower_square(gram, centred_rows.T)
        if not has_groups and TridiagonalRidge.suits(gram, penalties):
            return TridiagonalRidge(centred_rows, mean, gram, targets, penalties)
        eigenvalues, eigenvectors = _without_null(*torch.linalg.eigh(gram))
        axes = eigenvectors / eigenvalues.sqrt()
        row_coordinates = eigenvectors * eigenvalues.sqrt()
        loads = row_coordinates.T @ (targets - target_means)
    shrink = 1 / (eigenvalues + penalties[:, None])
    return Ridge(mean, axes, shrink, loads, target_means, count, centred_rows, row_coordinates)


def _without_null(values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Drops the ascending eigenvalues that are only rounding, and their columns of `vectors`."""
    first = int((values <= NULL * values[-1].clamp(min=0)).sum())
    return values[first:], vectors[:, first:]


def _add_lower_square(gram: Tensor, states: Tensor) -> None:
    """Adds XᵀX to the lower triangle, which is all that `eigh` reads."""
    stripe = max(128, len(gram) // 8)
    for start in range(0, len(gram), stripe):
        part = slice(start, start + stripe)
        before = slice(start + stripe)
        gram[part, before].addmm_(states[:, part].T, states[:, before])
