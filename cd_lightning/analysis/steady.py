"""The steady curve, from which the concept depth and the rise are read.

It is the nearest curve that never falls (isotonic regression), over the layers up to the peak. So
a bump that fades again counts only as much as it lasts.
"""

import numpy as np

from cd_lightning.analysis.arrays import Array
from cd_lightning.analysis.points import Rise, reaches

# Shares of the way from the steady curve's first value to its last.
RISE_START = 0.1
RISE_END = 0.9
_ROUNDING = 1e-12


def steady_curve(scores: Array) -> Array:
    """The steady curve of `scores`: [layers] -> [layers up to the first with the highest score]."""
    from scipy.optimize import isotonic_regression  # Slow to import.

    return np.asarray(isotonic_regression(scores[: scores.argmax() + 1]).x)


def halfway_layer(steady: Array, chance: float) -> int:
    """The first layer at which the steady curve is halfway from chance to the peak."""
    return _first_to_reach(steady, (chance + steady[-1]) / 2)


def rise_of(steady: Array) -> Rise:
    height = steady[-1] - steady[0]
    return Rise(
        start=_first_to_reach(steady, steady[0] + RISE_START * height),
        end=_first_to_reach(steady, steady[0] + RISE_END * height),
    )


def rise_beyond_noise(scores: Array, errors: Array) -> Rise:
    """The rise, less what noise adds at its ends. `errors` are the layers' standard errors.

    The peak is the luckiest layer of a plateau, so even a step seems to go on rising long after
    it. Here each end's level is the median of the layers that lie near it, and up to a fifth of the
    rise at each end counts as level if noise could explain it.
    """
    steady = steady_curve(scores)
    noise = 2 * errors[[0, len(steady) - 1]]
    near = np.minimum(2 * noise, (steady[-1] - steady[0]) / 2)
    before = scores[: len(steady)]
    low = np.median(before[before <= steady[0] + near[0] + _ROUNDING])
    high = np.median(scores[scores >= steady[-1] - near[1] - _ROUNDING])
    margins = noise.clip(RISE_START * (high - low), 2 * RISE_START * (high - low))
    start = _first_to_reach(steady, low + margins[0])
    return Rise(start, max(start, _first_to_reach(steady, high - margins[1])))


def _first_to_reach(steady: Array, level: float) -> int:
    return int(np.argmax(reaches(steady, level)))  # type: ignore[arg-type]
