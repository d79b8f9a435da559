"""One-sided tests on the test rows, corrected for the number of layers.

Rows that belong together are one unit, and each test treats only the units as independent. Every
function takes `weights`, [draws, units]: ones for the rows as they are, or a resample's counts.
"""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.025  # One side of 5%, as in the intervals.
RESAMPLES = 1000
Array = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Units:
    """The sets of test rows that count as independent. `numbers` gives each row's set."""

    def __init__(self, numbers: NDArray[np.int64]) -> None:
        _, self.of_row, counts = np.unique(numbers, return_inverse=True, return_counts=True)
        self.sizes = counts.astype(float)
        self.unit_weights = np.ones((1, len(counts)))

    def __len__(self) -> int:
        return len(self.sizes)

    def sums(self, values: Flags | Array) -> Array:
        """[layers, rows] -> [layers, units]."""
        return np.array([np.bincount(self.of_row, each, len(self)) for each in values])

    def resamples(self, seed: int) -> Iterator[Array]:
        """The bootstrap's weights, a few draws at a time."""
        generator = np.random.RandomState(seed)
        at_once = max(1, 2**21 // len(self.of_row))
        for start in range(0, RESAMPLES, at_once):
            draws = generator.randint(len(self), size=(min(at_once, RESAMPLES - start), len(self)))
            yield np.array([np.bincount(each, minlength=len(self)) for each in draws], dtype=float)


def exceeds(hits: Array, units: Units, level: float, weights: Array) -> Flags:
    """[draws, layers]: whether accuracy is significantly above `level`. hits: [layers, units]."""
    excess = hits - level * units.sizes
    # Never less than for independent rows, or a few right answers would pass for certainty.
    least = (weights @ units.sizes)[:, None] * level * (1 - level)
    return _passes(weights @ excess.T - 0.5, np.maximum(weights @ excess.T**2, least))


def falls_short(hits: Array, units: Units, level: float, weights: Array) -> Flags:
    return exceeds(units.sizes - hits, units, 1 - level, weights)


def beats(hits: Array, others: Array, weights: Array) -> Flags:
    """[draws, layers]: McNemar's paired test, on whole units. Both are [layers, units]."""
    gains = hits - others
    return _passes(weights @ gains.T - 1, weights @ gains.T**2)


def _passes(total: Array, variance: Array) -> Flags:
    tests = max(1, total.shape[1])
    return (total > 0) & (total >= NormalDist().inv_cdf(1 - ALPHA / tests) * np.sqrt(variance))
