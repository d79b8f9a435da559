"""A metric by layer, with its resamples: its tests against chance, and its concept depth."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from cd_lightning.analysis.depths import central
from cd_lightning.analysis.points import ScorePoint, reaches
from cd_lightning.analysis.significance import ALPHA, Array, Flags, Units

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
        """[layers]: by the same test, paired. `other` has one layer, and the same resamples."""
        return self._passes(self.values - other.values, _variance(self.draws - other.draws), 0)

    def concept_depth(self) -> ScorePoint | None:
        """The first layer that is halfway from chance to the peak, if that is above chance."""
        layer, found = int(self._halfway(self.values[None])[0]), self.resampled_layers()
        if layer == ABSENT:
            return None
        low, high = central(found[found != ABSENT].tolist() or [layer], around=layer)
        place = (layer, layer / len(self.values), float(self.values[layer]))
        return ScorePoint(*place, [int(low), int(high)], self.share())

    def resampled_layers(self) -> NDArray[np.int64]:
        """The concept depth's layer in each resample, or `ABSENT`."""
        return self._halfway(self.draws)

    def share(self) -> float:
        """Of the resamples that have a concept depth."""
        return float(np.mean(self.resampled_layers() != ABSENT))

    def _halfway(self, curves: Array) -> NDArray[np.int64]:
        excess = np.nan_to_num(curves - self.chance, nan=-np.inf)
        peaks = excess.argmax(1)[:, None]
        exists = np.take_along_axis(self._passes(excess, self._variance), peaks, 1)[:, 0]
        is_halfway = reaches(excess, np.take_along_axis(excess, peaks, 1) / 2)  # type: ignore[arg-type]
        return np.where(exists, np.argmax(is_halfway, 1), ABSENT)

    @cached_property
    def _variance(self) -> Array:
        return _variance(self.draws)

    def _passes(self, excess: Array, variance: Array, least: float | None = None) -> Flags:
        """A z-test with the variance taken around 0, so that a few groups that agree prove nothing.

        Where the groups are too many for all to agree by luck, Student's t-test is enough.
        """
        from scipy.stats import t  # Slow to import.

        shares, alpha = self.units.sizes / self.units.sizes.sum(), ALPHA / len(self.values)
        count, z = 1 / (shares @ shares), NormalDist().inv_cdf(1 - alpha)
        needed = z * np.sqrt(variance + excess**2 / count)
        if 0.5**count <= 2 * alpha:
            by_t = t.isf(alpha, count - 1) * np.sqrt(variance * count / (count - 1))
            needed = np.minimum(needed, by_t)
        needed = np.maximum(needed, z * (self.least_error if least is None else least))
        return np.asarray((excess > 0) & (excess - self.step / 2 >= needed))


def _variance(draws: Array) -> Array:
    return np.asarray(np.ma.masked_invalid(draws).var(0).filled(np.inf))
