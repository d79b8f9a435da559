"""A curve's points, the paper's and the tested ones, and how they move when rows are resampled."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from cd_lightning.analysis.points import Point, Points, depth_points, jump_layers
from cd_lightning.analysis.significance import Array, Flags, Units, beats, exceeds


class PointFinder:
    """Finds a curve's points, on the test rows as they are and on resamples of them.

    correct: [layers, rows]. `chance` is the score that no answer which ignores the prompt can beat.
    """

    def __init__(
        self,
        correct: Flags,
        chance: float,
        units: Units,
        classes: int = 2,
        constant_layers: Collection[int] = (),
    ) -> None:
        self.units, self.hits = units, units.sums(correct)
        self.chance = chance
        self._classes, self._constant = classes, constant_layers
        (self.observed,) = self.points(units.unit_weights)

    def points(self, weights: Array) -> list[Points]:
        """The points under each draw of weights: [draws, units]."""
        curves = weights @ self.hits.T / (weights @ self.units.sizes)[:, None]
        above = exceeds(self.hits, self.units, self.chance, weights)
        rises = beats(self.hits[1:], self.hits[:-1], weights)
        return list(map(self._of_curve, curves.tolist(), above.tolist(), rises.tolist()))

    def resampled(self, seed: int) -> list[Points]:
        return [each for weights in self.units.resamples(seed) for each in self.points(weights)]

    def _of_curve(self, accuracy: list[float], above: list[bool], rises: list[bool]) -> Points:
        points = depth_points(accuracy, self._constant, self._classes)
        assert points.peak is not None
        jumps = (i for i in jump_layers(accuracy, self._constant) if above[i] and rises[i - 1])
        onset = points.peak.layer + 1
        while onset and above[onset - 1]:
            onset -= 1
        return replace(
            points,
            significant_jump=Point.on(accuracy, next(jumps, None)),
            onset=Point.on(accuracy, onset if onset <= points.peak.layer else None),
        )


def with_intervals(observed: Points, resampled: list[Points]) -> tuple[Points, dict[str, float]]:
    """The points with their intervals, and by name the share of the resamples that have each."""
    points, shares = {}, {}
    for name, point in observed.named():
        layers = [found.layer for each in resampled if (found := getattr(each, name))]
        shares[name] = len(layers) / len(resampled)
        if point is not None:
            low, high = central(layers or [point.layer], around=point.layer)
            point = replace(point, interval=[int(low), int(high)], share=shares[name])
        points[name] = point
    return Points(**points), shares


def central(values: list[int] | list[float] | Array, around: float) -> list[float]:
    """The middle 95%, between values that occurred, and wide enough to hold `around`."""
    low, high = (
        np.quantile(values, 0.025, method="lower"),
        np.quantile(values, 0.975, method="higher"),
    )
    return [float(min(low, around)), float(max(high, around))]
