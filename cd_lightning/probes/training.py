"""One iteration at a time, with our optimizer or with any of torch's, on the same objective."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cd_lightning.base.errors import InputError
from cd_lightning.base.precision import exact_products
from cd_lightning.probes.centroids import CentroidSolver
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import CrossEntropy, Evaluation, penalized
from cd_lightning.probes.options import Kind
from cd_lightning.probes.perceptron import PerceptronSolver, learning_rate
from cd_lightning.probes.stack import MlpStack, ProbeStack, parted

OptimizerFactory = Callable[[Any], Optimizer]
Step = Callable[..., object]

# Their `weight_decay` is known to add decay·θ to the gradient. In others it shrinks the weights
# beside the gradient (AdamW), which has another optimum, or does not exist (LBFGS).
_L2_DECAY = (StackedLBFGS, torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop)


def default_optimizer(kind: Kind, width: int) -> OptimizerFactory:
    if kind == "mlp":
        return partial(torch.optim.Adam, lr=learning_rate(width))
    return StackedLBFGS if kind == "logistic" else torch.optim.SGD


def build_optimizer(stack: ProbeStack, factory: OptimizerFactory, weight_decay: float) -> Optimizer:
    """An optimizer that decays the weights by `weight_decay` if it can do so rightly, else by 0."""
    try:
        trial = factory(list(stack.parameters()))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"Cannot build --model.optimizer: {error}. Check its arguments."
        ) from error
    usual = inspect.signature(type(trial)).parameters.get("weight_decay")
    if trial.defaults.get("weight_decay", 0) not in (0, usual and usual.default):
        raise InputError(
            "The optimizer's own weight_decay would change the objective. "
            "Leave it out, and set the penalty with --model.l2."
        )
    decays = type(trial) in _L2_DECAY and not trial.defaults.get("decoupled_weight_decay")
    if decays and not isinstance(stack, MlpStack):
        return factory(
            [
                {"params": [stack.weight], "weight_decay": weight_decay},
                {"params": [stack.bias], "weight_decay": 0.0},
            ]
        )
    for group in trial.param_groups:
        group["weight_decay"] = 0.0
    return trial


class Training:
    """Moves `stack` towards the optimum. `evaluation` always describes its present parameters."""

    @exact_products()
    def __init__(
        self,
        stack: ProbeStack,
        loss: CrossEntropy,
        optimizer: Optimizer,
        weight_decay: float,
        kind: Kind = "logistic",
    ) -> None:
        stack.centre.copy_(loss.features.centre)
        self._optimizer = optimizer
        if loss.features.gain is not None:
            stack.gain.copy_(loss.features.gain)
        self._solver: _BuiltIn | _Injected | PerceptronSolver | CentroidSolver
        if isinstance(stack, MlpStack):
            self._solver = PerceptronSolver(loss, stack, weight_decay)
        elif kind == "mean_difference":
            self._solver = CentroidSolver(loss, stack)
        elif isinstance(optimizer, StackedLBFGS):
            self._solver = _BuiltIn(optimizer, loss)
        else:
            self._solver = _Injected(optimizer, loss, stack, weight_decay)

    @property
    def evaluation(self) -> Evaluation:
        return self._solver.evaluation

    @property
    def finished(self) -> bool:
        return bool(self._solver.finished().all())

    @exact_products()
    def iterate(self, step: Step | None = None) -> None:
        """One pass of the optimizer. `step` stands in for its own, where a trainer wraps it."""
        self._solver.advance(step or self._optimizer.step)
        if not self.evaluation.value.isfinite().all():
            raise InputError(
                f"Training diverged with {type(self._optimizer).__name__}. "
                "Lower its learning rate, or leave out --model.optimizer."
            )

    def close(self) -> None:
        """A trainer keeps its optimizer, which must not keep the states in memory."""
        self._solver.close()


class _BuiltIn:
    """Our L-BFGS, which evaluates the objective and freezes its layers itself."""

    def __init__(self, optimizer: StackedLBFGS, loss: CrossEntropy) -> None:
        self._optimizer = optimizer
        optimizer.start(loss)

    @property
    def evaluation(self) -> Evaluation:
        return self._optimizer.evaluation

    def finished(self) -> Tensor:
        return self._optimizer.frozen

    def advance(self, step: Step) -> None:
        step()

    def close(self) -> None:
        self._optimizer.close()


class _Injected:
    """Any other optimizer, which is handed the objective's gradient through a closure."""

    def __init__(
        self, optimizer: Optimizer, loss: CrossEntropy, stack: ProbeStack, weight_decay: float
    ) -> None:
        self._optimizer, self._loss, self._stack = optimizer, loss, stack
        self._decay = weight_decay
        self._evaluated_at = stack.flat()
        self.evaluation = loss.evaluate(self._evaluated_at, weight_decay)

    def finished(self) -> Tensor:
        return self._loss.features.ranks.any(self.evaluation.converged)

    def advance(self, step: Step) -> None:
        step(closure=self._set_gradients)
        self._evaluate()

    def close(self) -> None:
        """The optimizer was never given the states."""

    def _evaluate(self) -> None:
        parameters = self._stack.flat()
        if not torch.equal(parameters, self._evaluated_at):
            self.evaluation = self._loss.evaluate(parameters, self._decay)
            self._evaluated_at = parameters

    def _set_gradients(self) -> Tensor:
        self._evaluate()
        its_own_part = self._optimizer.param_groups[0]["weight_decay"]
        gradient = self.evaluation.gradient - its_own_part * penalized(self._evaluated_at)
        weight, bias = parted(gradient)
        self._stack.weight.grad, self._stack.bias.grad = weight.contiguous(), bias.contiguous()
        return self.evaluation.value.sum()
