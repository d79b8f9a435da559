"""Trains all fits of a design by ridge regression, each layer and target with its own λ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.base.devices import CPU
from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.probes.budget import Workload
from cd_lightning.probes.design import CONTROL, REAL, Design
from cd_lightning.probes.optimizers import OptimizerFactory
from cd_lightning.probes.ridge import Ridge, fit_ridge
from cd_lightning.probes.training import Job, Training
from cd_lightning.probes.tridiagonal_ridge import TridiagonalRidge

PENALTIES = [float(f"{10 ** (half / 2):.3g}") for half in range(-8, 17)]  # From 1e-4 to 1e8.
GROUP_ROWS = 1024  # The rows whose left-out errors are computed at once, in groups of several.
SQUARES = 10  # XᵀX in float64, its eigenvectors, and the work on them.


@dataclass(frozen=True)
class _Outcome:
    """One layer's fit: each target's λ, the objective, and the left-out error."""

    l2: list[float]
    objective: float
    error: float


class RidgeTraining(Training):
    """Solves every fit exactly, in one iteration.

    The ranks add up their rows' products, so each of them gets the same probes.
    """

    needs_inner_folds = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        features = self._features
        device = job.stack.weight.device
        self._ranks = job.ranks
        self._device = device if features.dtype == torch.float64 else CPU  # Ridge needs float64.
        places = torch.tensor(job.design.places(job.rows.ids), dtype=torch.long)
        # For each row of the design, its index among this rank's rows, or -1.
        self._local_index = torch.full((job.design.weights.shape[1],), -1)
        self._local_index[places] = torch.arange(len(places))
        if job.settings.standardize:
            features.rescale((job.design.weights[:, places] > 0).to(device), each_feature=True)
            job.stack.gain.copy_(features.gain)  # type: ignore[arg-type]
        job.stack.centre.copy_(features.origin)
        self._penalties = PENALTIES if job.settings.l2 is None else job.settings.penalties
        self._block_rows = max(1, job.rows.budget.block_bytes // (8 * features.centre.shape[1]))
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
        targets = design.labels[fits].transpose(0, 1).flatten(1).to(self._device)
        gain = stack.gain[fits[0], layer].to(self._device)

        def states_of(design_rows: Tensor) -> Tensor:
            local_rows = self._local_index[design_rows]
            states = self._features.layer_rows(layer, local_rows).to(self._device).double()
            return states.mul_(gain) if self._settings.standardize else states

        def blocks() -> Iterator[tuple[Tensor, Tensor]]:
            for places in (self._local_index[rows] >= 0).nonzero()[:, 0].split(self._block_rows):
                yield places, states_of(rows[places])

        penalties = targets.new_tensor(self._penalties)
        leaves_out = len(penalties) > 1 or self._settings.choose_layer
        has_groups = leaves_out and len(design.units[part, rows].unique()) < len(rows)
        width = gain.shape[-1]
        ridge = fit_ridge(blocks, width, targets[rows], penalties, self._add_up, has_groups)
        errors = targets.new_zeros(len(penalties), targets.shape[1])
        if leaves_out:
            errors = self._left_out_errors(ridge, part, rows, targets, states_of)
        spreads = (targets[rows] - ridge.target_means).square().sum(0)
        if self._settings.l2_per_target:
            errors /= spreads.where(spreads > 0, 1)  # So that no target's unit picks the layer.
        else:
            by_fit = errors.unflatten(1, (len(fits), -1)).mean(2)
            errors = by_fit.repeat_interleave(design.outputs, dim=1)
        # A tie goes to the largest λ, which matters where no λ can be judged.
        best = len(penalties) - 1 - errors.flip(0).argmin(0)
        weight, bias = ridge.weights(best)
        stack.weight[fits, layer] = weight.unflatten(0, (len(fits), -1)).to(stack.weight)
        stack.bias[fits, layer] = bias.unflatten(0, (len(fits), -1)).to(stack.bias)
        explained = ridge.explained(best)
        first_fit = slice(design.outputs)
        return _Outcome(
            l2=[self._penalties[each] for each in best[first_fit].tolist()],
            objective=float((spreads - explained)[first_fit].sum()) / (2 * len(rows)),
            error=float(errors.amin(0)[first_fit].sum()),
        )

    def _left_out_errors(
        self,
        ridge: Ridge | TridiagonalRidge,
        part: int,
        rows: Tensor,
        targets: Tensor,
        states_of: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """The squared errors of all ranks' rows, with each unit left out in turn: [λ, targets].

        A unit whose rows lie on several ranks is put together on every rank.
        """
        if isinstance(ridge, TridiagonalRidge):
            return self._add_up(ridge.left_out_errors() / self._ranks.count)
        units, order = self._design.units[part, rows].sort(stable=True)
        sizes = units.bincount()[units]
        total = targets.new_zeros(len(ridge.shrink), targets.shape[1])
        for size in sizes.unique().tolist():
            groups = rows[order[sizes == size]].view(-1, size)
            if ridge.row_coordinates is not None:
                z = ridge.row_coordinates[order[sizes == size].view(-1, size)]
                total += ridge.left_out_errors(z, targets[groups]) / self._ranks.count
                continue
            if size == 1:
                groups = groups[self._local_index[groups[:, 0]] >= 0]
            # Ranks exchange the rows of larger groups, so those chunks cannot follow the budget.
            at_once = self._block_rows if size == 1 else max(1, GROUP_ROWS // size)
            chunks = groups.split(at_once) if len(groups) else ()
            for chunk in chunks:
                if size == 1 or self._ranks.count == 1:
                    states = states_of(chunk.flatten()).unflatten(0, chunk.shape)
                    total += ridge.left_out_errors(ridge.coordinates(states), targets[chunk])
                    continue
                is_own = self._local_index[chunk] >= 0
                states = targets.new_zeros(*chunk.shape, len(ridge.mean))
                states[is_own] = states_of(chunk[is_own])
                whole = ridge.coordinates(self._add_up(states))
                total += ridge.left_out_errors(whole, targets[chunk]) / self._ranks.count
        return self._add_up(total)

    def _add_up(self, values: Tensor) -> Tensor:
        return values if self._ranks.count == 1 else self._ranks.add_up(values)
