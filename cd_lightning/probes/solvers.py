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
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import Evaluation, Objective, Probes, penalized
from cd_lightning.probes.stack import MlpStack, ProbeStack, joined, split_parameters

Step = Callable[..., object]
# An MLP is finished when PATIENCE iterations lower its objective by less than TOLERANCE.
PATIENCE = 20
TOLERANCE = 2e-3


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
    ) -> None:
        self._stack = stack
        self._loss = loss
        self._optimizer = optimizer
        self._decay = weight_decay
        stack.centre.copy_(loss.features.origin)
        if loss.features.gain is not None:
            stack.gain.copy_(loss.features.gain)
        self._start()

    @property
    def finished(self) -> bool:
        return bool(self._loss.features.ranks.any(self.evaluation.converged).all())

    @exact_products()
    def iterate(self, step: Step | None = None) -> None:
        """Takes one step. `step` replaces the optimizer's own, if a trainer wraps that."""
        self._advance(step or self._optimizer.step)
        if not self.evaluation.value.isfinite().all():
            raise InputError(
                f"Training diverged with {type(self._optimizer).__name__}. "
                "Lower its learning rate, or leave out --model.optimizer."
            )

    def close(self) -> None:
        """Makes the optimizer let go of the states, since a trainer keeps the optimizer."""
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
        self._optimizer.start(self._loss)
        self.evaluation = self._optimizer.evaluation

    def _advance(self, step: Step) -> None:
        step()
        self.evaluation = self._optimizer.evaluation


class GradientSolver(Solver):
    """Trains with any torch optimizer, which gets the objective's gradient through a closure."""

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
        # The optimizer adds its own weight decay, so that much is taken out of the gradient.
        optimizer_decay = self._optimizer.param_groups[0]["weight_decay"]
        gradient = self.evaluation.gradient - optimizer_decay * penalized(self._evaluated_at)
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
        loss = self._loss
        stack = self._stack
        features = loss.features
        _, layers, logits, _ = stack.weight.shape
        classes = torch.arange(max(2, logits), device=stack.weight.device)
        members = (loss.labels[:, None, None] == classes[:, None]) * loss.shares
        sums = features.transposed_times(members.expand(-1, layers, -1, -1))
        weight = sums[..., :-1] / sums[..., -1:]
        bias = -weight.square().sum(-1) / 2
        if logits == 1:
            weight = weight.diff(dim=2)
            bias = bias.diff(dim=2)
        stack.weight.copy_(weight)
        stack.bias.copy_(bias)
        found = features.times(stack.flat())
        value = loss.total(found)
        self.evaluation = Evaluation(found, stack.flat(), value, torch.zeros_like(value))

    def _advance(self, step: Step) -> None:
        step()  # There is no gradient, but a trainer counts the step and writes a checkpoint.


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
            has_levelled_off = self._best[0] - self._best[-1] < TOLERANCE
            is_near_best = value - self._best[-1] < TOLERANCE
            self._frozen |= self._loss.features.ranks.any(has_levelled_off & is_near_best)
        self.evaluation.gap.masked_fill_(self._frozen, 0)

    def _set_gradients(self) -> Tensor:
        self._evaluate_if_moved()  # A line search may have moved the parameters.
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
        layers = (~self._frozen).any(0).nonzero()[:, 0].tolist()
        if layers:
            probes = Probes(list(range(len(self._frozen))), layers)
            self.evaluation.update(probes, self._evaluation_of(layers))

    @torch.no_grad()
    def _evaluation_of(self, layers: list[int]) -> Evaluation:
        """Evaluates some layers, and leaves their gradients in `_gradients`."""
        loss = self._loss
        features = loss.features
        weight, bias, head_weight, head_bias = (each[:, layers] for each in self._evaluated_at)
        hidden = features.times(joined(weight, bias), layers).relu_()
        logits = (head_weight @ hidden + head_bias[..., None]).to(features.dtype)
        residuals = loss.residuals(logits).to(hidden.dtype)
        head_gradient = features.ranks.add_up(residuals @ hidden.mT)
        hidden_gradient = hidden.sign_().mul_(head_weight.mT @ residuals)
        weight_gradient, bias_gradient = split_parameters(
            features.transposed_times(hidden_gradient, layers)
        )
        gradients = [
            weight_gradient.add_(weight, alpha=self._decay),
            bias_gradient,
            head_gradient.add_(head_weight, alpha=self._decay),
            features.ranks.add_up(residuals.sum(-1)),
        ]
        for whole, own in zip(self._gradients, gradients, strict=True):
            whole[:, layers] = own
        squared_norm = sum(each.square().sum((-2, -1)) for each in (weight, head_weight))
        value = loss.total(logits) + self._decay / 2 * squared_norm
        return Evaluation(logits, bias_gradient, value, torch.full_like(value, torch.inf))


def start_solver(
    stack: ProbeStack,
    loss: Objective,
    optimizer: Optimizer,
    decay: float,
    probe: str = "logistic",
) -> Solver:
    if isinstance(stack, MlpStack):
        return MlpSolver(stack, loss, optimizer, decay)
    if probe == "mean_difference":
        return MeanDifferenceSolver(stack, loss, optimizer, decay)
    if isinstance(optimizer, StackedLBFGS):
        return LbfgsSolver(stack, loss, optimizer, decay)
    return GradientSolver(stack, loss, optimizer, decay)
