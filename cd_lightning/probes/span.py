"""Logistic probes on fewer rows than features, solved in the span of the rows.

At the optimum, the weights are a combination of the training rows: θ = Xᵀa, with a number a for
each row, its alpha. Then the logits are Ka and ‖θ‖² is aᵀKa, with the kernel K = XXᵀ. So once K is
formed, nothing depends on the width any more.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from cd_lightning.base.devices import large_empty
from cd_lightning.base.products import inner_products
from cd_lightning.probes.features import Features
from cd_lightning.probes.line_search import search_line
from cd_lightning.probes.losses import curvatures_of, row_loss_for
from cd_lightning.probes.objective import Objective, dot

LEAST_LBFGS_STEPS = 32
MOST_STEPS = 150
REFITS = (0, 2, 5, 9, 15, 25, 40, 70, 150)  # The steps before which the Hessians are factored.
SETTLED = 3e-6  # A probe is done when Newton's step would move no logit further than this.
NEGLIGIBLE_GAIN = 1e-13  # Or gain no more than this share, as when a class has no row in a fold.
SAME_LOGIT = 1e-4  # A solution stands if the states give its logits to within this.
ROUNDS = 3  # If they do not, it goes on from their logits, which mends the rounding in K.
LEAST_CURVATURE = 1e-20
STRIPE = 100  # K is symmetric, so its lower half is computed, in stripes of at least so many rows.
STRIPES = 8
READ_COPIES = 4  # Of one layer's float32 states, as they are read, centred and pooled.
BLOCKS = 4  # The layers that are solved together take about so many blocks of memory.


def steps_before_span(loss: Objective, classes: int) -> int | None:
    """After how many steps of L-BFGS to solve in the span. None if it is too large for that."""
    features = loss.features
    rows = features.n_rows
    width = features.centre.shape[1]
    has_room = _layers_at_once(features, classes, features.dtype) > 0
    declines = torch.tensor(not (rows < width and has_room), device=features.centre.device)
    if features.ranks.any(declines):
        return None
    # Every fit and class factors its own Hessians here, whereas L-BFGS shares them among fits.
    if len(loss.labels) * rows**3 <= 2 * width**3:
        return 0
    # L-BFGS is then usually the quicker, but on separable rows it can take a thousand steps. So
    # it gets about as long as the span would take.
    return max(LEAST_LBFGS_STEPS, rows**2 // (8 * width))


def solve_in_span(
    loss: Objective, decay: float, layers: list[int], classes: int
) -> tuple[Tensor, Tensor]:
    """Solves all fits of some layers, with products in the features' `product_dtype`.

    Returns the parameters, [fits, len(layers), classes, width + 1], and whether each probe is at
    its optimum. All ranks must call it together: they pool the rows, and take the layers in turn.
    """
    features = loss.features
    ranks = features.ranks
    width = features.centre.shape[1]
    labels = features.of_all_ranks(loss.labels.T).T
    shares = features.of_all_ranks(loss.shares[:, 0, 0].T).T
    parameters = shares.new_zeros(len(labels), len(layers), classes, width + 1)
    is_found = torch.zeros(parameters.shape[:2], dtype=torch.bool, device=shares.device)
    for fits in _on_same_rows(shares):
        rows = shares[fits[0]].nonzero()[:, 0]
        for places, states in _own_layers(features, layers, fits[0], rows, classes):
            kernels = _kernels(states)
            for fit in fits:
                problem = _Problem(kernels, labels[fit, rows], shares[fit, rows], decay, classes)
                parameters[fit, places], is_found[fit, places] = problem.solve(states)
    return ranks.add_up(parameters), ranks.any(is_found)


class _Problem:
    """One fit of some layers. kernels: [layers, rows, rows]; labels and shares: [rows].

    It is solved by conjugate gradients, with a recent Hessian as the preconditioner. Values by row
    are [1, layers, classes, rows]. A point or a direction has the alphas, the logits and the
    intercept side by side.
    """

    def __init__(
        self, kernels: Tensor, labels: Tensor, shares: Tensor, decay: float, classes: int
    ) -> None:
        self._kernels = kernels
        self._loss = row_loss_for(labels[None], classes, shares.dtype)
        self._shares = shares
        self._decay = decay
        self._classes = classes
        self._rows = len(labels)
        self._point = shares.new_zeros(1, len(kernels), classes, 2 * self._rows + 1)
        self._steps = 0
        self._has_failed = torch.zeros(1, len(kernels), dtype=torch.bool, device=kernels.device)

    def solve(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The parameters, [layers, classes, width + 1], and whether each layer's were found."""
        alphas, logits, bias = self._point[0].split(self._rows, -1)
        weight = alphas.new_zeros(*alphas.shape[:-1], states.shape[-1])
        for _ in range(ROUNDS):
            before = alphas.clone()
            self._descend()
            weight += (alphas - before).to(states.dtype) @ states
            true_logits = weight.to(states.dtype) @ states.mT + bias
            is_same = (true_logits - logits).abs().amax((-2, -1)) <= SAME_LOGIT
            if (is_same | self._has_failed[0]).all():
                break
            logits.copy_(true_logits)
        return torch.cat([weight, bias], -1), is_same & ~self._has_failed[0]

    def _descend(self) -> None:
        """Moves the point to the optimum, and notes the layers that fail to get there."""
        alphas, logits, _ = self._point.split(self._rows, -1)
        direction = torch.zeros_like(self._point)
        last_gradient = torch.zeros_like(alphas)
        last_gain = alphas.new_ones(alphas.shape[:2])
        is_settled = torch.zeros_like(last_gain, dtype=torch.bool)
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
            is_settled |= change.abs().amax((-2, -1)) <= SETTLED
            is_settled |= gain.abs() <= NEGLIGIBLE_GAIN * dot(self._shares, losses)
            self._has_failed |= ~is_settled & ~(gain > 0)  # Rounding has made K indefinite.
            is_settled |= self._has_failed
            if is_settled.all():
                break
            momentum = (gain + dot(last_gradient, change)) / last_gain  # Polak and Ribière's.
            direction = newton + momentum.clamp(min=0)[..., None, None] * direction
            direction.masked_fill_(is_settled[..., None, None], 0)
            self._point += self._step_length(gradient, direction) * direction
            last_gradient = gradient
            last_gain = gain
        self._has_failed |= ~is_settled

    def _factor(self, curvatures: Tensor) -> None:
        """Factors K + decay/D for each layer and class, where D has the rows' `curvatures`."""
        self._curvatures = curvatures.clamp(min=LEAST_CURVATURE)
        self._factors = self._kernels[:, None].repeat(1, self._classes, 1, 1).mT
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
        if self._classes > 1:  # A softmax ignores what all classes share.
            alphas -= alphas.mean(2, keepdim=True)
            bias -= bias.mean(2, keepdim=True)
        logits = alphas[0].to(self._kernels.dtype) @ self._kernels + bias
        return torch.cat([alphas, logits, bias], -1)

    def _solved(self, values: Tensor) -> Tensor:
        columns = values[0, ..., None].to(self._factors.dtype)
        half = torch.linalg.solve_triangular(self._factors, columns, upper=False)
        whole: Tensor = torch.linalg.solve_triangular(self._factors.mT, half, upper=True)
        return whole[None, ..., 0].to(values.dtype)

    def _step_length(self, gradient: Tensor, direction: Tensor) -> Tensor:
        alphas, logits, _ = self._point.split(self._rows, -1)
        of_alphas, change, _ = direction.split(self._rows, -1)
        penalty_slope = self._decay * dot(alphas, change)
        penalty_curvature = self._decay * dot(of_alphas, change)

        def derivatives(length: Tensor) -> tuple[Tensor, Tensor]:
            moved = logits.addcmul(length[..., None, None], change)
            slopes, curvatures = self._loss.directional_derivatives(moved, change)
            slope = dot(self._shares, slopes) + penalty_slope + length * penalty_curvature
            return slope, dot(self._shares, curvatures) + penalty_curvature

        return search_line(derivatives, dot(gradient, change))[..., None, None]


def _own_layers(
    features: Features, layers: list[int], fit: int, rows: Tensor, classes: int
) -> Iterator[tuple[list[int], Tensor]]:
    """Yields this rank's layers, a few at a time: their places in `layers`, and a fit's states.

    The states, [layers, rows, width], are valid until the next are yielded.
    """
    own_places = range(features.ranks.index, len(layers), features.ranks.count)
    at_once = min(len(own_places), _layers_at_once(features, classes, features.product_dtype))
    shape = (at_once, len(rows), features.centre.shape[1])
    states = large_empty(shape, rows.device, features.product_dtype)
    places: list[int] = []
    for place, layer in enumerate(layers):
        whole = features.whole_layer(layer)
        if place in own_places:
            own = whole if len(rows) == len(whole) else whole[rows]
            gain = 1 if features.gain is None else features.gain[fit, layer].to(states.dtype)
            torch.mul(own, gain, out=states[len(places)])
            places.append(place)
        # Only once every rank has had its turn, so that they all solve at the same time.
        is_full = len(places) == at_once and (place + 1) % features.ranks.count == 0
        if places and (is_full or place == len(layers) - 1):
            yield places, states[: len(places)]
            places = []


def _kernels(states: Tensor) -> Tensor:
    """XXᵀ. states: [layers, rows, width] -> [layers, rows, rows]."""
    layers, rows, _ = states.shape
    kernels = states.new_empty(layers, rows, rows)
    stripe = max(STRIPE, rows // STRIPES)
    for start in range(0, rows, stripe):
        part = slice(start, start + stripe)
        products = inner_products(states[:, start:], states[:, part])
        kernels[:, part, start:] = products.mT
        kernels[:, start:, part] = products
    return kernels


def _on_same_rows(shares: Tensor) -> list[list[int]]:
    """Groups the fits that train on the same rows, and so have the same gain and the same K."""
    groups: dict[tuple[bool, ...], list[int]] = {}
    for fit, members in enumerate((shares > 0).tolist()):
        groups.setdefault(tuple(members), []).append(fit)
    return list(groups.values())


def _layers_at_once(features: Features, classes: int, dtype: torch.dtype) -> int:
    """How many layers' states, K and Hessians fit in memory, beside those of one being read."""
    rows = features.n_rows
    state_values = rows * features.centre.shape[1]
    layer_bytes = dtype.itemsize * (state_values + (1 + 2 * classes) * rows**2)
    affordable = (features.budget.span_bytes - 4 * READ_COPIES * state_values) // layer_bytes
    return min(affordable, max(1, BLOCKS * features.budget.block_bytes // layer_bytes))
