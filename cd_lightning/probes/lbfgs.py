"""L-BFGS for a whole stack of probes, each with its own history and step length."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from cd_lightning.probes.line_search import search_line
from cd_lightning.probes.objective import Evaluation, Objective, Probes, dot, penalized
from cd_lightning.probes.preconditioner import Preconditioner
from cd_lightning.probes.span import solve_in_span, steps_before_span
from cd_lightning.probes.stack import joined, split_parameters

HISTORY = 10
FIRST_REFIT = 16  # The step of the preconditioner's first refit. The curvatures have settled by it.
# A probe counts as converged at a larger gap, but trains on until it predicts as its optimum does.
# With large states, rounding hides a gap this small, so a negligible gain stops the probe too.
TARGET_GAP = 1e-10
NEGLIGIBLE_GAIN = 1e-13
SETTLED = 0.01  # Hessians are refitted only once the objective has fallen by this share.
MANY_LOGITS = 2**17  # A probe with so many is worth a pass of its own.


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

    @torch.no_grad()
    def start(self, loss: Objective) -> None:
        self._loss = loss
        self._on_any_rank = loss.features.ranks.any
        self._decay: float = self.param_groups[0]["weight_decay"]
        self._span_step = steps_before_span(loss, self._weight_and_bias()[1].shape[-1])
        parameters = joined(*self._weight_and_bias())
        zeros = parameters.new_zeros(*parameters.shape[:-1], loss.labels.shape[1])
        known_logits = None if parameters.any() else zeros
        self.evaluation = loss.evaluate(parameters, self._decay, known_logits)
        self._forget_curvature()
        is_small = loss.features.n_rows * parameters.shape[2] < MANY_LOGITS
        # A layer's states are read from disk far faster along with those of the other layers.
        is_one_pass = torch.tensor(is_small or not loss.features.holds_all, device=zeros.device)
        self._is_one_pass = bool(self._on_any_rank(is_one_pass))
        self.frozen = self._on_any_rank(self.evaluation.gap <= TARGET_GAP)

    @torch.no_grad()
    def step(self, closure: Callable[[], object] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()
        if self.frozen.all():
            return
        if self._steps == self._span_step:
            self._span_step = None
            self._solve_in_span()
            return
        if self._steps == self._next_refit:
            self._refit_preconditioner()
        self._steps += 1
        gradient = self.evaluation.gradient.clone()
        value = self.evaluation.value.clone()
        # A frozen probe stays where it is. Its history would give a direction of 0/0.
        move = torch.where(_broadcast(self.frozen), 0, self._direction(gradient))
        parameters = joined(*self._weight_and_bias())
        for probes in self._moving():
            move[probes.index] = self._move(probes, probes.of(parameters), probes.of(move))
        parameters += move
        self._set(parameters)
        after = self.evaluation
        self._remember(move, after.gradient - gradient)
        stalled = self._on_any_rank((value - after.value).abs() <= NEGLIGIBLE_GAIN * after.value)
        self.frozen |= self._on_any_rank(after.converged & stalled)
        self.frozen |= self._on_any_rank(after.gap <= TARGET_GAP)
        features = self._loss.features
        if features.product_dtype != features.dtype and (stalled & ~self.frozen).any():
            # Rounding keeps a probe from converging, so slower and finer products take over.
            features.product_dtype = features.dtype
            self.evaluation = self._loss.evaluate(parameters, self._decay)
            self.frozen &= self._on_any_rank(self.evaluation.converged)

    def close(self) -> None:
        del self._loss, self._on_any_rank, self._precondition
        self._history = []

    def _forget_curvature(self) -> None:
        """Starts the history and the preconditioner anew, which frees their memory."""
        self._history = []
        self._precondition = Preconditioner(self._loss, self._decay)
        self._steps = 0
        self._next_refit = FIRST_REFIT
        self._value_at_refit = torch.full_like(self.evaluation.value, torch.inf)
        self._last_gap = self.evaluation.gap.clone()

    def _solve_in_span(self) -> None:
        """Moves the probes straight to their optimum, and checks that by the objective's gradient.

        Layers that rounding has misled get finer products. If those fail too, L-BFGS goes on.
        """
        self._forget_curvature()
        features = self._loss.features
        parameters = joined(*self._weight_and_bias())
        for dtype in dict.fromkeys([features.product_dtype, features.dtype]):
            probes = self._unfinished()
            if not probes.layers:
                break
            features.product_dtype = dtype
            solved, is_found = solve_in_span(
                self._loss, self._decay, probes.layers, parameters.shape[2]
            )
            after = self._loss.evaluate(solved, self._decay, None, probes.layers)
            kept = Probes(probes.fits, is_found.all(0).nonzero()[:, 0].tolist())
            moved = Probes(probes.fits, [probes.layers[place] for place in kept.layers])
            parameters[moved.index] = kept.of(solved)
            self.evaluation.update(moved, after.of(kept))
            self.frozen[moved.index] = kept.of(self._on_any_rank(after.converged))
        self._set(parameters)

    def _unfinished(self) -> Probes:
        """All fits, at the layers where any has not finished."""
        layers = (~self.frozen).any(0).nonzero()[:, 0].tolist()
        return Probes(list(range(len(self.frozen))), layers)

    def _moving(self) -> list[Probes]:
        """The unfinished probes, in the groups that share a pass over the states.

        Large ones go a layer at a time, which needs less memory and skips the finished fits.
        """
        unfinished = self._unfinished()
        if self._is_one_pass:
            return [unfinished]
        return [
            Probes((~self.frozen[:, layer]).nonzero()[:, 0].tolist(), [layer])
            for layer in unfinished.layers
        ]

    def _move(self, probes: Probes, parameters: Tensor, direction: Tensor) -> Tensor:
        """The best move of some probes along `direction`. It updates `evaluation` to that point.

        The move, `parameters` and `direction`: [those fits, those layers, classes, width + 1].
        """
        loss = self._loss.of_fits(probes.fits)
        before = self.evaluation.of(probes)
        change = loss.features.times(direction, probes.layers)
        length = _broadcast(self._search_line(loss, before, parameters, direction, change))
        move = length * direction
        logits = torch.addcmul(before.logits, length, change, out=change)
        after = loss.evaluate(parameters + move, self._decay, logits, probes.layers)
        self.evaluation.update(probes, after)
        return move

    def _refit_preconditioner(self) -> None:
        """Refits the preconditioner for the slow probes, ever more rarely, since that is costly."""
        value = self.evaluation.value
        gap = self.evaluation.gap
        # A probe is left alone if, at its recent pace, it finishes before the next refit.
        is_slow = gap * (gap / self._last_gap) > TARGET_GAP
        has_moved = value < (1 - SETTLED) * self._value_at_refit
        slow = ~self.frozen & self._on_any_rank(is_slow & has_moved)
        changed = self._precondition.refit(self.evaluation.logits, slow)
        self._value_at_refit = value.where(slow, self._value_at_refit)
        self._last_gap = gap.clone()
        for _, _, rho in self._history:
            rho.masked_fill_(changed, 0)
        self._next_refit += max(FIRST_REFIT, self._steps // 2)

    def _direction(self, gradient: Tensor) -> Tensor:
        """The search direction, by the two-loop recursion (Nocedal and Wright, algorithm 7.4).

        The direction and `gradient`: [fits, layers, classes, width + 1].
        """
        if not self._history:
            return -self._precondition(gradient[None], ~self.frozen)[0]
        gradient = gradient.clone()
        alphas = []
        for move, gradient_change, rho in reversed(self._history):
            alpha = rho * dot(move, gradient)
            alphas.append(alpha)
            gradient.addcmul_(_broadcast(alpha), gradient_change, value=-1)
        move, gradient_change, rho = self._history[-1]
        solved, solved_change = self._precondition(
            torch.stack([gradient, gradient_change]), ~self.frozen
        ).unbind()
        scale = torch.where(
            rho > 0, dot(move, gradient_change) / dot(gradient_change, solved_change), 1
        )
        direction = _broadcast(scale) * solved
        for (move, gradient_change, rho), alpha in zip(
            self._history, reversed(alphas), strict=True
        ):
            beta = rho * dot(gradient_change, direction)
            direction.addcmul_(_broadcast(alpha - beta), move)
        return -direction

    def _search_line(
        self, loss: Objective, at: Evaluation, parameters: Tensor, direction: Tensor, change: Tensor
    ) -> Tensor:
        """Each probe's best step length, [fits, layers]."""
        weight_change = penalized(direction)
        penalty_slope = self._decay * dot(weight_change, parameters)
        penalty_curvature = self._decay * dot(weight_change, weight_change)

        def derivatives(length: Tensor) -> tuple[Tensor, Tensor]:
            slope, curvature = loss.slope_and_curvature(at.logits, change, length)
            return slope + penalty_slope + length * penalty_curvature, curvature + penalty_curvature

        return search_line(derivatives, dot(at.gradient, direction), self._on_any_rank)

    def _remember(self, move: Tensor, gradient_change: Tensor) -> None:
        """Adds a step to the history. Without positive curvature its rho is 0, so it is ignored."""
        curvature = dot(move, gradient_change)
        rho = torch.where(curvature > 0, 1 / curvature, 0)
        self._history = [*self._history, (move, gradient_change, rho)][-HISTORY:]

    def _set(self, parameters: Tensor) -> None:
        for own, values in zip(self._weight_and_bias(), split_parameters(parameters), strict=True):
            own.copy_(values)

    def _weight_and_bias(self) -> list[Tensor]:
        return [group["params"][0] for group in self.param_groups]


def _broadcast(per_probe: Tensor) -> Tensor:
    """[fits, layers] -> a shape that broadcasts over each probe's parameters or logits."""
    return per_probe[..., None, None]
