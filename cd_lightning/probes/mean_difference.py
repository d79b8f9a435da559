"""The difference of the class means: a row goes to the nearest mean. Nothing is optimized."""

import torch
from torch.optim import Optimizer

from cd_lightning.probes.objective import Evaluation, Objective, joined
from cd_lightning.probes.solvers import Solver
from cd_lightning.probes.stack import OptimizerFactory, ProbeStack


class MeanDifferenceStack(ProbeStack):
    """Probes whose logits are no log-odds, but half the difference of the squared distances."""

    @staticmethod
    def default_optimizer(width: int) -> OptimizerFactory:
        return torch.optim.SGD  # It never has a gradient, and is there for the Trainer.

    def solver(self, loss: Objective, optimizer: Optimizer, decay: float) -> Solver:
        return _ClassMeans(self, loss, optimizer, decay)


class _ClassMeans(Solver):
    def _start(self) -> None:
        loss = self._loss
        features = loss.features
        layers = features.layers
        classes = torch.arange(max(2, loss.outputs), device=features.device)
        members = (loss.labels[:, None, None] == classes[:, None]) * loss.shares
        sums = features.transposed_times(members.expand(-1, len(layers), -1, -1), layers)
        means = sums[..., :-1] / sums[..., -1:]
        parameters = joined(means, -means.square().sum(-1) / 2)
        if loss.outputs == 1:
            parameters = parameters.diff(dim=2)
        self._stack.set_flat(parameters)
        logits = features.times(parameters, layers)
        value = loss.total(logits)
        self.evaluation = Evaluation(logits, parameters, value, torch.zeros_like(value))
