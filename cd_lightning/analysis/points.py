"""The five points of a concept-depth curve."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields

JUMP_RATE = 1.1
CONVERGE_BAND = 0.03
COMPREHENSION = 0.4  # Of the way from chance to 1, which for two labels is the paper's 0.7.
SATURATION = 0.97
# Accuracies are ratios of counts, so they do land on a threshold: 0.55 / 0.5 is exactly 1.1.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Point:
    """A layer, counted from 0, its depth (layer / number of layers) and its accuracy."""

    layer: int
    depth: float
    accuracy: float


@dataclass(frozen=True)
class Points:
    """`None` is a point that the curve does not have."""

    jump: Point | None
    converge: Point | None
    peak: Point | None
    comprehension: Point | None
    saturation: Point | None

    def named(self) -> list[tuple[str, Point | None]]:
        return [(field.name, getattr(self, field.name)) for field in fields(self)]

    def at(self, layer: int) -> list[str]:
        """The names of the points that lie at `layer`."""
        return [name for name, point in self.named() if point and point.layer == layer]


def depth_points(
    accuracy: Sequence[float], blind_layers: Collection[int] = (), classes: int = 2
) -> Points:
    """Jump and converge are definitions 2 and 3 of Jin et al. 2025.

    A rise from one of `blind_layers`, whose states say nothing of the prompt, is no jump.
    """
    layers = range(len(accuracy))
    rates = {i: accuracy[i] / accuracy[i - 1] for i in layers[1:] if accuracy[i - 1] > 0}

    def first(candidates: Iterable[int]) -> Point | None:
        return next((Point(i, i / len(accuracy), accuracy[i]) for i in candidates), None)

    def first_to_reach(level: float) -> Point | None:
        return first(i for i in layers if _reaches(accuracy[i], level))

    return Points(
        jump=first(i for i in rates if _reaches(rates[i], JUMP_RATE) and i - 1 not in blind_layers),
        converge=first(
            i for i in reversed(rates) if not _reaches(abs(rates[i] - 1), CONVERGE_BAND)
        ),
        peak=first_to_reach(max(accuracy)),
        comprehension=first_to_reach(1 / classes + COMPREHENSION * (1 - 1 / classes)),
        saturation=first_to_reach(SATURATION * max(accuracy)),
    )


def _reaches(value: float, threshold: float) -> bool:
    return value >= threshold - _ROUNDING
