"""Logistic probes on fewer rows than features, solved in the space that the rows span.

At the optimum the weights are a combination of the training rows: θ = Xᵀa, with a number a for
each row, its alpha. Then the logits are Ka and ‖θ‖² is aᵀKa, with the kernel K = XXᵀ. So once K is
formed, nothing depends on the width any more.
"""

import torch
from torch import Tensor

from cd_lightning.base.devices import large_empty
from cd_lightning.base.products import add_gram
from cd_lightning.probes.lbfgs import NEGLIGIBLE_GAIN, search_line
from cd_lightning.probes.objective import Objective, curvatures_of, dot, row_loss_for
from cd_lightning.probes.preconditioner import solve_factored

MOST_STEPS = 150
REFITS = (0, 2, 5, 9, 15, 25, 40, 70, 150)  # The steps before which the Hessians are factored.
SETTLED = 3e-6  # A probe is done when Newton's step would move no logit further than this.
SAME_LOGIT = 1e-4  # A solution stands if the states give its logits to within this.
ROUNDS = 3  # If they do not, it goes on from their logits, which mends the rounding in K.
LEAST_CURVATURE = 1e-20
READ_COPIES = 3  # Of one layer's float32 states, as they are read, centred and pooled.
BLOCKS = 12  # The layers that are solved together take at most about so many blocks of memory.


def suits_row_space(loss: Objective) -> bool:
    """Whether there are fewer rows than features, and every rank has room for a layer of them."""
    features = loss.features
    suits = features.n_rows < features.width and _layers_at_once(loss) > 0
    return not features.ranks.any(torch.tensor(not suits, device=features.device))


def solve_in_row_space(loss: Objective, decay: float) -> Tensor:
    """The optimal parameters of all fits, or 0 where not found: [fits, layers, classes, width + 1].

    All ranks must call it together: they pool the rows, and take the layers in turn.
    """
    features = loss.features
    ranks = features.ranks
    labels = features.pooled(loss.labels)
    shares = features.pooled(loss.shares[:, 0, 0])
    shape = (len(labels), len(features.layers), loss.outputs, features.width + 1)
    parameters = shares.new_zeros(shape)
    at_once = ranks.count * _layers_at_once(loss)
    for fits in _on_same_rows(shares):
        rows = shares[fits[0]].nonzero()[:, 0]
        for first in features.layers[::at_once]:
            layers = features.layers[first : first + at_once]
            own = layers[ranks.index :: ranks.count]
            states = large_empty((len(own), len(rows), features.width), features.device)
            for layer in layers:
                pooled = features.pooled_states(layer, rows)
                if layer in own:
                    gain = 1 if features.gain is None else features.gain[fits[0], layer]
                    torch.mul(pooled, gain, out=states[own.index(layer)])
            # Where rounding misleads a probe, slower and finer products take over.
            for dtype in (torch.float32, features.dtype):
                solver = _KernelSolver(states.to(dtype), loss.outputs, decay)
                for fit in fits:
                    parameters[fit, own] = solver.solve(labels[fit, rows], shares[fit, rows])
                if not solver.has_failed:
                    break
    return ranks.add_up(parameters)


class _KernelSolver:
    """Conjugate gradients, preconditioned by a recent Hessian. states: [layers, rows, width].

    Values by row are [1, layers, classes, rows]. A point or a direction has the alphas, the logits
    and the intercept side by side.
    """

    def __init__(self, states: Tensor, classes: int, decay: float) -> None:
        layers, self._rows, _ = states.shape
        self._states = states
        self._shape = (1, layers, classes, 2 * self._rows + 1)
        self._decay = decay
        lower = states.new_zeros(layers, self._rows, self._rows)
        for total, own in zip(lower, states, strict=True):
            add_gram(total, own)
        self._kernels = lower.tril_().add_(lower.tril(-1).mT)
        self.has_failed = False

    def solve(self, labels: Tensor, shares: Tensor) -> Tensor:
        """One fit's parameters, [layers, classes, width + 1]. labels and shares: [rows]."""
        states = self._states
        self._loss = row_loss_for(labels[None], self._shape[2], shares.dtype)
        self._shares = shares
        self._steps = 0
        point = shares.new_zeros(self._shape)
        alphas, logits, bias = point[0].split(self._rows, -1)
        weight = shares.new_zeros(states.shape[-1])
        for _ in range(ROUNDS):
            before = alphas.clone()
            is_optimal = self._descend(point)[0]
            weight = weight + (alphas - before).to(states) @ states
            true_logits = weight.to(states) @ states.mT + bias
            is_found = is_optimal & ((true_logits - logits).abs().amax((1, 2)) <= SAME_LOGIT)
            if torch.equal(is_found, is_optimal):
                break
            logits.copy_(true_logits)
        self.has_failed |= not is_found.all()
        return torch.cat([weight, bias], -1).where(is_found[:, None, None], 0)

    def _descend(self, point: Tensor) -> Tensor:
        """Moves the point towards the optimum. Returns whether each layer got there."""
        alphas, logits, _ = point.split(self._rows, -1)
        direction = torch.zeros_like(point)
        last_gradient = torch.zeros_like(alphas)
        last_gain = alphas.new_ones(alphas.shape[:2])
        for _ in range(MOST_STEPS):
            losses, slopes = self._loss.losses_and_slopes(logits)
            gradient = self._shares * slopes + self._decay * alphas  # Xᵀ times it is that by θ.
            if self._steps in REFITS:
                self._factor(self._shares * curvatures_of(slopes))
                direction.zero_()
            self._steps += 1
            newton = self._newton_step(gradient)
            change = newton[..., self._rows : -1]
            gain = -dot(gradient, change)
            is_optimal = change.abs().amax((-2, -1)) <= SETTLED
            # The logits of a class that has no row in a fold would fall for ever.
            is_optimal |= gain.abs() <= NEGLIGIBLE_GAIN * dot(self._shares, losses)
            moves = ~is_optimal & (gain > 0)  # Otherwise rounding has made K indefinite.
            if not moves.any():
                break
            momentum = (gain + dot(last_gradient, change)) / last_gain  # Polak and Ribière's.
            direction = newton + momentum.clamp(min=0)[..., None, None] * direction
            direction[~moves] = 0
            point += self._step_length(point, gradient, direction) * direction
            last_gradient = gradient
            last_gain = gain
        return is_optimal

    def _factor(self, curvatures: Tensor) -> None:
        """Factors K + decay/D for each layer and class, where D has the rows' `curvatures`."""
        self._curvatures = curvatures.clamp(min=LEAST_CURVATURE)
        self._factors = self._kernels[:, None].repeat(1, curvatures.shape[2], 1, 1).mT
        diagonals = self._factors.diagonal(dim1=-2, dim2=-1)
        # The padding keeps a matrix positive definite in spite of its rounding.
        diagonals *= 1 + 10 * torch.finfo(diagonals.dtype).eps
        diagonals += self._decay / self._curvatures[0]
        self._factors = torch.linalg.cholesky_ex(self._factors).L
        self._of_intercept = self._solved(torch.ones_like(curvatures))

    def _newton_step(self, gradient: Tensor) -> Tensor:
        """The direction to the optimum if the factors were exact. The alphas' sum stays 0."""
        solved = self._solved(gradient / self._curvatures)
        bias = -solved.sum(-1, keepdim=True) / self._of_intercept.sum(-1, keepdim=True)
        alphas = -solved - bias * self._of_intercept
        if alphas.shape[2] > 1:  # A softmax ignores what all classes share.
            alphas -= alphas.mean(2, keepdim=True)
            bias -= bias.mean(2, keepdim=True)
        logits = alphas[0].to(self._kernels) @ self._kernels + bias
        return torch.cat([alphas, logits, bias], -1)

    def _solved(self, values: Tensor) -> Tensor:
        return solve_factored(self._factors, values[0, ..., None])[None, ..., 0]

    def _step_length(self, point: Tensor, gradient: Tensor, direction: Tensor) -> Tensor:
        alphas, logits, _ = point.split(self._rows, -1)
        of_alphas, change, _ = direction.split(self._rows, -1)
        penalty_slope = self._decay * dot(alphas, change)
        penalty_curvature = self._decay * dot(of_alphas, change)

        def derivatives(length: Tensor) -> tuple[Tensor, Tensor]:
            moved = logits.addcmul(length[..., None, None], change)
            slopes, curvatures = self._loss.directional_derivatives(moved, change)
            slope = dot(self._shares, slopes) + penalty_slope + length * penalty_curvature
            return slope, dot(self._shares, curvatures) + penalty_curvature

        return search_line(derivatives, dot(gradient, change))[..., None, None]


def _on_same_rows(shares: Tensor) -> list[list[int]]:
    """Groups the fits that train on the same rows, and so have the same gain and the same K."""
    groups: dict[tuple[bool, ...], list[int]] = {}
    for fit, members in enumerate((shares > 0).tolist()):
        groups.setdefault(tuple(members), []).append(fit)
    return list(groups.values())


def _layers_at_once(loss: Objective) -> int:
    """How many layers fit in memory, beside the states of one that is being read."""
    features = loss.features
    budget = features.budget
    state_bytes = 4 * features.n_rows * features.width
    # The states in both precisions, and in the finer one K, the Hessians and their factors.
    layer_bytes = 3 * state_bytes + 8 * (1 + 2 * loss.outputs) * features.n_rows**2
    affordable = (budget.row_space_bytes - READ_COPIES * state_bytes) // layer_bytes
    return min(affordable, max(1, BLOCKS * budget.block_bytes // layer_bytes))
