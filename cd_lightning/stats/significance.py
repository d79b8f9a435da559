"""The tests of significance, which are all one test on a curve's resamples.

Each is one-sided at 2.5%, divided by the number of layers that it tries. A function that takes
`values`, [..., layers], tests those in place of the curve's own, so that a point which rests on a
test can be found again in each resample.
"""

from statistics import NormalDist

import numpy as np

from cd_lightning.stats.arrays import Array, Flags, Integers
from cd_lightning.stats.bootstrap import RESAMPLES, Resamples, Units, variance_of
from cd_lightning.stats.curve import Curve

ALPHA = 0.025  # One side of 5%, as in the intervals.


def above_chance(curve: Curve, values: Array | None = None) -> Flags:
    """Whether each layer is significantly above the curve's chance level."""
    values = curve.array if values is None else values
    own = curve.bootstrap
    return is_significant(values - curve.level, own.variance, own, own.least_error)


def below_chance(curve: Curve) -> Flags:
    """Whether each layer is significantly below the curve's chance level."""
    own = curve.bootstrap
    return is_significant(curve.level - curve.array, own.variance, own, own.least_error)


def above_layer(curve: Curve, other: Curve, layer: int | Integers = 0) -> Flags:
    """Whether each layer is above chance, and in a paired test above one layer of `other`.

    Both curves must have the same resamples. A baseline is a curve of one layer. An array names
    a `layer` of `other` for each of the curve's own.
    """
    gains = curve.array - other.array[layer]
    variance = variance_of(curve.bootstrap.draws - other.bootstrap.draws[:, np.atleast_1d(layer)])
    return is_significant(gains, variance, curve.bootstrap) & above_chance(curve)


def above_previous_layer(curve: Curve, values: Array) -> Flags:
    """Whether each layer from 1 on is above the one before it, in a paired test."""
    variance = variance_of(np.diff(curve.bootstrap.draws))
    return is_significant(np.diff(values), variance, curve.bootstrap)


def most_gain_over(curve: Curve, baseline: Curve) -> float:
    """The upper end of the paired 95% interval of the peak's score minus a baseline's."""
    peak = curve.peak or 0
    gains = curve.bootstrap.draws[:, [peak]] - baseline.bootstrap.draws
    # As Agresti and Min (2005) adjust it, so that a few rows that all agree prove nothing.
    variance = curve.bootstrap.variance_factor * variance_of(gains)[0]
    variance += 1 / (len(curve.bootstrap.units) + 2) ** 2
    gain = curve.array[peak] - baseline.array[0]
    return float(gain + NormalDist().inv_cdf(1 - ALPHA) * np.sqrt(variance))


def outside_joint_band(values: Array, units: Units, seed: int) -> Flags:
    """Whether each cell's mean lies outside a 95% band around 0 that holds for all cells at once.

    values: [rows, cells] -> [cells]. The band is max-t (Westfall and Young 1993). Each unit's
    values get a random sign, which is as likely as the true one where there is no effect. In 95% of
    such draws, no cell's t is outside the band.
    """
    sums = units.sums(values.T)
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    scaled = sums / np.where(lengths > 0, lengths, 1)  # The size of a row's total rises with its t.
    generator = np.random.RandomState(seed)
    signs = generator.choice([-1.0, 1.0], size=(RESAMPLES, len(units)))
    furthest = np.abs(signs @ scaled.T).max(axis=1)
    edge = np.quantile(furthest, 1 - 2 * ALPHA, method="higher")
    return np.asarray(np.abs(scaled.sum(axis=1)) > edge + 1e-9)  # A tie is inside.


def is_significant(
    excess: Array, variance: Array, resamples: Resamples, least_error: float | Array = 0.0
) -> Flags:
    """Whether each `excess`, [..., layers], is significantly above 0. variance: [layers].

    It is a z-test with the variance taken around 0, so that a few units that agree prove nothing.
    Where the units are too many for all to agree by luck, Student's t-test is enough.
    """
    from scipy.special import stdtrit  # Slow to import.

    effective_units = resamples.units.effective_count
    variance = variance * resamples.variance_factor
    alpha = ALPHA / max(1, excess.shape[-1])
    z = NormalDist().inv_cdf(1 - alpha)
    needed = z * np.sqrt(variance + excess**2 / effective_units)
    if 0.5**effective_units <= 2 * alpha:
        freedom = effective_units - 1
        by_t = -stdtrit(freedom, alpha) * np.sqrt(variance * effective_units / freedom)
        needed = np.minimum(needed, by_t)
    needed = np.maximum(needed, z * least_error * resamples.variance_factor**0.5)
    return np.asarray((excess > 0) & (excess - resamples.step / 2 >= needed))
