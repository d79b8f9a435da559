"""The difference of the class means: a row goes to the nearest mean. Nothing is optimized."""

from collections.abc import Callable

import torch
from torch import Tensor

from cd_lightning.probes.objective import CrossEntropy, Evaluation
from cd_lightning.probes.stack import ProbeStack


class CentroidSolver:
    """Its logits are no log-odds: they are half the difference of the squared distances."""

    @torch.no_grad()
    def __init__(self, loss: CrossEntropy, stack: ProbeStack) -> None:
        features, (_, layers, logits, _) = loss.features, stack.weight.shape
        classes = torch.arange(max(2, logits), device=stack.weight.device)
        members = (loss.labels[:, None, None] == classes[:, None]) * loss.shares
        sums = features.transposed_times(members.expand(-1, layers, -1, -1))
        weight = sums[..., :-1] / sums[..., -1:]
        bias = -weight.square().sum(-1) / 2
        if logits == 1:
            weight, bias = weight.diff(dim=2), bias.diff(dim=2)
        stack.weight.copy_(weight)
        stack.bias.copy_(bias)
        found = features.times(stack.flat())
        value = loss.total(found)
        self.evaluation = Evaluation(found, stack.flat(), value, torch.zeros_like(value))

    def finished(self) -> Tensor:
        return self.evaluation.converged

    def advance(self, step: Callable[..., object]) -> None:
        step()  # It has no gradient to follow, but a trainer counts it, and writes a checkpoint.

    def close(self) -> None:
        """The optimizer was never given the states."""
