"""The points of a concept-depth curve."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

JUMP_RATE = 1.1
CONVERGE_BAND = 0.03
COMPREHENSION = 0.4  # Of the way from chance to 1, which for two labels is the paper's 0.7.
SATURATION = 0.97
TESTED_POINTS = ("significant_jump", "onset")  # These need resamples of the rows.
# Accuracies are ratios of counts, so they do land on a threshold: 0.55 / 0.5 is exactly 1.1.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Point:
    """A layer, counted from 0, its depth (layer / number of layers) and its accuracy.

    It exists in a `share` of the resamples, and in 95% of those it is within `interval`, in layers.
    """

    layer: int
    depth: float
    accuracy: float | None  # None in regression.
    interval: list[int] | None = None
    share: float | None = None

    @staticmethod
    def on(accuracy: Sequence[float], layer: int | None) -> "Point | None":
        return None if layer is None else Point(layer, layer / len(accuracy), accuracy[layer])


@dataclass(frozen=True)
class ScorePoint:
    """Like `Point`, but on the curve of the run's metric, whose value there is `score`."""

    layer: int
    depth: float
    score: float
    interval: list[int] | None = None
    share: float | None = None


@dataclass(frozen=True)
class Place:
    """A layer, counted from 0, and its depth."""

    layer: int
    depth: float


@dataclass(frozen=True)
class Rise:
    """The first layers at which the steady curve has made a tenth, and nine tenths, of its rise."""

    start: int
    end: int

    @property
    def layers(self) -> int:
        """How many layers the rise takes. A step takes one."""
        return self.end - self.start + 1


@dataclass(frozen=True)
class Points:
    """A curve's points. None is one that it does not have."""

    jump: Point | None = None
    converge: Point | None = None
    peak: Point | None = None
    comprehension: Point | None = None
    saturation: Point | None = None
    significant_jump: Point | None = None
    onset: Point | None = None

    def named(self) -> list[tuple[str, Point | None]]:
        return list(vars(self).items())

    def at(self, layer: int) -> list[str]:
        """The names of the points that lie at `layer`."""
        return [name for name, point in self.named() if point and point.layer == layer]


def depth_points(
    accuracy: Sequence[float], constant: Collection[int] = (), classes: int = 2
) -> Points:
    """The five points that follow from the accuracies alone.

    Jump and converge are definitions 2 and 3 of Jin et al. 2025.
    """
    layers = range(len(accuracy))
    rates = _rates(accuracy)

    def first(candidates: Iterable[int]) -> Point | None:
        return Point.on(accuracy, next(iter(candidates), None))

    def first_to_reach(level: float) -> Point | None:
        return first(i for i in layers if reaches(accuracy[i], level))

    return Points(
        jump=first(jump_layers(accuracy, constant)),
        converge=first(i for i in reversed(rates) if not reaches(abs(rates[i] - 1), CONVERGE_BAND)),
        peak=first_to_reach(max(accuracy)),
        comprehension=first_to_reach(success_level(1 / classes)),
        saturation=first_to_reach(SATURATION * max(accuracy)),
    )


def jump_layers(accuracy: Sequence[float], constant: Collection[int]) -> list[int]:
    """The layers at which accuracy jumps. A rise from a `constant` layer is no jump."""
    rates = _rates(accuracy)
    return [i for i in rates if reaches(rates[i], JUMP_RATE) and i - 1 not in constant]


def constant_layers(state_scale: Sequence[float]) -> list[int]:
    """The layers at which every prompt has the same state."""
    return [layer for layer, scale in enumerate(state_scale) if scale == 0]


def _rates(accuracy: Sequence[float]) -> dict[int, float]:
    return {
        i: accuracy[i] / accuracy[i - 1] for i in range(1, len(accuracy)) if accuracy[i - 1] > 0
    }


def reaches(value: float, threshold: float) -> bool:
    return value >= threshold - _ROUNDING


def meaningless(points: Points, classes: int, guessing: float) -> list[str]:
    """The points whose threshold is reached by `guessing`: the commonest label's accuracy."""
    if points.peak is None or points.peak.accuracy is None:
        return []
    levels = {
        "peak": points.peak.accuracy,
        "comprehension": success_level(1 / classes),
        "saturation": SATURATION * points.peak.accuracy,
    }
    return [name for name in levels if getattr(points, name) and reaches(guessing, levels[name])]


def success_level(chance: float) -> float:
    """The score from which a probe counts as successful: for two labels, the paper's 0.7."""
    return chance + COMPREHENSION * (1 - chance)
