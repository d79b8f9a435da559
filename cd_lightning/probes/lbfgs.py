"""L-BFGS for a whole stack of probes, each with its own history and step length."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from cd_lightning.probes.objective import Evaluation, Objective, dot, joined, penalized
from cd_lightning.probes.preconditioner import Preconditioner

HISTORY = 10
FIRST_REFIT = 7  # The step of the preconditioner's first refit, and the fewest between two.
# A probe counts as converged at a larger gap, but trains on until it predicts as its optimum does.
# With large states, rounding hides a gap this small, so a negligible gain stops the probe too.
TARGET_GAP = 5e-11
NEGLIGIBLE_GAIN = 1e-13
SETTLED = 0.01  # Hessians are refitted only once the objective has fallen by this share.
LATE = 40  # After this step they are refitted even so, since only the hardest probes are left.
SEARCH_STEPS = 40
FLAT = 0.01  # A line search ends once the slope is down to this share of its first.
PARABOLA = 0.25  # Or once the curvature is within this share of its mean along the way.


class StackedLBFGS(torch.optim.Optimizer):
    """L-BFGS over two groups: a stack's weight, with its `weight_decay`, and then its bias.

    Call `start` once. Each `step` then reads the unfinished layers' states twice: for the
    direction's logits, and for the new gradient. The history is not saved, since a resumed run
    regains it in a few steps.
    """

    evaluation: Evaluation

    def __init__(self, params: ParamsT) -> None:
        super().__init__(params, {"weight_decay": 0.0})
        # For each recent step: the move, the gradient's change over it, and rho, which is
        # 1 / their inner product. The first two are shaped like the parameters.
        self._history: list[tuple[Tensor, Tensor, Tensor]] = []

    def start(self, loss: Objective) -> None:
        self._loss = loss
        self._on_any_rank = loss.features.ranks.any
        self._decay: float = self.param_groups[0]["weight_decay"]
        self.evaluation = loss.evaluate(joined(*self._weight_and_bias()), self._decay)
        self.frozen = self._on_any_rank(self.evaluation.gap <= TARGET_GAP)
        self._precondition = Preconditioner(loss, self._decay)
        self._history = []
        self._steps = 0
        self._next_refit = FIRST_REFIT
        self._value_at_refit = torch.full_like(self.evaluation.value, torch.inf)
        self._last_gap = self.evaluation.gap.clone()
        # How far the preconditioner's steps have fallen short, which L-BFGS then makes up for.
        self._scale = torch.ones_like(self.evaluation.value)

    @torch.no_grad()
    def step(self, closure: Callable[[], object] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()
        if self.frozen.all():
            return
        if self._steps == self._next_refit:
            self._refit_preconditioner()
        self._steps += 1
        gradient = self.evaluation.gradient.clone()
        value = self.evaluation.value.clone()
        # A frozen probe stays where it is. Its history would give a direction of 0/0.
        move = torch.where(_broadcast(self.frozen), 0, self._direction(gradient))
        layers = (~self.frozen).any(0).nonzero()[:, 0].tolist()
        weight, bias = self._weight_and_bias()
        move[:, layers] = self._move(layers, joined(weight, bias)[:, layers], move[:, layers])
        weight += move[..., :-1]
        bias += move[..., -1]
        self._remember(move, self.evaluation.gradient - gradient)
        self._freeze_finished(value)

    def close(self) -> None:
        del self._loss, self._on_any_rank, self._precondition
        self._history = []

    def _freeze_finished(self, last_value: Tensor) -> None:
        after = self.evaluation
        gain = (last_value - after.value).abs()
        stalled = self._on_any_rank(gain <= NEGLIGIBLE_GAIN * after.value)
        self.frozen |= self._on_any_rank(after.converged & stalled)
        self.frozen |= self._on_any_rank(after.gap <= TARGET_GAP)
        features = self._loss.features
        if features.product_dtype != features.dtype and (stalled & ~self.frozen).any():
            # Rounding keeps a probe from converging, so slower and finer products take over.
            features.product_dtype = features.dtype
            self.evaluation = self._loss.evaluate(joined(*self._weight_and_bias()), self._decay)
            self.frozen &= self._on_any_rank(self.evaluation.converged)

    def _move(self, layers: list[int], parameters: Tensor, direction: Tensor) -> Tensor:
        """The best move of some layers along `direction`. It updates `evaluation` to that point.

        The move, `parameters` and `direction`: [fits, those layers, classes, width + 1].
        """
        loss = self._loss
        logits = self.evaluation.logits[:, layers]
        change = loss.features.times(direction, layers)
        weight_change = penalized(direction)
        penalty_slope = self._decay * dot(weight_change, parameters)
        penalty_curvature = self._decay * dot(weight_change, weight_change)

        def derivatives(length: Tensor) -> tuple[Tensor, Tensor]:
            slope, curvature = loss.slope_and_curvature(logits, change, length)
            return slope + penalty_slope + length * penalty_curvature, curvature + penalty_curvature

        first_slope = dot(self.evaluation.gradient[:, layers], direction)
        length = search_line(derivatives, first_slope, self._on_any_rank)
        self._scale[:, layers] *= length.where(length > 0, 1)
        move = _broadcast(length) * direction
        logits.addcmul_(_broadcast(length), change)
        after = loss.evaluate(parameters + move, self._decay, logits, layers)
        self.evaluation.update(layers, after)
        return move

    def _refit_preconditioner(self) -> None:
        """Refits the preconditioner for the slow probes, ever more rarely, since that is costly."""
        value = self.evaluation.value
        gap = self.evaluation.gap
        # A probe is left alone if, at its recent pace, it finishes before the next refit.
        is_slow = gap * (gap / self._last_gap) > TARGET_GAP
        has_moved = value < (1 - SETTLED) * self._value_at_refit
        slow = ~self.frozen & self._on_any_rank(is_slow & (has_moved | (self._steps > LATE)))
        changed = self._precondition.refit(self.evaluation.logits, slow, ~self.frozen)
        self._value_at_refit = value.where(slow, self._value_at_refit)
        self._last_gap = gap.clone()
        self._scale.masked_fill_(changed, 1)
        for _, _, rho in self._history:
            rho.masked_fill_(changed, 0)
        self._next_refit += max(FIRST_REFIT, self._steps // 2)

    def _direction(self, gradient: Tensor) -> Tensor:
        """The search direction, by the two-loop recursion (Nocedal and Wright, algorithm 7.4).

        The direction and `gradient`: [fits, layers, classes, width + 1].
        """
        gradient = gradient.clone()
        alphas = []
        for move, gradient_change, rho in reversed(self._history):
            alpha = rho * dot(move, gradient)
            alphas.append(alpha)
            gradient.addcmul_(_broadcast(alpha), gradient_change, value=-1)
        direction = _broadcast(self._scale) * self._precondition(gradient, ~self.frozen)
        for (move, gradient_change, rho), alpha in zip(
            self._history, reversed(alphas), strict=True
        ):
            beta = rho * dot(gradient_change, direction)
            direction.addcmul_(_broadcast(alpha - beta), move)
        return -direction

    def _remember(self, move: Tensor, gradient_change: Tensor) -> None:
        """Adds a step to the history. Without positive curvature its rho is 0, so it is ignored."""
        curvature = dot(move, gradient_change)
        rho = torch.where(curvature > 0, 1 / curvature, 0)
        self._history = [*self._history, (move, gradient_change, rho)][-HISTORY:]

    def _weight_and_bias(self) -> list[Tensor]:
        return [group["params"][0] for group in self.param_groups]


def _broadcast(per_probe: Tensor) -> Tensor:
    """[fits, layers] -> a shape that broadcasts over each probe's parameters or logits."""
    return per_probe[..., None, None]


def search_line(
    derivatives: Callable[[Tensor], tuple[Tensor, Tensor]],
    first_slope: Tensor,
    on_any_rank: Callable[[Tensor], Tensor] = lambda flags: flags,
) -> Tensor:
    """Each probe's best step length, by Newton's method inside a bracket.

    `derivatives` gives the objective's slope and curvature at some lengths. All tensors have a
    value for each probe. A probe whose `first_slope` is not negative gets a length of 0.
    """
    done = ~(first_slope < 0)
    length = (~done).to(first_slope.dtype)
    low = torch.zeros_like(length)
    high = torch.full_like(length, torch.inf)
    for _ in range(SEARCH_STEPS):
        slope, curvature = derivatives(length)
        low = torch.where(slope < 0, length, low)
        high = torch.where(slope < 0, high, length)
        newton = length - slope / curvature
        is_inside = (low < newton) & (newton < high)
        fallback = torch.where(high.isinf(), 2 * length, (low + high) / 2)
        done |= slope.abs() <= FLAT * first_slope.abs()
        # On a parabola Newton's step is exact, so it needs no further look.
        mean_curvature = (slope - first_slope) / length
        is_parabola = (curvature - mean_curvature).abs() <= PARABOLA * mean_curvature
        is_trusted = is_inside & is_parabola & (newton < 2 * length)
        length = torch.where(done, length, torch.where(is_inside, newton, fallback))
        done |= is_trusted
        if on_any_rank(done.all()):
            break
    return torch.where(done, length, low)
