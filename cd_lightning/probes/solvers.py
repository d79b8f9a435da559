"""The ways to move a stack of linear probes to its optimum, one iteration at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cd_lightning.base.devices import exact_products
from cd_lightning.config.errors import InputError
from cd_lightning.probes.objective import Evaluation, Objective, penalized
from cd_lightning.probes.row_space import solve_in_row_space, suits_row_space

Step = Callable[..., object]


class Solver(ABC):
    """Trains a stack. `evaluation` always describes its present parameters."""

    evaluation: Evaluation

    @exact_products()
    def __init__(self, stack: Any, loss: Objective, optimizer: Any, weight_decay: float) -> None:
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

    def close(self) -> None:  # noqa: B027
        """Makes the optimizer let go of the states, since a trainer keeps the optimizer."""

    @abstractmethod
    def _start(self) -> None:
        """Sets the first `evaluation`."""

    def _advance(self, step: Step) -> None:
        step()  # Even without a gradient, since a trainer counts the step and writes a checkpoint.


class LbfgsSolver(Solver):
    """Our L-BFGS, which evaluates the objective and freezes its layers itself."""

    @property
    def finished(self) -> bool:
        return bool(self._optimizer.frozen.all())

    def close(self) -> None:
        self._optimizer.close()

    def _start(self) -> None:
        in_row_space = suits_row_space(self._loss)
        if in_row_space:
            self._stack.set_flat(solve_in_row_space(self._loss, self._decay))
        self._optimizer.start(self._loss)
        self.evaluation = self._optimizer.evaluation
        if in_row_space:
            # The states themselves check the solution. If rounding spoilt it, L-BFGS goes on.
            self._optimizer.frozen |= self._loss.features.ranks.any(self.evaluation.converged)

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
        self._stack.weight.grad = gradient[..., :-1].contiguous()
        self._stack.bias.grad = gradient[..., -1].contiguous()
        return self.evaluation.value.sum()
