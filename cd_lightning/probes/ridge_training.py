"""Trains all fits of a design by ridge regression, each layer and target with its own λ."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.base.devices import CPU
from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.probes.budget import Workload
from cd_lightning.probes.design import CONTROL, REAL, Design
from cd_lightning.probes.ridge import Ridge
from cd_lightning.probes.stack import OptimizerFactory
from cd_lightning.probes.training import Job, Training

PENALTIES = [float(f"{10 ** (half / 2):.3g}") for half in range(-8, 17)]  # From 1e-4 to 1e8.
SQUARES = 10  # XᵀX in float64, its eigenvectors, and the work on them.


@dataclass(frozen=True)
class _Outcome:
    """One layer's fit: each target's λ, the objective, and the left-out error."""

    l2: list[float]
    objective: float
    error: float


class RidgeTraining(Training):
    """Solves every fit exactly, in one iteration.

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
            features.rescale((job.rows.weights > 0).to(device), each_feature=True)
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
