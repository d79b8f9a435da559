"""L-BFGS for a whole stack of probes, each with its own history and step length."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from cd_lightning.probes.objective import Evaluation, Objective, dot, penalized
from cd_lightning.probes.preconditioner import Preconditioner
from cd_lightning.probes.stack import joined, split_parameters

HISTORY = 20
# A refit costs about as much as one step for every 64 features, so it waits for that many steps.
FIRST_REFIT, LATEST_REFIT, FEATURES_PER_STEP = 16, 32, 64
# A probe goes on past convergence, since at an early layer test rows lie within 1e-4 of the
# boundary. With large states rounding hides a gap this small, so a negligible gain ends it too.
TARGET_GAP = 1e-13
NEGLIGIBLE_GAIN = 1e-13
LINE_SEARCH_STEPS = 40
LINE_SEARCH_SLOPE = 0.01


class StackedLBFGS(torch.optim.Optimizer):
    """L-BFGS over two groups: a stack's weight, with its `weight_decay`, and then its bias.

    Call `start` once. Each `step` then reads the unfinished layers' states twice: for the
    direction's logits, and for the new gradient. The history is not saved, since a resumed run
    regains it in a few steps.
    """

    evaluation: Evaluation

    def __init__(self, params: ParamsT) -> None:
        super().__init__(params, {"weight_decay": 0.0})
        self._history: list[tuple[Tensor, Tensor, Tensor]] = []

    @torch.no_grad()
    def start(self, loss: Objective) -> None:
        self._loss, self._any = loss, loss.features.ranks.any
        self._decay: float = self.param_groups[0]["weight_decay"]
        self._precondition = Preconditioner(loss.features, self._decay, loss.strengths)
        self.evaluation = loss.evaluate(joined(*self._weight_and_bias()), self._decay)
        wait = loss.features.centre.shape[1] // FEATURES_PER_STEP
        self._steps, self._next_refit = 0, min(max(FIRST_REFIT, wait), LATEST_REFIT)
        self.frozen = self._any(self.evaluation.gap <= TARGET_GAP)

    @torch.no_grad()
    def step(self, closure: Callable[[], object] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()
        if self._steps == self._next_refit:
            self._refit_preconditioner()
        self._steps += 1
        before, parameters = self.evaluation, joined(*self._weight_and_bias())
        # A finished probe's history is 0/0, so it is left where it is.
        direction = torch.where(_each(self.frozen), 0, self._direction(before.gradient))
        moving = (~self.frozen).any(0).nonzero()[:, 0].tolist()
        change = self._loss.features.times(direction, moving)
        length = _each(self._search_line(parameters, direction, change))
        parameters = parameters + length * direction
        for parameter, values in zip(
            self._weight_and_bias(), split_parameters(parameters), strict=True
        ):
            parameter.copy_(values)
        after = self._loss.evaluate(
            parameters, self._decay, before.logits + length * change, (moving, before)
        )
        self._remember(length * direction, after.gradient - before.gradient)
        self.evaluation = after
        stalled = self._any(before.value - after.value <= NEGLIGIBLE_GAIN * after.value)
        self.frozen |= self._any((after.gap <= TARGET_GAP) | (after.converged & stalled))
        features = self._loss.features
        if features.product_dtype != features.dtype and (stalled & ~self.frozen).any():
            # Rounding keeps a probe from converging, so slower and finer products take over.
            features.product_dtype = features.dtype
            self.evaluation = self._loss.evaluate(parameters, self._decay)
            self.frozen &= self._any(self.evaluation.converged)

    def close(self) -> None:
        del self._loss, self._any, self._precondition
        self._history = []

    def _refit_preconditioner(self) -> None:
        """Refits it for the slow layers, and ever more rarely, since that costs many steps."""
        _, curvatures = self._loss.derivatives(self.evaluation.logits)
        self._precondition.refit(curvatures, ~self.frozen)
        self._history = []
        self._next_refit += max(FIRST_REFIT, self._steps // 2)

    def _direction(self, gradient: Tensor) -> Tensor:
        """The two-loop recursion (Nocedal and Wright, algorithm 7.4)."""
        if not self._history:
            return -self._precondition(gradient[None], ~self.frozen)[0]
        shares = []
        for move, turn, inverse in reversed(self._history):
            shares.append(inverse * dot(move, gradient))
            gradient = gradient - _each(shares[-1]) * turn
        move, turn, inverse = self._history[-1]
        solved, solved_turn = self._precondition(
            torch.stack([gradient, turn]), ~self.frozen
        ).unbind()
        scale = torch.where(inverse > 0, dot(move, turn) / dot(turn, solved_turn), 1)
        direction = _each(scale) * solved
        for (move, turn, inverse), share in zip(self._history, reversed(shares), strict=True):
            direction = direction + _each(share - inverse * dot(turn, direction)) * move
        return -direction

    def _search_line(self, parameters: Tensor, direction: Tensor, change: Tensor) -> Tensor:
        """Each probe's best step length, [fits, layers], by Newton's method inside a bracket."""
        weight_change = penalized(direction)
        penalty_slope = self._decay * dot(weight_change, parameters)
        penalty_curvature = self._decay * dot(weight_change, weight_change)
        first_slope = dot(self.evaluation.gradient, direction)
        done = ~(first_slope < 0)
        length = (~done).to(direction.dtype)
        low, high = torch.zeros_like(length), torch.full_like(length, torch.inf)
        for _ in range(LINE_SEARCH_STEPS):
            logits = self.evaluation.logits + _each(length) * change
            slope, curvature = self._loss.along(logits, change)
            slope = slope + penalty_slope + length * penalty_curvature
            done |= slope.abs() <= LINE_SEARCH_SLOPE * first_slope.abs()
            if self._any(done.all()):
                break
            low = torch.where(slope < 0, length, low)
            high = torch.where(slope < 0, high, length)
            newton = length - slope / (curvature + penalty_curvature)
            fallback = torch.where(high.isinf(), 2 * length, (low + high) / 2)
            guess = torch.where((low < newton) & (newton < high), newton, fallback)
            length = torch.where(done, length, guess)
        return torch.where(done, length, low)

    def _remember(self, move: Tensor, turn: Tensor) -> None:
        """`turn` is the gradient's change over `move`. A pair without curvature gets no say."""
        curvature = dot(move, turn)
        inverse = torch.where(curvature > 0, 1 / curvature, 0)
        self._history = [*self._history, (move, turn, inverse)][-HISTORY:]

    def _weight_and_bias(self) -> list[Tensor]:
        return [group["params"][0] for group in self.param_groups]


def _each(per_probe: Tensor) -> Tensor:
    """[fits, layers] -> a shape that broadcasts over each probe's parameters or logits."""
    return per_probe[..., None, None]
