"""Probes of any form, trained by autograd."""

from collections import deque
from collections.abc import Callable
from functools import partial
from math import sqrt

import torch
from torch import Tensor
from torch.optim import Optimizer

from cd_lightning.probes.batch import ALL
from cd_lightning.probes.features import without_denormals
from cd_lightning.probes.objective import Evaluation, Objective, row_loss_for
from cd_lightning.probes.solvers import Solver, Step
from cd_lightning.probes.stack import OptimizerFactory, ProbeStack

# A probe is finished when PATIENCE iterations lower its objective by less than TOLERANCE.
PATIENCE = 20
TOLERANCE = 2e-3


class AutogradStack(ProbeStack):
    """A stack of probes that a subclass describes by one of them, in two methods.

    `initial(outputs, width)` gives the probe's parameters by name. Those whose name ends in
    "weight" are penalized. `logits(states, **parameters)` takes scaled states, [rows, width], to
    [rows, outputs]. Folds, layers, streaming, ranks and checkpoints need no further code.
    """

    logits: Callable[..., Tensor]
    parameter_dtype = torch.float32
    takes_weight_decay = False
    extra_logits = 16

    @staticmethod
    def default_optimizer(width: int) -> OptimizerFactory:
        # Adam steps about as far in every weight, hence the rate falls with the width. The low
        # second beta keeps its steps long as the gradient fades.
        return partial(torch.optim.Adam, lr=0.1 / sqrt(width), betas=(0.9, 0.9), fused=True)

    def solver(self, loss: Objective, optimizer: Optimizer, decay: float) -> Solver:
        if loss.features.gain is None:  # One learning rate must suit layers of any scale.
            loss.features.rescale(each_feature=False)
        return _AutogradSolver(self, loss, optimizer, decay)

    def forward(self, states: Tensor, layers: slice = ALL) -> Tensor:
        by_layer = []
        for layer, own in zip(range(len(self.centre))[layers], states, strict=True):
            centred = (own - self.centre[layer]).float()
            by_layer.append(self.layer_logits(layer, centred, self.layer_parameters(layer)))
        return torch.stack(by_layer, dim=1)

    def layer_parameters(self, layer: int) -> dict[str, Tensor]:
        return {name: each[:, layer] for name, each in self.named_parameters()}

    def layer_logits(self, layer: int, centred: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        """All fits' logits at one layer. centred: [rows, width] -> [fits, outputs, rows]."""
        each_fit = torch.vmap(lambda gain, own: self.logits(centred * gain, **own).T)
        logits: Tensor = each_fit(self.gain[:, layer], parameters)
        return logits

    def for_raw_states(self, tolerance: float) -> dict[str, Tensor]:
        """Part 0's parameters, with the `centre` and the `gain` that scale the states for them."""
        by_fit = dict(self.named_parameters(), gain=self.gain)
        chosen = {name: self._chosen_values(each) for name, each in by_fit.items()}
        return chosen | {"centre": self.centre.cpu()}


class _AutogradSolver(Solver):
    """Trains with any torch optimizer. Each probe stops where its objective levels off."""

    def _start(self) -> None:
        loss = self._loss
        fits, rows = loss.labels.shape
        value = loss.shares.new_zeros(fits, len(loss.features.layers))
        logits = value.new_zeros(*value.shape, loss.outputs, rows)
        self.evaluation = Evaluation(logits, value.new_empty(0), value, value + torch.inf)
        self._best: deque[Tensor] = deque(maxlen=PATIENCE + 1)
        self._evaluated_at = [each.detach().clone() for each in self._stack.parameters()]
        self._gradients = [torch.zeros_like(each) for each in self._evaluated_at]
        self._evaluate(loss.features.layers)

    def _advance(self, step: Step) -> None:
        step(closure=self._set_gradients)
        self._evaluate_if_moved()
        value = self.evaluation.value / self._loss.strengths[:, None]
        self._best.append(torch.minimum(value, self._best[-1]) if self._best else value)
        if len(self._best) > PATIENCE:
            has_levelled_off = self._best[0] - self._best[-1] < TOLERANCE
            is_near_best = value - self._best[-1] < TOLERANCE
            is_finished = self._loss.features.ranks.any(has_levelled_off & is_near_best)
            self.evaluation.gap.masked_fill_(is_finished, 0)

    def _set_gradients(self) -> Tensor:
        self._evaluate_if_moved()  # A line search may have moved the parameters.
        for parameter, gradient in zip(self._stack.parameters(), self._gradients, strict=True):
            parameter.grad = gradient.clone()
        return self.evaluation.value.sum()

    @torch.no_grad()
    def _evaluate_if_moved(self) -> None:
        """Puts finished probes back where they were, and evaluates the layers of the others."""
        pairs = list(zip(self._stack.parameters(), self._evaluated_at, strict=True))
        if all(torch.equal(now, then) for now, then in reversed(pairs)):
            return
        is_finished = self.evaluation.converged
        for now, then in pairs:
            now[is_finished] = then[is_finished]
            then.copy_(now)
        layers = (~is_finished).any(0).nonzero()[:, 0].tolist()
        if layers:
            self._evaluate(layers)

    @torch.enable_grad()
    def _evaluate(self, layers: list[int]) -> None:
        """Updates `evaluation` and `_gradients` at some layers, a piece of the states at a time."""
        loss = self._loss
        features = loss.features
        for gradient in self._gradients:
            gradient[:, layers] = 0
        pieces = (
            (layer, rows, states)
            for places, rows, piece in features.pieces(layers, copies=len(loss.labels))
            for layer, states in zip(layers[places], piece, strict=True)
        )
        for layer, rows, states in pieces:
            parameters = self._stack.layer_parameters(layer)
            logits = self._stack.layer_logits(layer, states, parameters)
            self.evaluation.logits[:, layer, :, rows] = logits.detach()
            row_loss = row_loss_for(loss.labels[:, rows], loss.outputs, features.dtype)
            _, slopes = row_loss.losses_and_slopes(self.evaluation.logits[:, layer, None, :, rows])
            residuals = without_denormals((loss.shares[..., rows] * slopes)[:, 0])
            parts = torch.autograd.grad(logits, list(parameters.values()), residuals.float())
            for gradient, part in zip(self._gradients, parts, strict=True):
                gradient[:, layer] += part
        value = loss.total(self.evaluation.logits[:, layers])
        named = self._stack.named_parameters()
        for (name, parameter), gradient in zip(named, self._gradients, strict=True):
            total = features.ranks.add_up(gradient[:, layers])
            if name.endswith("weight"):
                weight = parameter.detach()[:, layers]
                total.add_(weight, alpha=self._decay)
                value += self._decay / 2 * weight.square().view(*value.shape, -1).sum(-1)
            gradient[:, layers] = total
        self.evaluation.value[:, layers] = value
