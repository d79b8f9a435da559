"""The paper's objective: a task's mean loss + λ/(2n)·‖θ‖², with a free intercept."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from cd_lightning.probes.features import Features
from cd_lightning.probes.tasks import Classification

CONVERGED_GAP = 1e-6


@dataclass(frozen=True)
class Evaluation:
    """The objective at one point.

    logits: [fits, layers, classes, rows]; gradient: [fits, layers, classes, width + 1], penalty
    included; value and gap: [fits, layers]. `gap` bounds (value - optimum) / value.
    """

    logits: Tensor
    gradient: Tensor
    value: Tensor
    gap: Tensor

    @property
    def converged(self) -> Tensor:
        return self.gap <= CONVERGED_GAP


class Objective:
    """The data's part of the objective. labels and row_weights: [fits, rows].

    A fit's weights of 0 leave rows out. Its strength c multiplies them all, and so acts as λ/c.
    """

    def __init__(
        self,
        features: Features,
        task: Classification,
        labels: Tensor,
        row_weights: Tensor,
        strengths: Sequence[float] | None = None,
    ) -> None:
        self.features, self.labels = features, labels
        self.rows = task.loss(labels, features.dtype)
        weights = row_weights.to(features.dtype)
        self.strengths = weights.new_tensor(strengths or [1.0] * len(labels))
        self.shares = (weights * self.strengths[:, None] / features.n_rows)[:, None, None]

    def total(self, logits: Tensor) -> Tensor:
        """The mean loss: [fits, layers]."""
        return self.features.ranks.add_up((self.shares * self.rows.losses(logits)).sum((-2, -1)))

    def evaluate(
        self,
        parameters: Tensor,
        weight_decay: float,
        logits: Tensor | None = None,
        moved: tuple[list[int], Evaluation] | None = None,
    ) -> Evaluation:
        """The objective at `parameters`: [fits, layers, classes, width + 1].

        Known `logits` save one pass. With `moved`, only these layers have changed since that
        evaluation, and only they are read.
        """
        if logits is None:
            logits = self.features.times(parameters)
        residuals, curvatures = self.derivatives(logits)
        loss, curvature = self._over_rows(self.shares * self.rows.losses(logits), curvatures)
        weight = penalized(parameters)
        value = loss + weight_decay / 2 * dot(weight, weight)
        only, before = moved or (None, None)
        gradient = self.features.transposed_times(residuals, only) + weight_decay * weight
        if before is not None:
            gradient, fresh = before.gradient.clone(), gradient
            gradient[:, only] = fresh[:, only]
        # The penalty makes the objective strongly convex in the weights, so at most ‖g‖²/(2·decay)
        # is left to gain. The intercept has no penalty: its share is what a Newton step would gain.
        in_weights = gradient[..., :-1].square().sum((-2, -1)) / weight_decay
        in_intercept = gradient[..., -1].square().sum(-1) * logits.shape[-2] / curvature
        return Evaluation(logits, gradient, value, (in_weights + in_intercept) / (2 * value))

    def along(self, logits: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """Slope and curvature, [fits, layers], as the logits move by `change`. Reads no states."""
        slopes, curvatures = self.rows.along(logits, change)
        return self._over_rows(self.shares * slopes, self.shares * curvatures)

    def derivatives(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's first and second derivative by its logit, shaped like the logits."""
        first, second = self.rows.derivatives(logits)
        return self.shares * first, self.shares * second

    def _over_rows(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        totals = self.features.ranks.add_up(
            torch.stack([first.sum((-2, -1)), second.sum((-2, -1))])
        )
        return totals[0], totals[1]


def penalized(parameters: Tensor) -> Tensor:
    """The parameters with 0 for each intercept."""
    return pad(parameters[..., :-1], (0, 1))


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Each probe's inner product: two of [fits, layers, classes, width + 1] -> [fits, layers]."""
    return (first * second).sum((-2, -1))
