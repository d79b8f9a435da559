"""Tells states that differ between rows from states that differ only by rounding.

A probe must not see the second kind, or it would learn how the rows were batched. Every threshold
is relative, so rescaling a layer changes nothing.
"""

import torch
from torch import Tensor

# Differences of this relative size come from the order of an LLM's sums, even in float32.
SAME_STATE = 1e-5
SAME_STATE_IN_64_BITS = 1e-13
CLEAR_MARGIN = 100  # A feature that varies by this many times the rounding is no noise.


def varying_features(spreads: Tensor, means: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether each feature varies by more than the last bits of its own mean.

    spreads: [..., layers, width], the standard deviations; means: [layers, width].
    """
    last_bits = max(_same_state(dtype) / 10, torch.finfo(dtype).eps / 8)
    return spreads > last_bits * means.abs()


def varying_layers(spreads: Tensor, means: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether each layer varies as a whole, or clearly in any one feature: [layers].

    spreads, the standard deviations, and means: [layers, width].
    """
    same_state = _same_state(dtype)
    last_bit = torch.finfo(dtype).eps
    # The typical size is the median, since a few huge features would hide what the others show.
    typical = means.abs().median(1).values
    rounding = torch.maximum(same_state * _root_mean_square(means), last_bit / 2 * typical)
    as_a_whole = _root_mean_square(spreads) > rounding
    sizes = torch.maximum(means.abs(), typical[:, None])
    in_one_feature = (spreads > max(CLEAR_MARGIN * same_state, 8 * last_bit) * sizes).any(1)
    return as_a_whole | in_one_feature


def _same_state(dtype: torch.dtype) -> float:
    return SAME_STATE_IN_64_BITS if dtype == torch.float64 else SAME_STATE


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean(1).sqrt()
