"""Trains all fits of a design by ridge regression, each layer with the λ that suits it."""

import time
from collections.abc import Callable, Iterator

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
        self._started, self._settings, self._design = time.perf_counter(), settings, design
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
        stack.centre.copy_(features.centre)
        self._penalties = PENALTIES if settings.l2 is None else settings.penalties
        self._block = max(1, rows.budget.block_bytes // (8 * features.centre.shape[1]))
        self._chosen: list[tuple[int, float, float]] = []  # Part 0's λ, objective and error.
        self.finished = False

    @torch.no_grad()
    def iterate(self, step: Callable[[], object] | None = None) -> None:
        design = self._design
        for part in range(design.parts):
            fits = [design.numbers(part, role, 0) for role in (REAL, CONTROL)]
            self._stack.chosen[part] = torch.tensor([each or [-1] for each in fits])
            for layer in range(len(self.state_scale)):
                outcome = self._solve(fits[REAL] + fits[CONTROL], layer)
                self._chosen += [] if part else [outcome]
        self.finished = True
        if step is not None:
            step()  # It has no gradient, but a trainer counts it, and writes a checkpoint.

    def summary(self, iterations: int) -> TrainingSummary:
        layers = len(self.state_scale)
        choices, objective, errors = zip(*(self._chosen or [(0, 0.0, 0.0)] * layers), strict=True)
        chooses = self._settings.choose_layer or len(self._settings.penalties) > 1
        return TrainingSummary(
            converged=[self.finished] * layers,
            objective=list(objective),
            gap=[None] * layers,
            l2=[self._penalties[each] for each in choices],
            best_layer=errors.index(min(errors)) if chooses else None,
            iterations=iterations,
            seconds=time.perf_counter() - self._started,
        )

    def close(self) -> None:
        del self._features

    def _solve(self, fits: list[int], layer: int) -> tuple[int, float, float]:
        """Fits that train on the same rows. Gives the first one's λ, objective and error."""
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
            errors = self._left_out_errors(ridge, rows, targets, states_of)
        by_fit = errors.unflatten(1, (len(fits), -1)).sum(2)
        # Of equals the largest, which matters where no λ can be judged.
        best = len(penalties) - 1 - by_fit.flip(0).argmin(0)
        weight, bias = ridge.weights(best.repeat_interleave(design.task.outputs))
        stack.weight[fits, layer] = weight.unflatten(0, (len(fits), -1)).to(stack.weight)
        stack.bias[fits, layer] = bias.unflatten(0, (len(fits), -1)).to(stack.bias)
        own = slice(design.task.outputs)
        explained = (ridge.shrink[best[0], :, None] * ridge.loads[:, own].square()).sum()
        spread = (targets[rows, own] - ridge.level[own]).square().sum()
        return int(best[0]), float(spread - explained) / (2 * len(rows)), float(by_fit[best[0], 0])

    def _left_out_errors(
        self, ridge: Ridge, rows: Tensor, targets: Tensor, states_of: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Over all ranks' rows. A group that several ranks share is put together on each."""
        units, order = self._design.units[rows].sort(stable=True)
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
