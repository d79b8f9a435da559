"""Each row's cross-entropy and its derivatives, exact also where 1 - p would round to 0.

logits: [fits, layers, classes, rows]; labels: [fits, rows].
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class RowLoss(Protocol):
    """A convex loss of each row's logits, which is all that the solvers need of a task."""

    def losses(self, logits: Tensor) -> Tensor:
        """The loss itself: [fits, layers, 1, rows]."""

    def derivatives(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the second derivative by each logit, shaped like the logits."""

    def along(self, logits: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """Those two as the logits move by `change`: [fits, layers, 1, rows]."""


class Logistic:
    """Cross-entropy for two labels, which share one logit."""

    def __init__(self, labels: Tensor, dtype: torch.dtype) -> None:
        self._signs = (2 * labels.to(dtype) - 1)[:, None, None]

    def losses(self, logits: Tensor) -> Tensor:
        return -logsigmoid(self._signs * logits)

    def derivatives(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        wrong = torch.sigmoid(-self._signs * logits)
        return -self._signs * wrong, wrong * (1 - wrong)

    def along(self, logits: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self.derivatives(logits)
        return first * change, second * change.square()


class Softmax:
    """Cross-entropy for more labels, with a logit each, as scikit-learn has it."""

    def __init__(self, labels: Tensor, classes: int) -> None:
        numbers = torch.arange(classes, device=labels.device)
        self._right = labels[:, None, None] == numbers[:, None]

    def losses(self, logits: Tensor) -> Tensor:
        others = logits.masked_fill(self._right, -torch.inf).logsumexp(-2, keepdim=True)
        return -logsigmoid(self._of_right(logits) - others)

    def derivatives(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        wrong = logits.softmax(-2).masked_fill(self._right, 0)
        first = torch.where(self._right, -wrong.sum(-2, keepdim=True), wrong)
        return first, first.abs() * (1 - first.abs())

    def along(self, logits: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        shares, change = logits.softmax(-2), change - self._of_right(change)
        mean = (shares * change).sum(-2, keepdim=True)
        return mean, (shares * (change - mean).square()).sum(-2, keepdim=True)

    def _of_right(self, values: Tensor) -> Tensor:
        return values.where(self._right, 0).sum(-2, keepdim=True)
