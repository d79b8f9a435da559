"""Each row's cross-entropy and its derivatives, exact also where 1 - p would round to 0.

logits: [fits, layers, classes, rows]; labels: [fits, rows].
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class RowLoss(Protocol):
    """A convex loss of each row's logits, which is all that the solvers need of the labels."""

    def losses(self, logits: Tensor) -> Tensor:
        """Each row's loss: [fits, layers, 1, rows]."""

    def is_right(self, logits: Tensor) -> Tensor:
        """Whether the likeliest label is the row's own: [fits, layers, rows]."""

    def losses_and_slopes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The losses, and their derivatives by each logit, which are shaped like the logits."""

    def directional_derivatives(self, logits: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """The first and second derivative in the direction `change`: [fits, layers, 1, rows]."""


class Logistic:
    """Cross-entropy for two labels, which share one logit."""

    def __init__(self, labels: Tensor, dtype: torch.dtype) -> None:
        self._signs = (2 * labels.to(dtype) - 1)[:, None, None]

    def losses(self, logits: Tensor) -> Tensor:
        return -logsigmoid(self._signs * logits)

    def is_right(self, logits: Tensor) -> Tensor:
        return ((logits > 0) == (self._signs > 0))[:, :, 0]

    def losses_and_slopes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self.losses(logits), self._slopes(logits)

    def directional_derivatives(self, logits: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        slopes = self._slopes(logits)
        return slopes * change, curvatures_of(slopes) * change.square()

    def _slopes(self, logits: Tensor) -> Tensor:
        return -self._signs * torch.sigmoid(-self._signs * logits)


class Softmax:
    """Cross-entropy for more labels, with a logit each, as scikit-learn has it."""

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


def row_loss_for(labels: Tensor, outputs: int, dtype: torch.dtype) -> RowLoss:
    return Logistic(labels, dtype) if outputs == 1 else Softmax(labels)


def curvatures_of(slopes: Tensor) -> Tensor:
    """A cross-entropy's second derivative by each logit, p(1 - p), from its first."""
    wrong = slopes.abs()
    return wrong.addcmul_(wrong, wrong, value=-1)
