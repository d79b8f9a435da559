"""The ways to move a stack of probes to its optimum, one iteration at a time."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cd_lightning.base.devices import exact_products
from cd_lightning.config.errors import InputError
from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import Evaluation, Objective, penalized
from cd_lightning.probes.stack import MlpStack, ProbeStack, joined, split_parameters

Step = Callable[..., object]
PATIENCE, TOLERANCE = 20, 2e-3  # An MLP is finished when so many iterations gain less than this.


class Solver(ABC):
    """Trains a stack. `evaluation` always describes its present parameters."""

    evaluation: Evaluation

    @exact_products()
    def __init__(
        self,
        stack: Any,
        loss: Objective,
        optimizer: Any,
        weight_decay: float,
        test: StateBatch | None = None,
    ) -> None:
        self._test = test
        self._stack, self._loss, self._optimizer, self._decay = stack, loss, optimizer, weight_decay
        stack.centre.copy_(loss.features.origin)
        if loss.features.gain is not None:
            stack.gain.copy_(loss.features.gain)
        self._start()

    @property
    def finished(self) -> bool:
        return bool(self._loss.features.ranks.any(self.evaluation.converged).all())

    @exact_products()
    def iterate(self, step: Step | None = None) -> None:
        """Takes one step. `step` stands in for the optimizer's own, where a trainer wraps that."""
        self._advance(step or self._optimizer.step)
        if not self.evaluation.value.isfinite().all():
            raise InputError(
                f"Training diverged with {type(self._optimizer).__name__}. "
                "Lower its learning rate, or leave out --model.optimizer."
            )

    def close(self) -> None:
        """Takes the states from the optimizer, which a trainer keeps."""
        if isinstance(self._optimizer, StackedLBFGS):
            self._optimizer.close()

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _advance(self, step: Step) -> None: ...


class LbfgsSolver(Solver):
    """Our L-BFGS, which evaluates the objective and freezes its layers itself."""

    @property
    def finished(self) -> bool:
        return bool(self._optimizer.frozen.all())

    def _start(self) -> None:
        self._optimizer.start(self._loss, self._test)
        self.evaluation = self._optimizer.evaluation

    def _advance(self, step: Step) -> None:
        step()
        self.evaluation = self._optimizer.evaluation


class GradientSolver(Solver):
    """Any other optimizer, which is handed the objective's gradient through a closure."""

    def _start(self) -> None:
        self._evaluated_at = self._stack.flat()
        self.evaluation = self._loss.evaluate(self._evaluated_at, self._decay)

    def _advance(self, step: Step) -> None:
        step(closure=self._set_gradients)
        self._evaluate_if_moved()

    def _evaluate_if_moved(self) -> None:
        if not torch.equal(self._stack.flat(), self._evaluated_at):
            self._start()

    def _set_gradients(self) -> Tensor:
        self._evaluate_if_moved()
        its_own_part = self._optimizer.param_groups[0]["weight_decay"]
        gradient = self.evaluation.gradient - its_own_part * penalized(self._evaluated_at)
        weight, bias = split_parameters(gradient)
        self._stack.weight.grad = weight.contiguous()
        self._stack.bias.grad = bias.contiguous()
        return self.evaluation.value.sum()


class MeanDifferenceSolver(Solver):
    """The difference of the class means: a row goes to the nearest mean. Nothing is optimized.

    Its logits are no log-odds: they are half the difference of the squared distances.
    """

    @torch.no_grad()
    def _start(self) -> None:
        loss, stack = self._loss, self._stack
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

    def _advance(self, step: Step) -> None:
        step()  # It has no gradient to follow, but a trainer counts it, and writes a checkpoint.


class MlpSolver(Solver):
    """Trains MLPs, with both layers' weights in the penalty. Each stops where it levels off."""

    def _start(self) -> None:
        self._frozen = torch.zeros_like(self._stack.bias[..., 0], dtype=torch.bool)
        self._best: deque[Tensor] = deque(maxlen=PATIENCE + 1)
        self._gradients = [torch.zeros_like(each) for each in self._stack.parameters()]
        self._evaluated_at = [each.detach().clone() for each in self._stack.parameters()]
        self.evaluation = self._evaluation_of(list(range(self._frozen.shape[1])))

    def _advance(self, step: Step) -> None:
        step(closure=self._set_gradients)
        self._evaluate_if_moved()
        value = self.evaluation.value / self._loss.strengths[:, None]
        self._best.append(torch.minimum(value, self._best[-1]) if self._best else value)
        if len(self._best) > PATIENCE:
            level = (self._best[0] - self._best[-1] < TOLERANCE) & (
                value - self._best[-1] < TOLERANCE
            )
            self._frozen |= self._loss.features.ranks.any(level)
        self.evaluation.gap.masked_fill_(self._frozen, 0)

    def _set_gradients(self) -> Tensor:
        self._evaluate_if_moved()  # A line search may have moved it.
        for parameter, gradient in zip(self._stack.parameters(), self._gradients, strict=True):
            parameter.grad = gradient.clone()
        return self.evaluation.value.sum()

    @torch.no_grad()
    def _evaluate_if_moved(self) -> None:
        """Puts finished probes back where they were, and evaluates the layers of the others."""
        pairs = list(zip(self._stack.parameters(), self._evaluated_at, strict=True))
        if all(torch.equal(now, then) for now, then in reversed(pairs)):
            return
        for now, then in pairs:
            frozen = self._frozen.view(*self._frozen.shape, *[1] * (now.ndim - 2))
            now.copy_(torch.where(frozen, then, now, out=then))
        if only := (~self._frozen).any(0).nonzero()[:, 0].tolist():
            self.evaluation.take_over(only, self._evaluation_of(only))

    @torch.no_grad()
    def _evaluation_of(self, only: list[int]) -> Evaluation:
        """Of these layers, whose gradients it leaves in `_gradients`."""
        loss, features = self._loss, self._loss.features
        weight, bias, head_weight, head_bias = (each[:, only] for each in self._evaluated_at)
        hidden = features.times(joined(weight, bias), only).relu_()
        logits = (head_weight @ hidden + head_bias[..., None]).to(features.dtype)
        residuals = loss.derivatives(logits)[0].to(hidden.dtype)
        of_head = features.ranks.add_up(residuals @ hidden.mT)
        back = hidden.sign_().mul_(head_weight.mT @ residuals)
        of_weight, of_bias = split_parameters(features.transposed_times(back, only))
        gradients = [
            of_weight.add_(weight, alpha=self._decay),
            of_bias,
            of_head.add_(head_weight, alpha=self._decay),
            features.ranks.add_up(residuals.sum(-1)),
        ]
        for whole, own in zip(self._gradients, gradients, strict=True):
            whole[:, only] = own
        size = sum(each.square().sum((-2, -1)) for each in (weight, head_weight))
        value = loss.total(logits) + self._decay / 2 * size
        return Evaluation(logits, of_bias, value, torch.full_like(value, torch.inf))


def start_solver(
    stack: ProbeStack,
    loss: Objective,
    optimizer: Optimizer,
    decay: float,
    probe: str = "logistic",
    test: StateBatch | None = None,
) -> Solver:
    if isinstance(stack, MlpStack):
        return MlpSolver(stack, loss, optimizer, decay)
    if probe == "mean_difference":
        return MeanDifferenceSolver(stack, loss, optimizer, decay)
    if isinstance(optimizer, StackedLBFGS):
        return LbfgsSolver(stack, loss, optimizer, decay, test)
    return GradientSolver(stack, loss, optimizer, decay)
