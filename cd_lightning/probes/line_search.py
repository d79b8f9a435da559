"""The best step length along a direction, for many probes at once."""

from collections.abc import Callable

import torch
from torch import Tensor

STEPS = 40
FLAT = 0.01  # A search ends once the slope is down to this share of its first.
PARABOLA = 0.25  # Or once the curvature is within this share of its mean along the way.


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
    for _ in range(STEPS):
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
