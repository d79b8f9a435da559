"""Resamples of the test rows, from which every interval and every test is made.

Rows that share a group or a prompt are one *unit*. Only units count as independent, so a resample
draws whole units.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cd_lightning.stats.arrays import Array, Flags, Integers

RESAMPLES = 1000
WEIGHTS_AT_ONCE = 2**21  # Rows × resamples, which bounds the memory.
# In cross-validation, two rows of different folds each help to train the probe that scores the
# other. So their luck counts twice, which resamples of the finished scores cannot see.
FOLDS_VARIANCE = 2.0

Statistic = Callable[[Array], Mapping[str, Array]]
"""From the rows' weights, [rows, draws], to named results: each [draws, ...]."""


class Units:
    """The sets of test rows that count as independent. `numbers` gives each row's set."""

    def __init__(self, numbers: Integers) -> None:
        _, self.of_row, counts = np.unique(numbers, return_inverse=True, return_counts=True)
        self.sizes = counts.astype(float)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def n_rows(self) -> int:
        return len(self.of_row)

    @property
    def effective_count(self) -> float:
        """How many units of one size would say as much as these (Kish's effective sample size)."""
        shares = self.sizes / self.n_rows
        return float(1 / (shares @ shares))

    def sums(self, values: Flags | Array) -> Array:
        """Adds up each unit's rows: [any, rows] -> [any, units]."""
        return np.array([np.bincount(self.of_row, each, len(self)) for each in values])

    def row_weights(self, seed: int) -> Iterator[Array]:
        """How often each row occurs in each resample: [rows, draws], a few draws at a time."""
        generator = np.random.RandomState(seed)
        at_once = max(1, WEIGHTS_AT_ONCE // self.n_rows)
        for start in range(0, RESAMPLES, at_once):
            count = min(at_once, RESAMPLES - start)
            drawn = generator.randint(len(self), size=(count, len(self)))
            cells = drawn * count + np.arange(count)[:, None]
            by_unit = np.bincount(cells.ravel(), minlength=drawn.size).reshape(len(self), count)
            yield by_unit.astype(float)[self.of_row]


@dataclass(frozen=True, eq=False)
class Resamples:
    """A curve's values in each resample, with what its tests need besides.

    Attributes:
        draws: [resamples, layers].
        least_error: The standard error of a random guesser. A test against chance never assumes a
            smaller one, so a few rows that all agree cannot look certain.
        step: What one row adds to a score that counts rows, for a continuity correction.
        variance_factor: What a test or a score's interval multiplies the variance by.
    """

    draws: Array
    units: Units
    least_error: float | Array = 0.0
    step: float = 0.0
    variance_factor: float = 1.0

    @cached_property
    def variance(self) -> Array:
        return variance_of(self.draws)

    def widened(self, values: Array) -> Array:
        """The draws, moved away from the observed `values` as `variance_factor` asks."""
        deviations = np.nan_to_num(self.draws - values)
        return np.asarray(self.draws + (self.variance_factor**0.5 - 1) * deviations)


def observed(statistic: Statistic, rows: int) -> dict[str, Array]:
    """A statistic of the rows as they are."""
    return {name: each[0] for name, each in statistic(np.ones((rows, 1))).items()}


def resampled(statistic: Statistic, units: Units, seed: int) -> dict[str, Array]:
    """A statistic in every resample: each [resamples, ...]. One seed gives the same resamples."""
    parts = [statistic(weights) for weights in units.row_weights(seed)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def variance_of(draws: Array) -> Array:
    """Each layer's variance over the draws that define it, or infinity if none does."""
    return np.asarray(np.ma.masked_invalid(draws).var(0).filled(np.inf))


def central(values: Sequence[float] | Array, around: float) -> list[float]:
    """The middle 95% of `values`, with ends that occurred, and widened to hold `around`."""
    ordered = np.sort(values)  # A tenth of the time of two calls of np.quantile.
    last = len(ordered) - 1
    low = ordered[math.floor(0.025 * last)]
    high = ordered[math.ceil(0.975 * last)]
    return [float(min(low, around)), float(max(high, around))]


def layer_interval(found: Sequence[int], layer: int) -> list[int]:
    """The 95% interval of a point at `layer`, from the layers that the resamples `found`."""
    low, high = central(found or [layer], around=layer)
    return [int(low), int(high)]
