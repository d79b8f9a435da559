"""The paper's objective: a task's mean loss + λ/(2n)·‖θ‖², with a free intercept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from cd_lightning.probes.features import Features
from cd_lightning.probes.tasks import Classification

CONVERGED_GAP = 1e-6
CHUNKS_TO_A_BLOCK = 8  # The work on a chunk of logits makes about as many copies of it.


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

    def of_layers(self, only: list[int]) -> "Evaluation":
        if len(only) == self.value.shape[1]:
            return self
        return Evaluation(*(each[:, only] for each in vars(self).values()))

    def take_over(self, only: list[int], other: "Evaluation") -> None:
        """Puts in an evaluation of `only` these layers."""
        for own, new in zip(vars(self).values(), vars(other).values(), strict=True):
            own[:, only] = new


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
        only: list[int] | None = None,
    ) -> Evaluation:
        """The objective at `parameters`: [fits, layers, classes, width + 1].

        Known `logits` save one pass. The layers are `only` those, if they are given.
        """
        if logits is None:
            logits = self.features.times(parameters, only)
        residuals, sums = torch.empty_like(logits), []
        for some in self._chunks(logits):
            residuals[:, some], curvatures = self.derivatives(logits[:, some])
            sums.append(_over_rows(self.shares * self.rows.losses(logits[:, some]), curvatures))
        loss, curvature = self.features.ranks.add_up(torch.cat(sums, -1))
        weight = penalized(parameters)
        value = loss + weight_decay / 2 * dot(weight, weight)
        gradient = self.features.transposed_times(residuals, only) + weight_decay * weight
        # The penalty makes the objective strongly convex in the weights, so at most ‖g‖²/(2·decay)
        # is left to gain. The intercept has no penalty: its share is what a Newton step would gain.
        in_weights = gradient[..., :-1].square().sum((-2, -1)) / weight_decay
        in_intercept = gradient[..., -1].square().sum(-1) * logits.shape[-2] / curvature
        return Evaluation(logits, gradient, value, (in_weights + in_intercept) / (2 * value))

    def along(self, logits: Tensor, change: Tensor, length: Tensor) -> Tensor:
        """Slope and curvature, [2, fits, layers], at `length` times a change of the logits."""
        sums = []
        for some in self._chunks(logits):
            moved = logits[:, some].addcmul(length[:, some, None, None], change[:, some])
            slopes, curvatures = self.rows.along(moved, change[:, some])
            sums.append(_over_rows(self.shares * slopes, self.shares * curvatures))
        return self.features.ranks.add_up(torch.cat(sums, -1))

    def curvatures(self, logits: Tensor) -> Tensor:
        """The second of the `derivatives`."""
        return torch.cat([self.derivatives(logits[:, s])[1] for s in self._chunks(logits)], 1)

    def derivatives(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's first and second derivative by its logit, shaped like the logits."""
        first, second = self.rows.derivatives(logits)
        return self.shares * first, self.shares * second

    def _chunks(self, logits: Tensor) -> Iterator[slice]:
        """So few layers at a time that the work on their logits stays in a CPU's cache."""
        layer = CHUNKS_TO_A_BLOCK * max(1, logits[:, 0].nbytes)
        size = max(1, self.features.budget.block_bytes // layer)
        return (slice(first, first + size) for first in range(0, logits.shape[1], size))


def _over_rows(*per_row: Tensor) -> Tensor:
    return torch.stack([each.sum((-2, -1)) for each in per_row])


def penalized(parameters: Tensor) -> Tensor:
    """The parameters with 0 for each intercept."""
    return pad(parameters[..., :-1], (0, 1))


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Each probe's inner product: two of [fits, layers, classes, width + 1] -> [fits, layers]."""
    return (first * second).sum((-2, -1))
