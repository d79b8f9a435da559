"""A metric by layer, with its resamples: its tests, its concept depth and its rise."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from cd_lightning.analysis.depths import central
from cd_lightning.analysis.points import Place, Rise, ScorePoint
from cd_lightning.analysis.significance import ALPHA, Array, Flags, Units
from cd_lightning.analysis.steady import halfway_layer, rise_beyond_noise, rise_of, steady_curve

ABSENT = -1


@dataclass(frozen=True)
class MetricCurve:
    """values: [layers]; draws: [resamples, layers]. Both are NaN where the metric is undefined.

    Attributes:
        least_error: The standard error at chance, below which none is trusted.
        step: What one row adds to a metric that counts rows, for a continuity correction.
    """

    name: str
    values: Array
    draws: Array
    units: Units
    chance: float
    least_error: float | Array = 0.0
    step: float = 0.0

    @property
    def peak(self) -> int:
        return int(np.nan_to_num(self.values, nan=-np.inf).argmax())

    def above_chance(self) -> Flags:
        """[layers]: by a one-sided test, corrected for the number of layers."""
        return self._passes(self.values - self.chance, self._variance)

    def below_chance(self) -> Flags:
        return self._passes(self.chance - self.values, self._variance)

    def beats(self, other: "MetricCurve") -> Flags:
        """[layers]: significantly above chance, and in a paired test above `other`.

        `other` has one layer, and the same resamples.
        """
        return self._exceeds(other.values, other.draws) & self.above_chance()

    def first_to_beat(self, other: "MetricCurve") -> Place | None:
        layers = np.flatnonzero(self.beats(other)).tolist()
        return Place(layers[0], layers[0] / len(self.values)) if layers else None

    def most_gain_over(self, other: "MetricCurve") -> float:
        """The upper end of the paired 95% interval of the peak's score minus `other`'s."""
        gains = self.draws[:, [self.peak]] - other.draws
        # As Agresti and Min (2005) adjust it, so that a few rows that all agree prove nothing.
        variance = _variance(gains)[0] + 1 / (len(self.units) + 2) ** 2
        gain = self.values[self.peak] - other.values[0]
        return float(gain + NormalDist().inv_cdf(1 - ALPHA) * np.sqrt(variance))

    def concept_depth(self) -> ScorePoint | None:
        """Where the steady curve is halfway from chance to the peak, if that is above chance."""
        layer = int(self._halfway(self.values[None])[0])
        if layer == ABSENT:
            return None
        found = self.resampled_layers
        low, high = central(found[found != ABSENT].tolist() or [layer], around=layer)
        place = (layer, layer / len(self.values), float(self.values[layer]))
        return ScorePoint(*place, [int(low), int(high)], self.share())

    def rise(self) -> Rise | None:
        """Where the steady curve rises, if its peak is above chance."""
        if not self.above_chance()[self.peak]:
            return None
        return rise_of(steady_curve(self._filled(self.values)))

    def significant_rise(self) -> Rise | None:
        """The part of the rise that stands out from noise, if the peak beats the first layer."""
        beats_first = self._exceeds(self.values[:1], self.draws[:, :1]) & self.above_chance()
        if not beats_first[self.peak]:
            return None
        return rise_beyond_noise(self._filled(self.values), np.sqrt(self._variance))

    @cached_property
    def resampled_layers(self) -> NDArray[np.int64]:
        """The concept depth's layer in each resample, or `ABSENT`."""
        return self._halfway(self.draws)

    def share(self) -> float:
        """Of the resamples that have a concept depth."""
        return float(np.mean(self.resampled_layers != ABSENT))

    def _halfway(self, curves: Array) -> NDArray[np.int64]:
        excess = np.nan_to_num(curves - self.chance, nan=-np.inf)
        peaks = excess.argmax(1)[:, None]
        exists = np.take_along_axis(self._passes(excess, self._variance), peaks, 1)[:, 0]
        layers = np.full(len(curves), ABSENT)
        for at in np.flatnonzero(exists):
            layers[at] = halfway_layer(steady_curve(self._filled(curves[at])), self.chance)
        return layers

    def _filled(self, scores: Array) -> Array:
        return np.where(np.isnan(scores), self.chance, scores)

    def _exceeds(self, values: Array, draws: Array) -> Flags:
        """[layers]: by a paired test, above one score and its resamples."""
        return self._passes(self.values - values, _variance(self.draws - draws), 0)

    @cached_property
    def _variance(self) -> Array:
        return _variance(self.draws)

    def _passes(self, excess: Array, variance: Array, least: float | None = None) -> Flags:
        """A z-test with the variance taken around 0, so that a few groups that agree prove nothing.

        Where the groups are too many for all to agree by luck, Student's t-test is enough.
        """
        from scipy.stats import t  # Slow to import.

        shares = self.units.sizes / self.units.sizes.sum()
        alpha = ALPHA / len(self.values)
        count = 1 / (shares @ shares)
        z = NormalDist().inv_cdf(1 - alpha)
        needed = z * np.sqrt(variance + excess**2 / count)
        if 0.5**count <= 2 * alpha:
            by_t = t.isf(alpha, count - 1) * np.sqrt(variance * count / (count - 1))
            needed = np.minimum(needed, by_t)
        needed = np.maximum(needed, z * (self.least_error if least is None else least))
        return np.asarray((excess > 0) & (excess - self.step / 2 >= needed))


def _variance(draws: Array) -> Array:
    return np.asarray(np.ma.masked_invalid(draws).var(0).filled(np.inf))
