"""Ridge probes with a free intercept, for many λ from one eigendecomposition.

With the centred states in their principal axes, Z, and eigenvalues s, the fit is H y with
H = 1/n + Z diag(1/(s + λ)) Zᵀ. Had a group g of rows been left out, its errors would have been
(I − H_gg)⁻¹ times its errors in the full fit. So no fit is ever repeated.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.base.devices import CPU
from cd_lightning.base.products import add_gram
from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.probes.budget import Workload
from cd_lightning.probes.design import CONTROL, REAL, Design
from cd_lightning.probes.stack import OptimizerFactory
from cd_lightning.probes.training import Job, Training

PENALTIES = [float(f"{10 ** (half / 2):.3g}") for half in range(-8, 17)]  # From 1e-4 to 1e8.
SQUARES = 10  # XᵀX in float64, its eigenvectors, and the work on them.
NULL = 1e-13  # An eigenvalue below this share of the largest is only rounding.
ROWS_AT_ONCE = 1024  # Ranks exchange the rows, so this cannot follow one rank's budget.


@dataclass(frozen=True)
class _Outcome:
    """One layer's fit: each target's λ, the objective, and the left-out error."""

    l2: list[float]
    objective: float
    error: float


class RidgeTraining(Training):
    """Solves every fit exactly, in one iteration. Each layer and target has its own λ.

    The ranks pool their rows, a block at a time, so each of them gets the same probes.
    """

    needs_inner_folds = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        features = self._features
        device = features.device
        self._device = device if features.dtype == torch.float64 else CPU  # Ridge needs float64.
        places = torch.tensor(job.design.places(job.rows.ids), dtype=torch.long)
        # For each row of the design, its index among all ranks' rows.
        self._pooled_rows = features.pooled(places[None].to(device))[0].argsort()
        if job.settings.standardize:
            features.rescale(each_feature=True)
            job.stack.gain.copy_(features.gain)  # type: ignore[arg-type]
        job.stack.centre.copy_(features.origin)
        self._penalties = PENALTIES if job.settings.l2 is None else job.settings.penalties
        self._outcomes: list[_Outcome] = []  # Of part 0.

    @staticmethod
    def workload(settings: ProbeSettings, design: Design) -> Workload:
        return Workload(len(design.fits) * design.outputs, factors=0, squares=SQUARES)

    @staticmethod
    def default_optimizer(settings: ProbeSettings, width: int) -> OptimizerFactory:
        return torch.optim.SGD  # It never has a gradient, and is there for the Trainer.

    @property
    def finished(self) -> bool:
        return bool(self._outcomes)

    @torch.no_grad()
    def iterate(self, step: Callable[[], object] | None = None) -> None:
        design = self._design
        for part in range(design.parts):
            fits = [design.fit_indices(part, role, 0) for role in (REAL, CONTROL)]
            self._stack.chosen[part] = torch.tensor([each or [-1] for each in fits])
            for layer in range(len(self.state_scale)):
                outcome = self._solve(part, fits[REAL] + fits[CONTROL], layer)
                if part == 0:
                    self._outcomes.append(outcome)
        if step is not None:
            step()  # There is no gradient, but a trainer counts the step and writes a checkpoint.

    def summary(self, iterations: int) -> TrainingSummary | None:
        if not self.finished:
            return None
        layers = len(self.state_scale)
        errors = [each.error for each in self._outcomes]
        has_several_targets = self._design.outputs > 1
        return TrainingSummary(
            converged=[True] * layers,
            objective=[each.objective for each in self._outcomes],
            gap=[None] * layers,
            l2=[each.l2[0] for each in self._outcomes],
            l2_by_target=[each.l2 for each in self._outcomes] if has_several_targets else None,
            best_layer=errors.index(min(errors)) if self._settings.chooses_layer else None,
            iterations=iterations,
            seconds=self._seconds,
        )

    def _solve(self, part: int, fits: list[int], layer: int) -> _Outcome:
        """Solves one layer for fits that share their rows. The outcome is the first fit's."""
        design = self._design
        stack = self._stack
        rows = design.weights[fits[0]].nonzero()[:, 0]
        pooled_rows = self._pooled_rows[rows]
        targets = design.labels[fits].transpose(0, 1).flatten(1)[rows].to(self._device)
        gain = stack.gain[fits[0], layer].to(self._device)

        def states_of(places: Tensor) -> Tensor:
            states = self._features.pooled_states(layer, pooled_rows[places])
            return states.to(self._device).double().mul_(gain)

        penalties = targets.new_tensor(self._penalties)
        ridge = Ridge(states_of, self._features.width, targets, penalties)
        errors = targets.new_zeros(len(penalties), targets.shape[1])
        if len(penalties) > 1 or self._settings.choose_layer:
            errors = ridge.left_out_errors(design.units[part, rows])
        if self._settings.l2_per_target:
            # So that no target's unit picks the layer.
            errors /= ridge.spreads.where(ridge.spreads > 0, 1)
        else:
            by_fit = errors.unflatten(1, (len(fits), -1)).mean(2)
            errors = by_fit.repeat_interleave(design.outputs, dim=1)
        # A tie goes to the largest λ, which matters where no λ can be judged.
        best = len(penalties) - 1 - errors.flip(0).argmin(0)
        weight, bias = ridge.weights(best)
        stack.weight[fits, layer] = weight.unflatten(0, (len(fits), -1)).to(stack.weight)
        stack.bias[fits, layer] = bias.unflatten(0, (len(fits), -1)).to(stack.bias)
        first_fit = slice(design.outputs)
        return _Outcome(
            l2=[self._penalties[each] for each in best[first_fit].tolist()],
            objective=float(ridge.objectives(best)[first_fit].sum()),
            error=float(errors.amin(0)[first_fit].sum()),
        )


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
