"""A curve's headline: its concept depth, its rise, and where it first beats a baseline."""

import numpy as np

from cd_lightning.analysis.arrays import Array
from cd_lightning.analysis.bootstrap import layer_interval
from cd_lightning.analysis.curve import Curve
from cd_lightning.analysis.points import Place, Rise, ScorePoint
from cd_lightning.analysis.significance import above_chance, above_layer
from cd_lightning.analysis.steady import halfway_layer, rise_beyond_noise, rise_of, steady_curve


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
