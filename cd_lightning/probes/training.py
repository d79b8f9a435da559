"""Trains all fits of a design on one rank's rows, and chooses among them by training rows alone."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from cd_lightning.base.devices import exact_products
from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.probes.batch import Ranks, StateBatch
from cd_lightning.probes.budget import Workload
from cd_lightning.probes.design import CONTROL, INNER, REAL, Design
from cd_lightning.probes.features import Features
from cd_lightning.probes.logits import predictions
from cd_lightning.probes.metrics import class_metric
from cd_lightning.probes.objective import Objective
from cd_lightning.probes.solvers import start_solver
from cd_lightning.probes.stack import HIDDEN, MlpStack, ProbeStack
from cd_lightning.probes.tasks import Classification, Regression

RIDGE_SQUARES = 10  # XᵀX, its eigenvectors, and the work on them.


def workload_of(settings: ProbeSettings, design: Design) -> Workload:
    # An MLP's hidden units are in float32, and have half as many companions as a logit.
    logits = design.task.outputs + (HIDDEN // 4 if settings.probe == "mlp" else 0)
    factors = len(settings.penalties) if settings.probe == "logistic" else 0
    if isinstance(design.task, Regression):  # Its squares are in float64, and none is kept.
        return Workload(len(design.fits) * logits, 0, squares=RIDGE_SQUARES)
    return Workload(len(design.fits) * logits, factors, classes=design.task.outputs)


def new_stack(
    settings: ProbeSettings,
    design: Design,
    shape: tuple[int, int],
    dtype: torch.dtype,
    seed: int,
) -> ProbeStack:
    """Untrained probes for all fits of the design. shape: [layers, width]."""
    (layers, width) = shape
    fits = len(design.fits)
    if settings.probe == "mlp":
        return MlpStack(fits, layers, design.task.outputs, width, design.parts, seed)
    return ProbeStack(fits, layers, design.task.outputs, width, dtype, design.parts)


class Training:
    """The training of a design for classes. Its `summary` picks the stack's `chosen`.

    `metric` is the curve by which cross-validation picks a layer.
    """

    @exact_products()
    def __init__(
        self,
        settings: ProbeSettings,
        design: Design,
        stack: ProbeStack,
        optimizer: Optimizer,
        rows: StateBatch,
        ranks: Ranks,
        metric: str = "accuracy",
    ) -> None:
        self._metric = metric
        self._settings, self._design, self._stack = settings, design, stack
        self._started = time.perf_counter()
        device = stack.weight.device
        features = Features(rows, device, ranks)
        self.state_scale: list[float] = features.scale.tolist()
        self._places = places = design.places(rows.ids)
        self._labels = design.labels[:, places].to(device)
        weights, self._held_out = (
            each[:, places].to(features.dtype).to(device)
            for each in (design.weights, design.held_out)
        )
        if settings.standardize or settings.probe == "mlp":
            features.rescale(weights > 0, each_feature=settings.standardize)
        # The optimizer has one weight decay, the first λ's. Weights of c make that act as λ/c.
        penalties = settings.penalties
        self._strengths = [penalties[0] / penalties[fit.penalty] for fit in design.fits]
        assert isinstance(design.task, Classification)
        self._loss = Objective(features, design.task, self._labels, weights, self._strengths)
        decay = penalties[0] / features.n_rows
        self.solver = start_solver(
            stack, self._loss, optimizer, decay, settings.probe, rows.held_out
        )

    @property
    def finished(self) -> bool:
        return self.solver.finished

    def iterate(self, step: Callable[[], object] | None = None) -> None:
        self.solver.iterate(step)

    def close(self) -> None:
        self.solver.close()

    def summary(self, iterations: int) -> TrainingSummary:
        """Where training stands. A layer has converged when all of its fits have."""
        penalties, best_layer = self._choose()
        last = self.solver.evaluation
        fits = self._stack.chosen[0, REAL].tolist()
        values = last.value.tolist()
        is_convex = self._settings.probe == "logistic"
        # The mean is over the rows of all fits, which with repeats are more than part 0's.
        share = float((self._design.weights[0] > 0).double().mean())
        return TrainingSummary(
            converged=last.converged.all(0).tolist(),
            objective=[values[fit][n] / self._strengths[fit] / share for n, fit in enumerate(fits)],
            gap=[g if is_convex and math.isfinite(g) else None for g in last.gap.amax(0).tolist()],
            l2=[self._settings.penalties[each] for each in penalties],
            best_layer=best_layer,
            iterations=iterations,
            seconds=time.perf_counter() - self._started,
        )

    def _choose(self) -> tuple[list[int], int | None]:
        """Part 0's λ by layer, as places in the list, and its best layer if it has inner fits."""
        design = self._design
        choices = range(len(self._settings.penalties))
        merits = self._merits() if design.numbers(0, INNER, 0) else None
        found = []
        for part in range(design.parts):
            best = [0] * len(self.state_scale)
            best_layer = None
            if merits is not None and design.numbers(part, INNER, 0):
                totals = [merits[design.numbers(part, INNER, k)].sum(0) for k in choices]
                # Rounded, since sums of class weights tie only up to the order of adding.
                by_layer = torch.stack(totals, dim=1).round(decimals=6).tolist()
                best = [each.index(max(each)) for each in by_layer]
                if part == 0:
                    best_layer = self._best_layer(best, [max(each)[1] for each in by_layer])
            for role in (REAL, CONTROL):
                fits = [(design.numbers(part, role, k) or [-1])[0] for k in choices]
                self._stack.chosen[part, role] = torch.tensor([fits[each] for each in best])
            found.append((best, best_layer))
        return found[0]

    def _best_layer(self, penalties: list[int], tie_breakers: list[float]) -> int:
        """The layer with the best metric on the pooled inner folds, each at its chosen λ."""
        design, logits = self._design, self.solver.evaluation.logits
        pooled = logits.new_zeros(*logits.shape[1:3], design.labels.shape[1])
        for layer, penalty in enumerate(penalties):
            fits = design.numbers(0, INNER, penalty)
            is_held_out = self._held_out[fits, None] > 0
            pooled[layer][:, self._places] = (logits[fits, layer] * is_held_out).sum(0)
        pooled = self._loss.features.ranks.add_up(pooled).cpu().double()
        rows = design.weights[0] > 0
        scores = class_metric(self._metric, pooled[..., rows], design.labels[0, rows])
        merits = [(round(score, 9), tie) for score, tie in zip(scores, tie_breakers, strict=True)]
        return merits.index(max(merits))

    def _merits(self) -> Tensor:
        """[fits, layers, 2]: the held-out rows' hits, and to break ties, minus their loss."""
        logits, weights = self.solver.evaluation.logits, self._held_out[:, None]
        right = (predictions(logits) == self._labels[:, None]) * weights
        losses = self._loss.rows.losses(logits)[:, :, 0] * weights
        return self._loss.features.ranks.add_up(
            torch.stack([right.sum(-1), -losses.sum(-1)], -1)
        ).cpu()
