"""Ridge regression with a free intercept, for many λ from one eigendecomposition.

With the centred states in their principal axes, Z, and eigenvalues s, the fit is H y with
H = 1/n + Z diag(1/(s + λ)) Zᵀ. Had a group g of rows been left out, its errors would have been
(I − H_gg)⁻¹ times what they are now. So no fit is ever repeated.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

Total = Callable[[Tensor], Tensor]
NULL = 1e-13  # Of the largest eigenvalue. Below it, a direction is rounding.


@dataclass(frozen=True)
class Ridge:
    """One layer's fits for all λ at once.

    mean: [width]; axes: [width, rank]; shrink: [λ, rank], which is 1/(s + λ); loads: [rank,
    targets], which is Zᵀy; level: [targets], the targets' means.

    With fewer rows than width, `axes` combine the centred `rows`, and Z is `known` for all of them.
    """

    mean: Tensor
    axes: Tensor
    shrink: Tensor
    loads: Tensor
    level: Tensor
    count: int
    rows: Tensor | None = None
    known: Tensor | None = None

    def coordinates(self, states: Tensor) -> Tensor:
        """[..., width] -> Z: [..., rank], where that is not `known`."""
        return (states - self.mean) @ self.axes

    def weights(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """For each target's place in the list of λ: weight [targets, width], and bias [targets]."""
        weight = (self.shrink[choices] * self.loads.T) @ self.axes.T
        weight = weight if self.rows is None else weight @ self.rows
        return weight, self.level - weight @ self.mean

    def left_out_errors(self, z: Tensor, targets: Tensor) -> Tensor:
        """[λ, targets]: the sum of squared errors, with each group left out in turn.

        z: [groups, rows, rank]; targets: [groups, rows, targets].
        """
        fitted = torch.einsum("grk,akt->agrt", z, self.shrink[..., None] * self.loads)
        errors = targets - self.level - fitted
        if z.shape[1] == 1:
            leverage = 1 / self.count + self.shrink @ z[:, 0].square().T
            totals = (errors / (1 - leverage)[..., None, None]).square().sum((1, 2))
        else:
            pairs = zip(self.shrink, errors, strict=True)
            totals = torch.stack([self._of_groups(z * each.sqrt(), own) for each, own in pairs])
        return totals.nan_to_num(torch.inf, torch.inf)

    def _of_groups(self, scaled: Tensor, errors: Tensor) -> Tensor:
        """H_gg is W Wᵀ, and of W's two sides the shorter one is inverted."""
        w = torch.nn.functional.pad(scaled, (0, 1), value=self.count**-0.5)
        is_tall = w.shape[1] > w.shape[2]
        square = w.mT @ w if is_tall else w @ w.mT
        square.neg_().diagonal(dim1=1, dim2=2).add_(1)
        factor, failed = torch.linalg.cholesky_ex(square)
        if failed.any():  # This λ is so small that rounding decides.
            return torch.full_like(errors[0, 0], torch.inf)
        solved = torch.cholesky_solve(w.mT @ errors if is_tall else errors, factor)
        return (errors + w @ solved if is_tall else solved).square().sum((0, 1))


def fit_ridge(
    blocks: Callable[[], Iterator[tuple[Tensor, Tensor]]],
    width: int,
    targets: Tensor,
    penalties: Tensor,
    add_up: Total,
) -> Ridge:
    """`blocks` gives this rank's rows: their places in `targets`, and their states.

    targets: [all ranks' rows, targets]; penalties: [λ]. `add_up` sums over the ranks.
    """
    count, level = len(targets), targets.mean(0)
    rest: tuple[Tensor, ...]
    if count > width:
        total, gram = targets.new_zeros(width), targets.new_zeros(width, width)
        products = targets.new_zeros(width, targets.shape[1])
        for places, states in blocks():
            total += states.sum(0)
            _add_lower_square(gram, states)
            products.addmm_(states.T, targets[places] - level)
        mean = add_up(total) / count
        values, axes = torch.linalg.eigh(add_up(gram).addr_(mean, mean, alpha=-count))
        values, axes = _without_null(values, axes)
        loads, rest = axes.T @ add_up(products), ()
    else:  # XXᵀ is the smaller square, and has the same eigenvalues.
        whole = targets.new_zeros(count, width)
        for places, states in blocks():
            whole[places] = states
        whole, square = add_up(whole), targets.new_zeros(count, count)
        whole -= (mean := whole.mean(0))
        _add_lower_square(square, whole.T)
        values, by_row = _without_null(*torch.linalg.eigh(square))
        axes, known = by_row / values.sqrt(), by_row * values.sqrt()
        loads, rest = known.T @ (targets - level), (whole, known)
    return Ridge(mean, axes, 1 / (values + penalties[:, None]), loads, level, count, *rest)


def _without_null(values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    first = int((values <= NULL * values[-1].clamp(min=0)).sum())
    return values[first:], vectors[:, first:]


def _add_lower_square(gram: Tensor, states: Tensor) -> None:
    """Adds XᵀX to the lower triangle, which is all that `eigh` reads."""
    stripe = max(128, len(gram) // 8)
    for start in range(0, len(gram), stripe):
        part, before = slice(start, start + stripe), slice(start + stripe)
        gram[part, before].addmm_(states[:, part].T, states[:, before])
