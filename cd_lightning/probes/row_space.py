"""Logistic probes on fewer rows than features, trained in the space that the rows span.

At the optimum the weights are a combination of the training rows X. With XXᵀ = LLᵀ, the rows of L
are those of X in an orthonormal basis of that space. So a probe w on L has the same objective as
the probe θ = XᵀL⁻ᵀw on X, and L is only as wide as there are rows.
"""

import torch
from torch import Tensor

from cd_lightning.base.products import add_gram
from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.budget import MemoryBudget
from cd_lightning.probes.features import Features
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import Objective, joined
from cd_lightning.probes.preconditioner import cholesky

MOST_STEPS = 1000
READ_COPIES = 5  # Of one layer's float32 states, as they are read, pooled and widened.
SQUARES = 7  # Of [rows, rows] in float32, for L and its copies, beside the Hessians' factors.
BLOCKS = 8  # The layers that are solved together take about so many blocks of memory.


def suits_row_space(loss: Objective) -> bool:
    """Whether there are fewer rows than features, and every rank has room for a layer of them."""
    features = loss.features
    suits = features.n_rows < features.width and _layers_at_once(loss) > 0
    return not features.ranks.any(torch.tensor(not suits, device=features.device))


def solve_in_row_space(loss: Objective, decay: float) -> Tensor:
    """The optimal parameters of all fits: [fits, layers, classes, width + 1].

    All ranks must call it together: they pool the rows, and take the layers in turn.
    """
    features = loss.features
    ranks = features.ranks
    labels = features.pooled(loss.labels)
    weights = features.pooled(loss.row_weights)
    parameters = weights.new_zeros(
        len(labels), len(features.layers), loss.outputs, features.width + 1
    )
    at_once = ranks.count * _layers_at_once(loss)
    for fits in _on_same_rows(weights):
        rows = weights[fits[0]].nonzero()[:, 0]
        for first in features.layers[::at_once]:
            layers = features.layers[first : first + at_once]
            own_layers = layers[ranks.index :: ranks.count]
            pooled = ((layer, features.pooled_states(layer, rows)) for layer in layers)
            states = [own for layer, own in pooled if layer in own_layers]
            if not states:
                continue
            gains = [
                1 if features.gain is None else features.gain[fits[0], at] for at in own_layers
            ]
            factors = [
                _row_factor(x.to(weights) * gain) for x, gain in zip(states, gains, strict=True)
            ]
            batch = StateBatch(
                torch.stack([each.float() for each in factors]),
                rows,
                MemoryBudget(features.budget.block_bytes),
            )
            narrow = Objective(
                Features(batch, features.device),
                loss.outputs,
                labels[fits][:, rows],
                weights[fits][:, rows],
                loss.strengths[fits].tolist(),
            )
            weight, bias = _minimize(narrow, decay * features.n_rows / len(rows))
            for place, layer in enumerate(own_layers):
                row_shares = torch.linalg.solve_triangular(
                    factors[place], weight[:, place].flatten(0, 1), upper=False, left=False
                )
                wide = row_shares @ states[place].to(weights) * gains[place]
                parameters[fits, layer] = joined(wide.unflatten(0, (len(fits), -1)), bias[:, place])
    return ranks.add_up(parameters)


def _row_factor(states: Tensor) -> Tensor:
    """L, [rows, rows], for X: [rows, width]."""
    return cholesky(add_gram(states.new_zeros(len(states), len(states)).T, states))


def _minimize(loss: Objective, decay: float) -> tuple[Tensor, Tensor]:
    """The optimal weight, and the bias for states that are not centred."""
    features = loss.features
    bias = loss.shares.new_zeros(len(loss.labels), len(features.layers), loss.outputs)
    weight = bias.new_zeros(*bias.shape, features.width)
    optimizer = StackedLBFGS([{"params": [weight]}, {"params": [bias]}])
    optimizer.param_groups[0]["weight_decay"] = decay
    optimizer.start(loss)
    for _ in range(MOST_STEPS):
        if optimizer.frozen.all():
            break
        optimizer.step()
    return weight, bias - (weight * features.origin[:, None]).sum(-1)


def _on_same_rows(weights: Tensor) -> list[list[int]]:
    """Groups the fits that train on the same rows, and so have the same gain and the same L."""
    groups: dict[tuple[bool, ...], list[int]] = {}
    for fit, members in enumerate((weights > 0).tolist()):
        groups.setdefault(tuple(members), []).append(fit)
    return list(groups.values())


def _layers_at_once(loss: Objective) -> int:
    """How many layers' states, L and Hessians fit in memory, beside those of one being read."""
    features = loss.features
    budget = features.budget
    state_bytes = 4 * features.n_rows * features.width
    hessians = 2 * loss.outputs * len(loss.strengths.unique())  # For real and shuffled labels.
    layer_bytes = state_bytes + 4 * (SQUARES + hessians) * features.n_rows**2
    affordable = (budget.row_space_bytes - READ_COPIES * state_bytes) // layer_bytes
    return min(affordable, max(1, BLOCKS * budget.block_bytes // layer_bytes))
