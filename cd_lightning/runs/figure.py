"""A run's figure: its metric by layer, with chance, the baselines and the concept depth."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from scipy.optimize import isotonic_regression

from cd_lightning.base import style
from cd_lightning.base.style import BLUE, GREY, RED
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.config.wording import capitalized
from cd_lightning.runs.parts import Baseline
from cd_lightning.runs.record import RunRecord
from cd_lightning.stats.arrays import Array
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.points import ScorePoint

LEFT_PART = 0.55  # A point below this depth has its label on its right.
BAR_LABEL_WIDTH = 0.38  # The share of the axis that the label of the rise takes.
BAR_ROW_HEIGHT = 0.075  # As a share of the panel's height.
MARGIN_REACH = 1.35  # How far into the margin a bar's label may go, as a multiple of the axis.
LOWEST_R2 = -0.5  # R² has no floor, and one wild layer would flatten the rest.
MARGIN_LABEL_HEIGHT = 0.065  # As a share of the panel's height.
LABEL: dict[str, Any] = {
    "fontsize": style.SMALLEST,
    "textcoords": "offset points",
    "path_effects": [withStroke(linewidth=2, foreground="white")],
}


def curve_figure(result: RunRecord, axes: Axes | None = None, colour: str = BLUE) -> Figure:
    """Draws a run's curve into `axes`, or on a new figure as wide as a paper's column.

    A new figure also gets a panel for each part that shows curves. Lines are labelled in place.
    """
    if axes is not None:
        _draw_headline(axes, result, colour)
        return axes.get_figure(root=True)  # type: ignore[return-value]
    with style.house_style():
        parts = result.drawn_parts
        size = (style.COLUMN, 2.7 + 1.7 * len(parts))
        figure = style.NotebookFigure(figsize=size, layout="constrained")
        heights = [5, *(4 for _ in parts)]
        panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
        upper, *lower = panels[:, 0]
        _draw_headline(upper, result, colour)
        for part, panel in zip(parts, lower, strict=True):
            part.draw(panel, result)
            layer_axis(panel, result.n_layers)
        for panel in panels[:-1, 0]:
            panel.set_xlabel("")
        return figure


def _draw_headline(axes: Axes, result: RunRecord, colour: str) -> None:
    metric = capitalized(result.metric_words)
    draw_curve(axes, result.headline, colour, metric)
    levels = baseline_levels(result)
    floor = min([axes.get_ylim()[0], *(level - 0.09 for level in levels.values())])
    axes.set_ylim(max(floor, LOWEST_R2), 1.02)
    has_margin = bool(levels.keys() - {"chance", "bag of words"})
    bars = layer_bars(result, "from" if has_margin else "from layer")  # The axis is then narrower.
    _draw_bars(axes, bars, result.n_layers * (MARGIN_REACH if has_margin else 1), colour)
    if has_margin:
        _draw_levels_with_margin(axes, levels, result.baseline_kinds)
    else:
        draw_levels(axes, levels, result.headline.values)
    if point := result.concept_depth:
        height = _label_height(result, point, list(levels.values()))
        mark_point(axes, point, "concept depth", result.n_layers, height)
    _mark_unconverged(axes, result)
    layer_axis(axes, result.n_layers)
    if (targets := len(result.settings.label_columns)) > 1:
        metric = f"Mean {result.metric_words} of {targets} targets"
    rows = f"rows, {folds} folds" if (folds := result.settings.folds) else "test rows"
    axes.set_ylabel(f"{metric} ({result.n_test:,} {rows})")
    title = result.title + variant_suffix(result)
    place: dict[str, Any] = {"x": 0, "ha": "left"} if has_margin else {}
    axes.set_title(style.folded(title, style.COLUMN_LETTERS), parse_math=False, **place)


def baseline_levels(result: RunRecord) -> dict[str, float]:
    """By their labels, chance and the baselines that have a score in the run's metric."""
    levels = {"chance": result.metric_chance, "bag of words": result.baselines["text_score"]}
    for each in _comparable_baselines(result):
        levels[each.label] = result.baselines.get(f"{each.name}_score", result.baselines[each.name])
    return {name: level for name, level in levels.items() if level is not None}


def _comparable_baselines(result: RunRecord) -> list[Baseline]:
    """The further baselines that are scored in the metric of the run's curve."""
    is_ranking = result.metric == result.task.ranking_metric
    return [each for each in result.baseline_kinds if each.is_in_metric or is_ranking]


def _draw_levels_with_margin(axes: Axes, levels: dict[str, float], kinds: list[Baseline]) -> None:
    """Draws more lines than can be labelled in place. Their labels stand apart, on the right."""
    low, high = axes.get_ylim()
    looks: dict[str, Any] = {"chance": (GREY, "-"), "bag of words": (GREY, "--")}
    looks |= {each.label: (RED if each.is_stressed else GREY, (0, each.dashes)) for each in kinds}
    ordered = sorted(levels, key=levels.__getitem__)
    gap = MARGIN_LABEL_HEIGHT * (high - low)
    steps = gap * np.arange(len(ordered))
    wanted = np.array([max(levels[name], low) for name in ordered])
    # The nearest heights that lie a label's height apart.
    heights = isotonic_regression(wanted - steps).x + steps
    for name, level, height in zip(ordered, wanted, heights, strict=True):
        colour, dashes = looks[name]
        axes.axhline(levels[name], color=colour, ls=dashes, lw=0.8, label=capitalized(name))
        across = axes.get_yaxis_transform()
        leader = {"arrowstyle": "-", "lw": 0.5, "color": colour, "relpos": (0, 0.5)}
        axes.annotate(
            name,
            (1, level),
            (1.04, height),
            xycoords=across,
            textcoords=across,
            arrowprops=leader | {"shrinkA": 0, "shrinkB": 0},
            va="center",
            color=colour,
            fontsize=style.SMALLEST,
            parse_math=False,
            annotation_clip=False,
        )


def _label_height(result: RunRecord, point: ScorePoint, levels: list[float]) -> float | None:
    """A height for the point's label that is clear of all lines. None puts it beside the dot."""
    scores = [score or 0 for score in result.headline.values]
    is_just_above_level = any(0 < point.score - level < 0.2 for level in levels)
    has_room_at_top = max(scores) < 0.78
    if is_just_above_level and has_room_at_top:
        return 1
    dip = min(scores[point.layer :][: result.n_layers // 2])
    dips_into_label = point.layer < LEFT_PART * result.n_layers and dip < point.score - 0.02
    has_room_below_dip = dip - max(levels, default=0) > 0.11
    if dips_into_label and has_room_below_dip:
        return dip - 0.015
    return None


def _mark_unconverged(axes: Axes, result: RunRecord) -> None:
    """Warns of unconverged probes in the figure itself, since it is shared without its run."""
    layers = [layer for layer, converged in enumerate(result.training.converged) if not converged]
    if layers:
        heights = style.heights([result.headline.values[layer] for layer in layers])
        axes.plot(layers, heights, "x", color="red", label="Not converged")
        axes.text(0.02, 0.98, "× not converged", color="red", va="top", transform=axes.transAxes)


def layer_bars(result: RunRecord, before_layer: str = "from layer") -> list[tuple[str, int, int]]:
    """The bars beneath the curve, each as its label, its first layer and its last.

    They mark the rise, and the first layer that beats each baseline.
    """
    bars = []
    rise = result.rise
    is_noise = result.settings.statistics and result.significance.significant_rise is None
    if rise is not None and rise.end > 0 and not is_noise:
        layers = f"layers {rise.start} to {rise.end}" if rise.layers > 1 else f"layer {rise.end}"
        bars.append((f"rise: {layers}", rise.start, rise.end))
    beaten = {"text": "bag of words"} | {
        each.name: each.bar for each in _comparable_baselines(result)
    }
    for key, name in beaten.items():
        if name and (beats := result.beats[key]):
            bars.append((f"beats {name} {before_layer} {beats.layer}", beats.layer, beats.layer))
    return bars


def _draw_bars(axes: Axes, bars: Sequence[tuple[str, int, int]], width: float, colour: str) -> None:
    """Makes room beneath the curve, and gives each bar a row there. `width` is in layers."""
    if not bars:
        return
    low, high = axes.get_ylim()
    ticks = [tick for tick in axes.get_yticks() if low <= tick <= high]
    axes.set_ylim(high - (high - low) / (1 - BAR_ROW_HEIGHT * len(bars)), high)
    axes.set_yticks(ticks)
    across = axes.get_xaxis_transform()
    for row, (words, first, last) in enumerate(reversed(bars)):
        height = BAR_ROW_HEIGHT * (row + 0.6)
        ends = [first - 0.3, last + 0.3]
        axes.plot(ends, [height] * 2, transform=across, color=colour, lw=3, solid_capstyle="butt")
        place: dict[str, Any] = {"xy": (last + 0.3, height), "xytext": (3, 0)}
        room_left = first
        room_right = width - 1 - last
        if max(room_left, room_right) < BAR_LABEL_WIDTH * width < last - first:
            # The label fits on neither side, so it goes on the bar.
            middle = ((first + last) / 2, height)
            gap = {"facecolor": "white", "linewidth": 0, "pad": 1.5}
            place = {"xy": middle, "xytext": (0, 0), "ha": "center", "bbox": gap}
        elif room_left > room_right:
            place = {"xy": (first - 0.3, height), "xytext": (-3, 0), "ha": "right"}
        axes.annotate(words, xycoords=across, va="center", color=colour, **place, **LABEL)


def draw_curve(axes: Axes, curve: Curve, colour: str, label: str) -> None:
    axes.plot(style.heights(curve.values), color=colour, linewidth=1.6, label=label, zorder=3)
    if curve.interval and any(curve.interval):
        low, high = style.edges(curve.interval)
        axes.fill_between(range(len(curve)), low, high, color=colour, alpha=0.2, linewidth=0)


def draw_levels(axes: Axes, levels: dict[str, float], curve: Sequence[float | None]) -> None:
    """Draws horizontal lines, such as chance, each with its label at the right.

    The lowest has its label beneath it. So has another, if the curve ends just above it.
    """
    end = curve[-1] or 0
    for (name, level), dashes in zip(levels.items(), ("-", "--"), strict=False):
        axes.axhline(level, color=GREY, linestyle=dashes, linewidth=0.8, label=capitalized(name))
        is_lowest = name == min(levels, key=levels.__getitem__)
        is_near_other = max(levels.values()) - min(levels.values()) < 0.06
        below = is_lowest or (0 < end - level < 0.08 and not is_near_other)
        at = (1, max(level, axes.get_ylim()[0]))
        axes.annotate(
            name,
            at,
            xytext=(-1, -2 if below else 1),
            xycoords=axes.get_yaxis_transform(),
            ha="right",
            va="top" if below else "bottom",
            color=GREY,
            **LABEL,
        )


def mark_point(
    axes: Axes,
    point: ScorePoint,
    name: str,
    layers: int,
    height: float | None = None,
    is_falling: bool = False,
) -> None:
    """Draws a dot on the curve, a bar for its interval, and a label on the side that has room."""
    low, high = point.interval or (point.layer, point.layer)
    axes.plot([low, high], [point.score] * 2, color=RED, linewidth=1.2, zorder=4)
    axes.plot(
        point.layer, point.score, "o", color=RED, mec="black", zorder=5, label=capitalized(name)
    )
    words = f"{name}:\nlayer {point.layer}"
    if point.interval:
        words += f" ({low} to {high})"
    on_right = point.layer < LEFT_PART * layers
    place: dict[str, Any]
    if height is not None:  # Clear of the curve, with a line to the dot.
        corner = (int(not on_right), int(height < point.score))
        place = {"xytext": (point.layer, height), "textcoords": "data", "va": "top"}
        place["arrowprops"] = {"arrowstyle": "-", "linewidth": 0.5, "relpos": corner}
    elif is_falling:
        place = {"xytext": (6 if on_right else -6, -6), "va": "top"}
    elif on_right:  # A rising curve leaves room below it on the right, and above it on the left.
        place = {"xytext": (6, -4), "va": "top"}
    else:
        place = {"xytext": (-6, 4)}
    place["ha"] = "left" if on_right else "right"
    axes.annotate(words, (point.layer, point.score), zorder=6, **LABEL | place)


def draw_cells(axes: Axes, values: Array, colours: str, scale: Normalize) -> QuadMesh:
    """Draws a heat map. values: [rows, layers], with the first row at the top."""
    rows, layers = values.shape
    mesh = axes.pcolormesh(
        np.arange(layers + 1) - 0.5,
        np.arange(rows + 1) - 0.5,
        values,
        cmap=colours,
        norm=scale,
        edgecolors="face",  # Hides the seams that viewers of PDF draw.
        linewidth=0.2,
    )
    axes.set_ylim(rows - 0.5, -0.5)
    return mesh


def layer_axis(axes: Axes, layers: int) -> None:
    axes.set_xlim(-0.5, layers - 0.5)
    axes.set_xlabel(f"Layer (of {layers}, from 0)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def variant_suffix(result: RunRecord) -> str:
    """The end of a title that says how a run differs from the default, such as ", MLP"."""
    settings = result.settings
    parts = [
        settings.kind.label,
        *(words for part in result.parts.values() for words in part.title_words(result)),
        settings.noise and "with noise",
        scaling_departure(settings),
    ]
    return "".join(f", {each}" for each in parts if each)


def scaling_departure(settings: ProbeSettings) -> str | None:
    """Words for states that are not scaled as they are by default for that kind of probe."""
    if settings.standardize == settings.kind.standardizes:
        return None
    return "standardized" if settings.standardize else "raw states"
