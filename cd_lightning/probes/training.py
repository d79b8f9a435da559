"""One iteration at a time, with our optimizer or with any of torch's, on the same objective."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cd_lightning.base.errors import InputError
from cd_lightning.base.precision import exact_products
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import CrossEntropy, Evaluation, penalized
from cd_lightning.probes.stack import ProbeStack

OptimizerFactory = Callable[[Any], Optimizer]

# Their `weight_decay` is known to add decay·θ to the gradient. In others it shrinks the weights
# beside the gradient (AdamW), which has another optimum, or does not exist (LBFGS).
_L2_DECAY = (StackedLBFGS, torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop)


def build_optimizer(stack: ProbeStack, factory: OptimizerFactory, weight_decay: float) -> Optimizer:
    """An optimizer that decays the weights by `weight_decay` if it can do so rightly, else by 0."""
    try:
        trial = factory([stack.weight, stack.bias])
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
    if type(trial) in _L2_DECAY and not trial.defaults.get("decoupled_weight_decay"):
        return factory(
            [
                {"params": [stack.weight], "weight_decay": weight_decay},
                {"params": [stack.bias], "weight_decay": 0.0},
            ]
        )
    for group in trial.param_groups:
        group["weight_decay"] = 0.0
    return trial


@dataclass(frozen=True)
class Outcome:
    """How training ended. Each list has a value per layer, of the first fit."""

    converged: list[bool]
    objective: list[float]
    gap: list[float]
    iterations: int
    seconds: float


class Training:
    """Moves `stack` towards the optimum. `evaluation` always describes its present parameters."""

    evaluation: Evaluation

    @exact_products()
    def __init__(
        self, stack: ProbeStack, loss: CrossEntropy, optimizer: Optimizer, weight_decay: float
    ) -> None:
        self._stack, self._loss, self._optimizer = stack, loss, optimizer
        self._decay = weight_decay
        self._evaluated_at: Tensor | None = None
        stack.centre.copy_(loss.features.centre)
        if isinstance(optimizer, StackedLBFGS):
            optimizer.start(loss)
        self._evaluate()

    @property
    def finished(self) -> bool:
        if isinstance(self._optimizer, StackedLBFGS):
            return bool(self._optimizer.frozen.all())
        return bool(self.evaluation.converged.all())

    @exact_products()
    def iterate(self, step: Callable[..., object] | None = None) -> None:
        """One pass of the optimizer. `step` stands in for its own, where a trainer wraps it."""
        take_step: Callable[..., object] = step or self._optimizer.step
        if isinstance(self._optimizer, StackedLBFGS):
            take_step()
        else:
            take_step(closure=self._set_gradients)
        self._evaluate()
        if not self.evaluation.value.isfinite().all():
            raise InputError(
                f"Training diverged with {type(self._optimizer).__name__}. "
                "Lower its learning rate, or leave out --model.optimizer."
            )

    def outcome(self, iterations: int, seconds: float) -> Outcome:
        last = self.evaluation
        return Outcome(
            last.converged[0].tolist(),
            last.value[0].tolist(),
            last.gap[0].tolist(),
            iterations,
            seconds,
        )

    def close(self) -> None:
        """A trainer keeps its optimizer, which must not keep the states in memory."""
        if isinstance(self._optimizer, StackedLBFGS):
            self._optimizer.close()

    def _evaluate(self) -> None:
        if isinstance(self._optimizer, StackedLBFGS):
            self.evaluation = self._optimizer.evaluation
            return
        parameters = self._stack.flat()
        if self._evaluated_at is None or not torch.equal(parameters, self._evaluated_at):
            self.evaluation = self._loss.evaluate(parameters, self._decay)
            self._evaluated_at = parameters

    def _set_gradients(self) -> Tensor:
        self._evaluate()
        its_own_part = self._optimizer.param_groups[0]["weight_decay"]
        gradient = self.evaluation.gradient - its_own_part * penalized(self._stack.flat())
        self._stack.weight.grad = gradient[..., :-1].contiguous()
        self._stack.bias.grad = gradient[..., -1].contiguous()
        return self.evaluation.value.sum()
