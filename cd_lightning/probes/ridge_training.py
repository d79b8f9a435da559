"""Trains all fits of a design by ridge regression, each layer and target with its own λ."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.base.devices import CPU
from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.probes.batch import Ranks, StateBatch
from cd_lightning.probes.design import CONTROL, REAL, Design
from cd_lightning.probes.features import Features
from cd_lightning.probes.ridge import Ridge, fit_ridge
from cd_lightning.probes.stack import ProbeStack

PENALTIES = [float(f"{10 ** (half / 2):.3g}") for half in range(-8, 17)]  # From 1e-4 to 1e8.
GROUP_ROWS = 1024


@dataclass(frozen=True)
class _Outcome:
    """One layer's fit: each target's λ, the objective, and the left-out error."""

    l2: list[float]
    objective: float
    error: float


class RidgeTraining:
    """Stands for `Training`, and is finished after one iteration.

    The ranks add up their rows' products, so each of them gets the same probes.
    """

    def __init__(
        self,
        settings: ProbeSettings,
        design: Design,
        stack: ProbeStack,
        rows: StateBatch,
        ranks: Ranks,
    ) -> None:
        self._started = time.perf_counter()
        self._settings = settings
        self._design = design
        self._stack, self._ranks, device = stack, ranks, stack.weight.device
        self._features = features = Features(rows, device, ranks)
        self.state_scale: list[float] = features.scale.tolist()
        self._device = device if features.dtype == torch.float64 else CPU  # It needs 64 bits.
        places = torch.tensor(design.places(rows.ids), dtype=torch.long)
        # For each row of the design, its number among this rank's, or -1.
        self._own = torch.full((design.weights.shape[1],), -1)
        self._own[places] = torch.arange(len(places))
        if settings.standardize:
            features.rescale((design.weights[:, places] > 0).to(device), each_feature=True)
            stack.gain.copy_(features.gain)  # type: ignore[arg-type]
        stack.centre.copy_(features.origin)
        self._penalties = PENALTIES if settings.l2 is None else settings.penalties
        self._block = max(1, rows.budget.block_bytes // (8 * features.centre.shape[1]))
        self._outcomes: list[_Outcome] = []  # Of part 0.
        self.finished = False

    @torch.no_grad()
    def iterate(self, step: Callable[[], object] | None = None) -> None:
        design = self._design
        for part in range(design.parts):
            fits = [design.numbers(part, role, 0) for role in (REAL, CONTROL)]
            self._stack.chosen[part] = torch.tensor([each or [-1] for each in fits])
            for layer in range(len(self.state_scale)):
                outcome = self._solve(part, fits[REAL] + fits[CONTROL], layer)
                if part == 0:
                    self._outcomes.append(outcome)
        self.finished = True
        if step is not None:
            step()  # It has no gradient, but a trainer counts it, and writes a checkpoint.

    def summary(self, iterations: int) -> TrainingSummary:
        layers = len(self.state_scale)
        errors = [each.error for each in self._outcomes]
        has_several_targets = self._design.task.outputs > 1
        return TrainingSummary(
            converged=[self.finished] * layers,
            objective=[each.objective for each in self._outcomes],
            gap=[None] * layers,
            l2=[each.l2[0] for each in self._outcomes],
            l2_by_target=[each.l2 for each in self._outcomes] if has_several_targets else None,
            best_layer=errors.index(min(errors)) if self._settings.chooses_layer else None,
            iterations=iterations,
            seconds=time.perf_counter() - self._started,
        )

    def close(self) -> None:
        del self._features

    def _solve(self, part: int, fits: list[int], layer: int) -> _Outcome:
        """Solves one layer for fits that share their rows. The outcome is the first fit's."""
        design, stack = self._design, self._stack
        rows = design.weights[fits[0]].nonzero()[:, 0]
        targets = design.labels[fits].transpose(0, 1).flatten(1).to(self._device)
        gain = stack.gain[fits[0], layer].to(self._device)

        def states_of(some: Tensor) -> Tensor:
            found = self._features.layer_rows(layer, self._own[some]).to(self._device).double()
            return found.mul_(gain) if self._settings.standardize else found

        def blocks() -> Iterator[tuple[Tensor, Tensor]]:
            for places in (self._own[rows] >= 0).nonzero()[:, 0].split(self._block):
                yield places, states_of(rows[places])

        penalties = targets.new_tensor(self._penalties)
        ridge = fit_ridge(blocks, gain.shape[-1], targets[rows], penalties, self._add_up)
        errors = targets.new_zeros(len(penalties), targets.shape[1])
        if len(penalties) > 1 or self._settings.choose_layer:
            errors = self._left_out_errors(ridge, part, rows, targets, states_of)
        spreads = (targets[rows] - ridge.level).square().sum(0)
        if self._settings.l2_per_target:
            errors /= spreads.where(spreads > 0, 1)  # So that no target's unit picks the layer.
        else:
            by_fit = errors.unflatten(1, (len(fits), -1)).mean(2)
            errors = by_fit.repeat_interleave(design.task.outputs, dim=1)
        # Of equals the largest, which matters where no λ can be judged.
        best = len(penalties) - 1 - errors.flip(0).argmin(0)
        weight, bias = ridge.weights(best)
        stack.weight[fits, layer] = weight.unflatten(0, (len(fits), -1)).to(stack.weight)
        stack.bias[fits, layer] = bias.unflatten(0, (len(fits), -1)).to(stack.bias)
        explained = (ridge.shrink[best].T * ridge.loads.square()).sum(0)
        first_fit = slice(design.task.outputs)
        return _Outcome(
            l2=[self._penalties[each] for each in best[first_fit].tolist()],
            objective=float((spreads - explained)[first_fit].sum()) / (2 * len(rows)),
            error=float(errors.amin(0)[first_fit].sum()),
        )

    def _left_out_errors(
        self,
        ridge: Ridge,
        part: int,
        rows: Tensor,
        targets: Tensor,
        states_of: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Over all ranks' rows. A group that several ranks share is put together on each."""
        units, order = self._design.units[part, rows].sort(stable=True)
        sizes = units.bincount()[units]
        total = targets.new_zeros(len(ridge.shrink), targets.shape[1])
        for size in sizes.unique().tolist():
            groups = rows[order[sizes == size]].view(-1, size)
            if ridge.known is not None:
                z = ridge.known[order[sizes == size].view(-1, size)]
                total += ridge.left_out_errors(z, targets[groups]) / self._ranks.count
                continue
            if size == 1:
                groups = groups[self._own[groups[:, 0]] >= 0]
            # Ranks must cut alike, whatever their budgets.
            at_once = self._block if size == 1 else max(1, GROUP_ROWS // size)
            for some in groups.split(at_once) if len(groups) else ():
                if size == 1 or self._ranks.count == 1:
                    states = states_of(some.flatten()).unflatten(0, some.shape)
                    total += ridge.left_out_errors(ridge.coordinates(states), targets[some])
                    continue
                is_own = self._own[some] >= 0
                states = targets.new_zeros(*some.shape, len(ridge.mean))
                states[is_own] = states_of(some[is_own])
                whole = ridge.coordinates(self._add_up(states))
                total += ridge.left_out_errors(whole, targets[some]) / self._ranks.count
        return self._add_up(total)

    def _add_up(self, values: Tensor) -> Tensor:
        return values if self._ranks.count == 1 else self._ranks.add_up(values)
