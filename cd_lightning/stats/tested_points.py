"""The points of an accuracy curve with those that need tests, and how resampling moves them."""

from collections.abc import Collection
from dataclasses import replace

from cd_lightning.stats.arrays import Array
from cd_lightning.stats.bootstrap import layer_interval
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.points import Point, Points, depth_points, jump_layers
from cd_lightning.stats.significance import above_chance, above_previous_layer


def points_with_tests(
    accuracy: Curve, values: Array, classes: int = 2, constant: Collection[int] = ()
) -> list[Points]:
    """The paper's points, `significant_jump` and `onset`, for each row of `values`.

    values: [draws, layers], which are the curve's own or those of its resamples. `constant` are the
    layers at which every prompt has the same state.
    """
    is_above = above_chance(accuracy, values).tolist()
    rises = above_previous_layer(accuracy, values).tolist()
    found = []
    for own, own_above, own_rises in zip(values.tolist(), is_above, rises, strict=True):
        points = depth_points(own, constant, classes)
        jumps = (at for at in jump_layers(own, constant) if own_above[at] and own_rises[at - 1])
        jump = Point.on(own, next(jumps, None))
        onset = Point.on(own, _onset(points, own_above))
        found.append(replace(points, significant_jump=jump, onset=onset))
    return found


def with_intervals(observed: Points, resampled: list[Points]) -> tuple[Points, dict[str, float]]:
    """The points with their intervals, and by name the share of the resamples that have each."""
    points = {}
    shares = {}
    for name, point in observed.named():
        in_resamples = (getattr(each, name) for each in resampled)
        layers = [each.layer for each in in_resamples if each is not None]
        shares[name] = len(layers) / len(resampled)
        if point is not None:
            point = replace(point, interval=layer_interval(layers, point.layer), share=shares[name])
        points[name] = point
    return Points(**points), shares


def _onset(points: Points, is_above_chance: list[bool]) -> int | None:
    """The first of the unbroken run of layers above chance that holds the peak."""
    assert points.peak is not None
    onset = None
    for layer in range(points.peak.layer, -1, -1):
        if not is_above_chance[layer]:
            break
        onset = layer
    return onset
