"""Trains classifiers, and chooses their λ and the best layer by the training rows alone."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cd_lightning.base.devices import exact_products
from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.probes.budget import Workload
from cd_lightning.probes.design import CONTROL, INNER, REAL, Design
from cd_lightning.probes.objective import Objective
from cd_lightning.probes.training import Job, Training


class ClassTraining(Training):
    """Minimizes the cross-entropy of every fit, with the solver that suits the kind of probe."""

    needs_inner_folds = True

    @exact_products()
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = job.settings
        design = job.design
        features = self._features
        device = features.device
        self._score_layers = job.score_layers
        self._places = design.places(job.rows.ids)
        labels = design.labels[:, self._places].to(device)
        self._held_out = design.held_out[:, self._places].to(features.dtype).to(device)
        weights = job.rows.weights.to(features.dtype).to(device)
        if settings.standardize:
            features.rescale(each_feature=True)
        # The optimizer has only the first λ's weight decay. Scaling a fit's loss by c gives it λ/c.
        penalties = settings.penalties
        self._strengths = [penalties[0] / penalties[fit.penalty] for fit in design.fits]
        self._loss = Objective(features, design.outputs, labels, weights, self._strengths)
        decay = penalties[0] / features.n_rows
        self.solver = job.stack.solver(self._loss, job.optimizer, decay)

    @staticmethod
    def workload(settings: ProbeSettings, design: Design) -> Workload:
        kind = settings.kind
        logits = len(design.fits) * (design.outputs + kind.stack.extra_logits)
        families = {(fit.role == CONTROL, fit.penalty) for fit in design.fits}
        return Workload(logits, len(families) if kind.is_convex else 0, classes=design.outputs)

    @property
    def finished(self) -> bool:
        return self.solver.finished

    def iterate(self, step: Callable[[], object] | None = None) -> None:
        self.solver.iterate(step)

    def close(self) -> None:
        super().close()
        self.solver.close()

    def summary(self, iterations: int) -> TrainingSummary:
        """Where training stands. A layer has converged when all of its fits have."""
        penalties, best_layer = self._choose()
        last = self.solver.evaluation
        fits = self._stack.chosen[0, REAL].tolist()
        values = last.value.tolist()
        is_convex = self._settings.kind.is_convex
        # The objective averages over the rows of all fits. With repeats, part 0 has only a share.
        share = float((self._design.weights[0] > 0).double().mean())
        objectives = [
            values[fit][layer] / self._strengths[fit] / share for layer, fit in enumerate(fits)
        ]
        worst_gaps = last.gap.amax(0).tolist()
        return TrainingSummary(
            converged=last.converged.all(0).tolist(),
            objective=objectives,
            gap=[gap if is_convex and math.isfinite(gap) else None for gap in worst_gaps],
            l2=[self._settings.penalties[each] for each in penalties],
            best_layer=best_layer,
            iterations=iterations,
            seconds=self._seconds,
        )

    def _choose(self) -> tuple[list[int], int | None]:
        """Chooses each part's λ for every layer, and notes the chosen fits in the stack.

        Returns part 0's choices as indices into the list of λ, and its best layer, which is None
        without inner fits.
        """
        design = self._design
        choices = range(len(self._settings.penalties))
        merits = self._held_out_scores() if design.fit_indices(0, INNER, 0) else None
        found = []
        for part in range(design.parts):
            best = [0] * len(self.state_scale)
            best_layer = None
            if merits is not None and design.fit_indices(part, INNER, 0):
                totals = [merits[design.fit_indices(part, INNER, k)].sum(0) for k in choices]
                # Rounded, since sums of class weights tie only up to the order of adding.
                by_layer = torch.stack(totals, dim=1).round(decimals=6).tolist()
                best = [each.index(max(each)) for each in by_layer]
                if part == 0:
                    best_layer = self._best_layer(best, [max(each)[1] for each in by_layer])
            for role in (REAL, CONTROL):
                candidates = [design.fit_indices(part, role, k) for k in choices]
                fits = [numbers[0] if numbers else -1 for numbers in candidates]
                self._stack.chosen[part, role] = torch.tensor([fits[each] for each in best])
            found.append((best, best_layer))
        return found[0]

    def _best_layer(self, penalties: list[int], tie_breakers: list[float]) -> int:
        """The layer with the best metric on the pooled inner folds, each at its chosen λ."""
        design = self._design
        logits = self.solver.evaluation.logits
        pooled = logits.new_zeros(*logits.shape[1:3], design.labels.shape[1])
        for layer, penalty in enumerate(penalties):
            fits = design.fit_indices(0, INNER, penalty)
            is_held_out = self._held_out[fits, None] > 0
            pooled[layer][:, self._places] = (logits[fits, layer] * is_held_out).sum(0)
        pooled = self._features.ranks.add_up(pooled).cpu().double()
        rows = design.weights[0] > 0
        found = self._score_layers(pooled[..., rows].numpy(), design.labels[0, rows].numpy())
        scores = found.tolist()
        merits = [(round(score, 9), tie) for score, tie in zip(scores, tie_breakers, strict=True)]
        return merits.index(max(merits))

    def _held_out_scores(self) -> Tensor:
        """Each fit's score on its held-out rows: [fits, layers, 2].

        The two numbers are the weighted count of right answers and, to break ties, minus the loss.
        """
        logits = self.solver.evaluation.logits
        weights = self._held_out[:, None]
        right = self._loss.row_loss.is_right(logits) * weights
        losses = self._loss.row_loss.losses(logits)[:, :, 0] * weights
        own_scores = torch.stack([right.sum(-1), -losses.sum(-1)], -1)
        return self._features.ranks.add_up(own_scores).cpu()
