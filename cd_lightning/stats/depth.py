"""A curve's headline: its concept depth, its rise, and where it first beats a baseline.

The first two are read from the steady curve. That is the nearest curve that never falls (isotonic
regression), over the layers up to the peak. So a bump that fades counts only as much as it lasts.
"""

import numpy as np

from cd_lightning.stats.arrays import Array
from cd_lightning.stats.bootstrap import layer_interval
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.points import Place, Rise, ScorePoint, reaches
from cd_lightning.stats.significance import above_chance, above_layer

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


def concept_depth(curve: Curve) -> ScorePoint | None:
    """Where the steady curve is halfway from chance to the peak, if the peak is above chance."""
    (layer,) = _halfway_layers(curve, curve.array[None])
    if layer is None:
        return None
    in_resamples = resampled_depths(curve)
    found = [each for each in in_resamples if each is not None]
    return ScorePoint(
        layer=layer,
        depth=layer / len(curve),
        score=float(curve.array[layer]),
        interval=layer_interval(found, layer),
        share=len(found) / len(in_resamples),
    )


def resampled_depths(curve: Curve) -> list[int | None]:
    """The concept depth's layer in each resample, or None where the resample has none."""
    return _halfway_layers(curve, curve.bootstrap.draws)


def share_with_depth(curve: Curve) -> float:
    """The share of the resamples that have a concept depth."""
    return float(_peaks_above_chance(curve, curve.bootstrap.draws).mean())


def rise(curve: Curve) -> Rise | None:
    """Where the steady curve rises, if the peak is above chance."""
    if not above_chance(curve)[curve.peak or 0]:
        return None
    return rise_of(steady_curve(_filled(curve.array, curve)))


def significant_rise(curve: Curve) -> Rise | None:
    """The part of the rise that stands out from noise, if the peak beats the first layer."""
    if not above_layer(curve, curve, 0)[curve.peak or 0]:
        return None
    return rise_beyond_noise(_filled(curve.array, curve), np.sqrt(curve.bootstrap.variance))


def steepest_share(curve: Curve, layers: int) -> float:
    """The largest share of its rise above chance that the steady curve makes in so many layers."""
    steady = steady_curve(_filled(curve.array, curve)).clip(min=curve.level)
    height = steady[-1] - steady[0]
    before = np.concatenate([np.full(layers, steady[0]), steady])[: len(steady)]
    return float((steady - before).max() / height) if height else 0.0


def first_to_beat(curve: Curve, baseline: Curve) -> Place | None:
    """The first layer that is significantly above both a baseline and chance."""
    layers = np.flatnonzero(above_layer(curve, baseline)).tolist()
    return Place(layers[0], layers[0] / len(curve)) if layers else None


def _halfway_layers(curve: Curve, values: Array) -> list[int | None]:
    """Each draw's concept depth as a layer, or None if it has none. values: [draws, layers]."""
    layers: list[int | None] = [None] * len(values)
    for at in np.flatnonzero(_peaks_above_chance(curve, values)):
        layers[at] = halfway_layer(steady_curve(_filled(values[at], curve)), curve.level)
    return layers


def _peaks_above_chance(curve: Curve, values: Array) -> Array:
    """Whether each draw's peak is significantly above chance: [draws, layers] -> [draws]."""
    peaks = np.nan_to_num(values, nan=-np.inf).argmax(1)
    return np.asarray(above_chance(curve, values)[np.arange(len(values)), peaks])


def _filled(values: Array, curve: Curve) -> Array:
    """The values, with chance where they are undefined."""
    return np.where(np.isnan(values), curve.level, values)
