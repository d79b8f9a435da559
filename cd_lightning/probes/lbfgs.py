"""L-BFGS for a whole stack of probes, each with its own history and step length."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.objective import Evaluation, Objective, dot, penalized
from cd_lightning.probes.preconditioner import Preconditioner
from cd_lightning.probes.settling import Settling
from cd_lightning.probes.stack import joined, split_parameters

HISTORY = 20
FIRST_REFIT = 16  # By then the rows' curvatures are near their last ones.
NEARLY_DONE = 1e-8  # From this gap, the remaining steps cost less than a refit.
# A converged probe goes on while a test row's prediction could change, but no further than this.
# With large states rounding hides a gap so small, so a negligible gain ends it too.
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
    def start(self, loss: Objective, test: StateBatch | None = None) -> None:
        """Without `test` rows to watch, every probe goes as far as rounding lets it."""
        self._loss, self._any = loss, loss.features.ranks.any
        self._decay: float = self.param_groups[0]["weight_decay"]
        self._precondition = Preconditioner(loss.features, self._decay, loss.strengths)
        self._settling = None if test is None else Settling(loss, self._decay, test)
        parameters = joined(*self._weight_and_bias())
        zeros = parameters.new_zeros(*parameters.shape[:-1], loss.labels.shape[1])
        self.evaluation = loss.evaluate(
            parameters, self._decay, None if parameters.any() else zeros
        )
        self._steps, self._next_refit = 0, FIRST_REFIT
        self.frozen = torch.zeros_like(self.evaluation.converged)
        self._freeze(parameters)

    @torch.no_grad()
    def step(self, closure: Callable[[], object] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()
        if not (moving := (~self.frozen).any(0).nonzero()[:, 0].tolist()):
            return
        if self._steps == self._next_refit:
            self._refit_preconditioner()
        self._steps += 1
        gradient, value = self.evaluation.gradient.clone(), self.evaluation.value.clone()
        # A finished probe's history is 0/0, so it is left where it is.
        move = torch.where(_each(self.frozen), 0, self._direction(gradient))
        parameters = joined(*self._weight_and_bias())
        move[:, moving] = self._move(moving, parameters[:, moving], move[:, moving])
        parameters += move
        for parameter, values in zip(
            self._weight_and_bias(), split_parameters(parameters), strict=True
        ):
            parameter.copy_(values)
        after = self.evaluation
        self._remember(move, after.gradient - gradient)
        stalled = self._any(value - after.value <= NEGLIGIBLE_GAIN * after.value)
        self.frozen |= self._any(after.converged & stalled)
        self._freeze(parameters)
        features = self._loss.features
        if features.product_dtype != features.dtype and (stalled & ~self.frozen).any():
            # Rounding keeps a probe from converging, so slower and finer products take over.
            features.product_dtype = features.dtype
            self.evaluation = self._loss.evaluate(parameters, self._decay)
            self.frozen &= self._any(self.evaluation.converged)

    def close(self) -> None:
        del self._loss, self._any, self._precondition, self._settling
        self._history = []

    def _move(self, only: list[int], parameters: Tensor, direction: Tensor) -> Tensor:
        """The best multiple of these layers' direction. The evaluation goes there."""
        before, change = self.evaluation.of_layers(only), self._loss.features.times(direction, only)
        length = _each(self._search_line(before, parameters, direction, change))
        move, logits = length * direction, change.mul_(length).add_(before.logits)
        self.evaluation.take_over(
            only, self._loss.evaluate(parameters + move, self._decay, logits, only)
        )
        return move

    def _freeze(self, parameters: Tensor) -> None:
        self.frozen |= self._any(self.evaluation.gap <= TARGET_GAP)
        if self._settling is not None:
            self.frozen |= self._settling.settled(parameters, self.evaluation, ~self.frozen)

    def _refit_preconditioner(self) -> None:
        """Refits it for the slow layers, and ever more rarely, since that costs many steps."""
        slow = ~self.frozen & self._any(self.evaluation.gap > NEARLY_DONE)
        if self._steps > 4 * FIRST_REFIT:  # Unless they have proved slow even there.
            slow = ~self.frozen
        self._precondition.refit(self._loss.curvatures(self.evaluation.logits), slow)
        for _, _, inverse in self._history:
            inverse.masked_fill_(slow.any(0), 0)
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

    def _search_line(
        self, at: Evaluation, parameters: Tensor, direction: Tensor, change: Tensor
    ) -> Tensor:
        """Each probe's best step length, [fits, layers], by Newton's method inside a bracket."""
        weight_change = penalized(direction)
        penalty_slope = self._decay * dot(weight_change, parameters)
        penalty_curvature = self._decay * dot(weight_change, weight_change)
        first_slope = dot(at.gradient, direction)
        done = ~(first_slope < 0)
        length = (~done).to(direction.dtype)
        low, high = torch.zeros_like(length), torch.full_like(length, torch.inf)
        for _ in range(LINE_SEARCH_STEPS):
            slope, curvature = self._loss.along(at.logits, change, length)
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
