"""Trains a stack of MLPs. Their objective is not convex, so each stops where it levels off."""

import math
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from cd_lightning.probes.objective import CrossEntropy, Evaluation
from cd_lightning.probes.stack import MlpStack, parted

PATIENCE = 20  # A probe is finished when this many iterations gain less than the tolerance.
TOLERANCE = 2e-3


def learning_rate(width: int) -> float:
    """Adam moves every weight alike, so a wider layer needs smaller steps."""
    return 0.1 / math.sqrt(width)


class PerceptronSolver:
    """The objective is the logistic probes', with both layers' weights in the penalty."""

    def __init__(self, loss: CrossEntropy, stack: MlpStack, weight_decay: float) -> None:
        self._loss, self._stack = loss, stack
        self._decay = weight_decay
        self._frozen = torch.zeros(stack.bias.shape[:2], dtype=torch.bool, device=stack.bias.device)
        self._best: deque[Tensor] = deque(maxlen=PATIENCE + 1)
        self._evaluate()

    def finished(self) -> Tensor:
        return self._frozen

    def advance(self, step: Callable[..., object]) -> None:
        before = [each.detach().clone() for each in self._stack.parameters()]
        step(closure=self._set_gradients)
        for parameter, old in zip(self._stack.parameters(), before, strict=True):
            parameter.data[self._frozen] = old[self._frozen]
        self._evaluate()
        value = self.evaluation.value / self._loss.strengths[:, None]
        self._best.append(torch.minimum(value, self._best[-1]) if self._best else value)
        if len(self._best) > PATIENCE:
            level = (self._best[0] - self._best[-1] < TOLERANCE) & (
                value - self._best[-1] < TOLERANCE
            )
            self._frozen |= self._loss.features.ranks.any(level)
        self.evaluation.gap.masked_fill_(self._frozen, 0)

    def close(self) -> None:
        """The optimizer was never given the states."""

    def _set_gradients(self) -> Tensor:
        if not torch.equal(self._stack.flat(), self._evaluated_at):  # A line search has moved it.
            self._evaluate()
        for parameter, gradient in zip(self._stack.parameters(), self._gradients, strict=True):
            parameter.grad = gradient.contiguous().clone()
        return self.evaluation.value.sum()

    @torch.no_grad()
    def _evaluate(self) -> None:
        stack, loss, features = self._stack, self._loss, self._loss.features
        self._evaluated_at = stack.flat()
        hidden = features.times(self._evaluated_at).relu_()
        logits = stack.head(hidden).to(features.dtype)
        residuals = loss.derivatives(logits)[0].to(hidden.dtype)
        back = (stack.head_weight.mT @ residuals).mul_(hidden > 0)
        weight, bias = parted(features.transposed_times(back))
        self._gradients = [
            weight + self._decay * stack.weight,
            bias,
            features.ranks.add_up(residuals @ hidden.mT) + self._decay * stack.head_weight,
            features.ranks.add_up(residuals.sum(-1)),
        ]
        size = sum(each.square().sum((-2, -1)) for each in (stack.weight, stack.head_weight))
        value = loss.total(logits) + self._decay / 2 * size
        self.evaluation = Evaluation(logits, weight, value, torch.full_like(value, torch.inf))
