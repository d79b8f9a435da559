"""The paper's objective: mean cross-entropy + λ/(2n)·‖θ‖², with a free intercept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from cd_lightning.probes.features import Features

CONVERGED_GAP = 1e-6
CHUNKS_PER_BLOCK = 8  # The work on a chunk of logits makes about as many copies of it.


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

    def update(self, layers: list[int], other: "Evaluation") -> None:
        """Overwrites some layers in place with `other`, an evaluation of just those."""
        for own, new in zip(vars(self).values(), vars(other).values(), strict=True):
            own[:, layers] = new


class Objective:
    """The objective of every fit on its labels. labels and row_weights: [fits, rows].

    A weight of 0 leaves a row out of a fit. A fit's strength c multiplies all its weights, which
    has the same optimum as a penalty of λ/c.
    """

    def __init__(
        self,
        features: Features,
        outputs: int,
        labels: Tensor,
        row_weights: Tensor,
        strengths: Sequence[float] | None = None,
    ) -> None:
        self.features = features
        self.labels = labels
        self.outputs = outputs
        self.row_loss = row_loss_for(labels, outputs, features.dtype)
        self.row_weights = row_weights.to(features.dtype)
        self.strengths = self.row_weights.new_tensor(strengths or [1.0] * len(labels))
        self.shares = (self.row_weights * self.strengths[:, None] / features.n_rows)[:, None, None]

    def families(self) -> Tensor:
        """For each fit, the index of the first fit with the same labels and strength: [fits].

        Such fits are unsure of much the same rows, unlike the control, and so can share a Hessian.
        """
        other_labels = torch.stack([(self.labels != each).any(1) for each in self.labels])
        differ = self.features.ranks.any(other_labels) | (self.strengths[:, None] != self.strengths)
        return differ.int().argmin(1)

    def total(self, logits: Tensor) -> Tensor:
        """The mean loss: [fits, layers]."""
        return self.features.ranks.add_up(
            (self.shares * self.row_loss.losses(logits)).sum((-2, -1))
        )

    def evaluate(
        self,
        parameters: Tensor,
        weight_decay: float,
        logits: Tensor | None = None,
        layers: list[int] | None = None,
    ) -> Evaluation:
        """The objective at `parameters`: [fits, layers, classes, width + 1].

        Known `logits` save a pass. `layers` are those that `parameters` hold, by default all.
        """
        layers = layers or self.features.layers
        if logits is None:
            logits = self.features.times(parameters, layers)
        residuals = torch.empty_like(logits)
        sums = []
        for chunk in self._chunks(logits):
            losses, slopes = self.row_loss.losses_and_slopes(logits[:, chunk])
            torch.mul(slopes, self.shares, out=residuals[:, chunk])
            curvatures = curvatures_of(slopes).sum(-2, keepdim=True)
            sums.append(self._weighted_sums(losses, curvatures))
        loss, curvature = self.features.ranks.add_up(torch.cat(sums, -1))
        weight = penalized(parameters)
        value = loss + weight_decay / 2 * dot(weight, weight)
        gradient = self.features.transposed_times(residuals, layers) + weight_decay * weight
        # The penalty makes the objective strongly convex in the weights, so at most ‖g‖²/(2·decay)
        # is left to gain. The intercept has no penalty: its share is what a Newton step would gain.
        in_weights = gradient[..., :-1].square().sum((-2, -1)) / weight_decay
        in_intercept = gradient[..., -1].square().sum(-1) * logits.shape[-2] / curvature
        gap = (in_weights + in_intercept) / (2 * value)
        return Evaluation(logits, gradient, value, gap)

    def slope_and_curvature(self, logits: Tensor, change: Tensor, length: Tensor) -> Tensor:
        """The loss's two derivatives by `length`, at logits + length·change: [2, fits, layers].

        logits and change: [fits, layers, classes, rows]; length: [fits, layers].
        """
        sums = []
        for chunk in self._chunks(logits):
            moved = logits[:, chunk].addcmul(length[:, chunk, None, None], change[:, chunk])
            slopes, curvatures = self.row_loss.directional_derivatives(moved, change[:, chunk])
            sums.append(self._weighted_sums(slopes, curvatures))
        return self.features.ranks.add_up(torch.cat(sums, -1))

    def curvatures(self, logits: Tensor) -> Tensor:
        """Each row's second derivative by its logit, shaped like the logits."""
        return self.shares * curvatures_of(self.row_loss.losses_and_slopes(logits)[1])

    def _weighted_sums(self, *per_row: Tensor) -> Tensor:
        """Several tensors of [fits, layers, 1, rows] -> their sums: [tensors, fits, layers]."""
        return torch.stack([each[:, :, 0] @ self.shares[:, 0].mT for each in per_row])[..., 0]

    def _chunks(self, logits: Tensor) -> Iterator[slice]:
        """Cuts the layers into chunks so small that the work on their logits fits a CPU's cache."""
        layer_bytes = CHUNKS_PER_BLOCK * max(1, logits[:, 0].nbytes)
        size = max(1, self.features.budget.block_bytes // layer_bytes)
        return (slice(first, first + size) for first in range(0, logits.shape[1], size))


class Logistic:
    """Cross-entropy for two labels, which share one logit. It is exact where 1 - p rounds to 0.

    logits: [fits, layers, classes, rows]; labels: [fits, rows].
    """

    def __init__(self, labels: Tensor, dtype: torch.dtype) -> None:
        self._signs = (2 * labels.to(dtype) - 1)[:, None, None]

    def losses(self, logits: Tensor) -> Tensor:
        """Each row's loss: [fits, layers, 1, rows]."""
        return logsigmoid(self._signs * logits).neg_()

    def is_right(self, logits: Tensor) -> Tensor:
        """Whether the likeliest label is the row's own: [fits, layers, rows]."""
        return ((logits > 0) == (self._signs > 0))[:, :, 0]

    def losses_and_slopes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The losses, and their derivatives by each logit, which are shaped like the logits."""
        return self.losses(logits), self._slopes(logits)

    def directional_derivatives(self, logits: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """The first and second derivative in the direction `change`: [fits, layers, 1, rows]."""
        slopes = self._slopes(logits)
        return slopes * change, curvatures_of(slopes).mul_(change).mul_(change)

    def _slopes(self, logits: Tensor) -> Tensor:
        return (-self._signs * logits).sigmoid_().mul_(-self._signs)


class Softmax:
    """Cross-entropy for more labels, with a logit each, as in scikit-learn. See `Logistic`."""

    def __init__(self, labels: Tensor) -> None:
        self._labels = labels[:, None, None]

    def losses(self, logits: Tensor) -> Tensor:
        return self.losses_and_slopes(logits)[0]

    def is_right(self, logits: Tensor) -> Tensor:
        return logits.argmax(-2) == self._labels[:, 0]

    def losses_and_slopes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        labels = self._labels.expand(-1, logits.shape[1], -1, -1)
        shifted = logits - logits.amax(-2, keepdim=True)
        own = shifted.gather(-2, labels)
        wrong = shifted.exp_().scatter_(-2, labels, 0)
        others = wrong.sum(-2, keepdim=True)
        slopes = wrong.scatter_(-2, labels, -others).div_(others + own.exp())
        return -logsigmoid(own - others.log()), slopes

    def directional_derivatives(self, logits: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        labels = self._labels.expand(-1, logits.shape[1], -1, -1)
        odds = (logits - logits.amax(-2, keepdim=True)).exp_()
        total = odds.sum(-2, keepdim=True)
        change = change - change.gather(-2, labels)
        mean = odds.mul_(change).sum(-2, keepdim=True) / total
        square = odds.mul_(change).sum(-2, keepdim=True) / total
        return mean, (square - mean.square()).clamp(min=0)


def row_loss_for(labels: Tensor, outputs: int, dtype: torch.dtype) -> Logistic | Softmax:
    return Logistic(labels, dtype) if outputs == 1 else Softmax(labels)


def curvatures_of(slopes: Tensor) -> Tensor:
    """A cross-entropy's second derivative by each logit, p(1 - p), from its first."""
    wrong = slopes.abs()
    return wrong.addcmul_(wrong, wrong, value=-1)


def penalized(parameters: Tensor) -> Tensor:
    """The parameters with 0 for each intercept."""
    return pad(parameters[..., :-1], (0, 1))


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Each probe's inner product: two of [fits, layers, classes, width + 1] -> [fits, layers]."""
    return (first * second).sum((-2, -1))


def joined(weight: Tensor, bias: Tensor) -> Tensor:
    """A copy of the weight with the bias as its last column: [fits, layers, classes, width + 1]."""
    return torch.cat([weight, bias[..., None]], dim=-1).detach()
