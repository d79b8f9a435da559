"""Logistic probes on fewer rows than features, solved in the space that the rows span.

At the optimum the weights are a combination of the training rows: θ = Xᵀa, with a number a for
each row, its alpha. Then the logits are Ka and ‖θ‖² is aᵀKa, with the kernel K = XXᵀ. So once K is
formed, nothing depends on the width any more.

Each fold standardizes the states by its own rows, so each has a slightly different K. One K and one
Hessian bring all folds near their optima. Each fold then takes the last steps with a Hessian of its
own, and with logits from the states themselves.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cd_lightning.base.devices import large_empty
from cd_lightning.base.products import add_gram
from cd_lightning.probes.features import for_each_fit
from cd_lightning.probes.lbfgs import NEGLIGIBLE_GAIN, search_line
from cd_lightning.probes.objective import Objective, curvatures_of, dot, row_loss_for
from cd_lightning.probes.preconditioner import solve_factored

MOST_STEPS = 150
SHARED_STEPS = 16  # The most that folds take with one Hessian.
REFITS = (0, 2, 5, 10, 25, 40, 70, 150)  # The steps before which the Hessians are factored.
FIRST_CURVATURE = 0.15  # The first Hessians take this share of it, since it falls quickly.
SETTLED = 3e-6  # A probe is done when Newton's step would move no logit further than this.
NEAR = 0.03  # The same, for the steps with one Hessian.
UNLIKE_GAIN = 0.12  # A fit does not share K if its gain differs by this share, as outliers make it.
SAME_LOGIT = 1e-4  # A solution stands if the states give its logits to within this.
ROUNDS = 3  # If they do not, it goes on from their logits, which mends the rounding in K.
LEAST_CURVATURE = 1e-20
READ_COPIES = 3  # Of one layer's float32 states, as they are read, centred and pooled.
BLOCKS = 6  # The layers that are solved together take at most about so many blocks of memory.

TimesKernel = Callable[[Tensor], Tensor]


def suits_row_space(loss: Objective) -> bool:
    """Whether most fits have fewer rows than features, and every rank has room for a layer."""
    features = loss.features
    rows = features.ranks.add_up((loss.row_weights > 0).sum(1)).median()
    suits = (rows < features.width) & (min(_at_once(loss)) > 0)
    return not features.ranks.any(~suits)


def solve_in_row_space(loss: Objective, decay: float) -> Tensor:
    """The optimal parameters of all fits, or 0 where not found: [fits, layers, classes, width + 1].

    All ranks must call it together: they pool the rows, and take the layers in turn.
    """
    features = loss.features
    ranks = features.ranks
    labels = features.pooled(loss.labels)
    shares = features.pooled(loss.shares[:, 0, 0])
    families = loss.families()
    shape = (len(labels), len(features.layers), loss.outputs, features.width + 1)
    parameters = shares.new_zeros(shape)
    gains = torch.ones(*shape[:2], 1, 1, device=features.device)
    gains = gains if features.gain is None else features.gain
    rows = torch.arange(features.n_rows, device=features.device)
    most_fits, most_layers = _at_once(loss)

    def solve(states: Tensor, layers: Tensor, fits: Tensor) -> list[list[int]]:
        """Sets these fits' and layers' parameters. Returns the places of those not found."""
        places = fits[:, None], layers
        solver = _Solver(states, gains[places], labels[fits], shares[fits], loss.outputs, decay)
        parameters[places], is_found = solver.solve(families[fits])
        return (~is_found).nonzero().tolist()

    for layers in torch.arange(shape[1]).split(ranks.count * most_layers):
        own = layers[ranks.index :: ranks.count]
        states = large_empty((len(own), len(rows), features.width), features.device)
        for at, layer in enumerate(layers.tolist()):
            pooled = features.pooled_states(layer, rows)
            if layer in own:
                states[at // ranks.count] = pooled
        for fits in torch.arange(shape[0]).split(most_fits):
            # Where rounding or the others' K misleads a probe, it is solved alone and more finely.
            for fit, at in solve(states, own, fits):
                solve(states[at, None].to(features.dtype), own[at, None], fits[fit, None])
    return ranks.add_up(parameters)


class _Solver:
    """Conjugate gradients for some fits and layers, preconditioned by recent Hessians.

    states: [layers, rows, width]; gains: [fits, layers, 1, width]; labels and shares: [fits, rows].
    Values by row are [fits, layers, classes, rows]. A point or a direction has the alphas, the
    logits and the intercept side by side.
    """

    def __init__(
        self,
        states: Tensor,
        gains: Tensor,
        labels: Tensor,
        shares: Tensor,
        classes: int,
        decay: float,
    ) -> None:
        layers, self._rows, _ = states.shape
        self._states = states
        self._gains = gains
        self._loss = row_loss_for(labels, classes, shares.dtype)
        self._shares = shares[:, None, None]
        self._decay = decay
        self._point = shares.new_zeros(len(shares), layers, classes, 2 * self._rows + 1)
        self._steps = 0
        common = gains.median(0).values
        lower = states.new_zeros(layers, self._rows, self._rows)
        for total, own, gain in zip(lower, states, common, strict=True):
            add_gram(total, own * gain)
        self._kernels = lower.tril_().add_(lower.tril(-1).mT)
        differences = (gains / common).log().nan_to_num(0, 0, 0)
        self._is_alike = differences.square().mean((2, 3)) < UNLIKE_GAIN**2

    def solve(self, families: Tensor) -> tuple[Tensor, Tensor]:
        """The parameters, [fits, layers, classes, width + 1], and which of them were found.

        families: [fits]. Fits with the same number begin with one Hessian.
        """
        alphas, logits, bias = self._point.split(self._rows, -1)
        each_alone = _Hessians(
            self._kernels, self._shares, torch.arange(len(families)), self._decay
        )
        if len(families.unique()) < len(families):
            shared = _Hessians(self._kernels, self._shares, families, self._decay)
            self._descend(shared, self._by_kernel, NEAR, SHARED_STEPS)
            del shared
            self._leave_out_others_rows(each_alone)
        has_one_gain = (self._gains == self._gains[0]).all()
        times_kernel = self._by_kernel if has_one_gain else self._by_states
        weight = self._weight(alphas)
        logits.copy_(self._logits(weight) + bias)
        for _ in range(ROUNDS):
            before = alphas.clone()
            is_optimal = self._descend(each_alone, times_kernel, SETTLED, MOST_STEPS)
            weight += self._weight(alphas - before)
            true_logits = self._logits(weight) + bias
            is_found = is_optimal & ((true_logits - logits).abs().amax((2, 3)) <= SAME_LOGIT)
            if torch.equal(is_found, is_optimal):
                break
            logits.copy_(true_logits)
        return torch.cat([weight, bias], -1).where(is_found[..., None, None], 0), is_found

    def _descend(
        self, hessians: "_Hessians", times_kernel: TimesKernel, settled: float, most_steps: int
    ) -> Tensor:
        """Moves the point until no logit would move by more than `settled`.

        Returns whether each probe got there: [fits, layers].
        """
        alphas, logits, _ = self._point.split(self._rows, -1)
        direction = torch.zeros_like(self._point)
        last_gradient = torch.zeros_like(alphas)
        last_gain = alphas.new_ones(alphas.shape[:2])
        moves = torch.ones_like(self._is_alike)
        for _ in range(most_steps):
            losses, slopes = self._loss.losses_and_slopes(logits)
            gradient = self._shares * slopes + self._decay * alphas  # Xᵀ times it is that by θ.
            if self._steps in REFITS:
                share = 1 if self._steps else FIRST_CURVATURE
                hessians.refit(share * self._shares * curvatures_of(slopes), moves)
                direction.zero_()
            self._steps += 1
            newton = hessians.newton_step(gradient, times_kernel)
            change = newton[..., self._rows : -1]
            gain = -dot(gradient, change)
            is_settled = change.abs().amax((-2, -1)) <= settled
            # The logits of a class that has no row in a fold would fall for ever.
            is_optimal = is_settled | (gain.abs() <= NEGLIGIBLE_GAIN * dot(self._shares, losses))
            moves = self._is_alike & ~is_optimal & (gain > 0)  # Or else K is too far off.
            if not moves.any():
                break
            momentum = (gain + dot(last_gradient, change)) / last_gain  # Polak and Ribière's.
            direction = newton + momentum.clamp(min=0)[..., None, None] * direction
            direction = direction.where(moves[..., None, None], 0)
            self._point += self._step_length(gradient, direction) * direction
            last_gradient = gradient
            last_gain = gain
        self._point += newton.where((is_settled & ~moves)[..., None, None], 0)
        return is_optimal & self._is_alike

    def _leave_out_others_rows(self, each_alone: "_Hessians") -> None:
        """Moves each fit to the optimum of its quadratic model, in which only its own rows count.

        Steps with a shared Hessian leave small alphas on the rows that a fold holds out. Merely
        dropping those would move the logits far.
        """
        logits = self._point[..., self._rows : -1]
        slopes = self._loss.losses_and_slopes(logits)[1]
        curvatures = self._shares * curvatures_of(slopes)
        each_alone.refit(curvatures, torch.ones_like(self._is_alike))
        gradient_at_zero = self._shares * slopes - curvatures * logits
        self._point.copy_(each_alone.newton_step(gradient_at_zero, self._by_kernel))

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

    def _weight(self, alphas: Tensor) -> Tensor:
        return (self._gains * for_each_fit(alphas.to(self._states), self._states.mT)).to(alphas)

    def _logits(self, weight: Tensor) -> Tensor:
        return for_each_fit((self._gains * weight).to(self._states), self._states)

    def _by_states(self, alphas: Tensor) -> Tensor:
        return self._logits(self._weight(alphas.to(self._states)))

    def _by_kernel(self, alphas: Tensor) -> Tensor:
        return for_each_fit(alphas.to(self._kernels), self._kernels)


class _Hessians:
    """Factors of K + decay/D for each layer and class, where D has the rows' curvatures.

    kernels: [layers, rows, rows]; shares: [fits, 1, 1, rows]; groups: [fits]. Fits of one group
    share a factor, which covers the rows that any of them trains on.
    """

    def __init__(self, kernels: Tensor, shares: Tensor, groups: Tensor, decay: float) -> None:
        self._kernels = kernels
        self._decay = decay
        self._members = [(groups == each).nonzero()[:, 0] for each in groups.unique()]
        self._rows = [shares[fits, 0, 0].any(0).nonzero()[:, 0] for fits in self._members]
        self._factors: dict[int, Tensor] = {}

    def refit(self, curvatures: Tensor, wanted: Tensor) -> None:
        """Factors anew for the `wanted` probes, [fits, layers], which at first must be all."""
        if not self._factors:
            self._curvatures = torch.empty_like(curvatures)
        for group, fits in enumerate(self._members):
            layers = wanted[fits].any(0).nonzero()[:, 0]
            mean = curvatures[fits[:, None], layers].mean(0).clamp(min=LEAST_CURVATURE)
            self._curvatures[fits[:, None], layers] = mean
            factors = self._factored(layers, self._rows[group], mean)
            if len(layers) == len(self._kernels):
                self._factors[group] = factors
            else:
                self._factors[group][layers] = factors
        self._of_intercept = self._solved(torch.ones_like(curvatures))

    def newton_step(self, gradient: Tensor, times_kernel: TimesKernel) -> Tensor:
        """The direction to the optimum if the factors were exact. The alphas' sum stays 0."""
        solved = self._solved(gradient / self._curvatures)
        bias = -solved.sum(-1, keepdim=True) / self._of_intercept.sum(-1, keepdim=True)
        alphas = -solved - bias * self._of_intercept
        if alphas.shape[2] > 1:  # A softmax ignores what all classes share.
            alphas -= alphas.mean(2, keepdim=True)
            bias -= bias.mean(2, keepdim=True)
        return torch.cat([alphas, times_kernel(alphas) + bias, bias], -1)

    def _factored(self, layers: Tensor, rows: Tensor, curvatures: Tensor) -> Tensor:
        """curvatures: [those layers, classes, all rows] -> [those layers, classes, rows, rows]."""
        squares = self._kernels.index_select(0, layers)
        if len(rows) < squares.shape[1]:
            entries = (squares.shape[1] * rows[:, None] + rows).flatten()
            squares = squares.flatten(1).index_select(1, entries).unflatten(1, (len(rows), -1))
        squares = squares[:, None].expand(-1, curvatures.shape[1], -1, -1).contiguous().mT
        diagonals = squares.diagonal(dim1=-2, dim2=-1)
        # The padding keeps a matrix positive definite in spite of its rounding.
        diagonals *= 1 + 10 * torch.finfo(diagonals.dtype).eps
        diagonals += self._decay / curvatures[..., rows]
        factors: Tensor = torch.linalg.cholesky_ex(squares).L
        return factors

    def _solved(self, values: Tensor) -> Tensor:
        """Applies the factors to values by row. A row that a factor does not cover gets 0."""
        solved = torch.zeros_like(values)
        for group, (fits, rows) in enumerate(zip(self._members, self._rows, strict=True)):
            columns = values[fits].index_select(-1, rows).movedim(0, -1)
            own = solve_factored(self._factors[group], columns).movedim(-1, 0)
            solved[fits] = solved[fits].index_copy_(-1, rows, own)
        return solved


def _at_once(loss: Objective) -> tuple[int, int]:
    """How many fits, and of those how many layers, are solved together within the budget."""
    features = loss.features
    budget = features.budget
    state_bytes = 4 * features.n_rows * features.width
    kernel_bytes = 4 * features.n_rows**2
    factor_bytes = loss.outputs * kernel_bytes
    # Beside its factors, a layer has its states, its K, and a Hessian being made and factored.
    shared_bytes = state_bytes + kernel_bytes + 2 * factor_bytes
    # Once the states are read, one probe may have to be solved in float64.
    spare_bytes = max(READ_COPIES * state_bytes, 2 * (shared_bytes + state_bytes))
    room = budget.row_space_bytes - spare_bytes
    fits = max(1, min(len(loss.labels), (room - shared_bytes) // factor_bytes))
    layer_bytes = shared_bytes + fits * factor_bytes
    return fits, min(room // layer_bytes, max(1, BLOCKS * budget.block_bytes // layer_bytes))
