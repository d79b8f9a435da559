"""A run's figure: its metric by layer, with chance, the baselines and the concept depth."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from scipy.optimize import isotonic_regression

from cd_lightning.analysis.curve import Curve
from cd_lightning.analysis.effects import Use
from cd_lightning.analysis.metrics import METRICS
from cd_lightning.analysis.points import ScorePoint
from cd_lightning.analysis.use import edited_tokens
from cd_lightning.base import style
from cd_lightning.base.style import BLUE, GREY, RED
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.config.wording import capitalized, shown
from cd_lightning.runs.record import RunRecord

LEFT_PART = 0.55  # A point below this depth has its label on its right.
BAR_LABEL_WIDTH = 0.38  # The share of the axis that the label of the rise takes.
BAR_ROW_HEIGHT = 0.075  # As a share of the panel's height.
LOWEST_R2 = -0.5  # R² has no floor, and one wild layer would flatten the rest.
MARGIN_LABEL_HEIGHT = 0.065  # As a share of the panel's height.
CONFIDENCE = "confidence"
_DASHES = {"chance": "-", "words alone": "--", "reference alone": ":", CONFIDENCE: "--"}
_LABEL: dict[str, Any] = {
    "fontsize": style.SMALLEST,
    "textcoords": "offset points",
    "path_effects": [withStroke(linewidth=2, foreground="white")],
}


def curve_figure(result: RunRecord, axes: Axes | None = None, colour: str = BLUE) -> Figure:
    """Draws a run's curve into `axes`, or on a new figure as wide as a paper's column.

    A new figure also gets a panel for the effect of any edits. Lines are labelled in place.
    """
    if axes is not None:
        _draw_headline(axes, result, colour)
        return axes.get_figure(root=True)  # type: ignore[return-value]
    with style.house_style():
        use = result.shown_use
        size = (style.COLUMN, 4.4 if use else 2.7)
        figure = style.NotebookFigure(figsize=size, layout="constrained")
        if use is None:
            _draw_headline(figure.subplots(), result, colour)
        else:
            upper, lower = figure.subplots(2, sharex=True, height_ratios=(5, 4))
            _draw_headline(upper, result, colour)
            upper.set_xlabel("")
            _draw_effects(lower, result, use)
        return figure


def _draw_headline(axes: Axes, result: RunRecord, colour: str) -> None:
    metric = capitalized(METRICS[result.metric].words)
    draw_curve(axes, result.headline, colour, metric)
    levels = baseline_levels(result)
    floor = min([axes.get_ylim()[0], *(level - 0.09 for level in levels.values())])
    axes.set_ylim(max(floor, LOWEST_R2), 1.02)
    _draw_bars(axes, layer_bars(result), result.n_layers, colour)
    has_margin = bool(levels.keys() - {"chance", "words alone"})
    if has_margin:
        _draw_levels_with_margin(axes, levels)
    else:
        draw_levels(axes, levels, result.headline.values)
    if point := result.concept_depth:
        height = _label_height(result, point, list(levels.values()))
        mark_point(axes, point, "concept depth", result.n_layers, height)
    _mark_unconverged(axes, result)
    layer_axis(axes, result.n_layers)
    if (targets := len(result.settings.label_columns)) > 1:
        metric = f"Mean {METRICS[result.metric].words} of {targets} targets"
    axes.set_ylabel(f"{metric} ({result.n_test:,} test rows)")
    title = result.title + variant_suffix(result)
    place: dict[str, Any] = {"x": 0, "ha": "left"} if has_margin else {}
    axes.set_title(style.folded(title, style.COLUMN_LETTERS), parse_math=False, **place)


def baseline_levels(result: RunRecord) -> dict[str, float]:
    """By their labels, chance and the baselines that have a score in the run's metric."""
    baselines = result.baselines
    levels = {"chance": result.metric_chance, "words alone": baselines.text_score}
    if result.metric == result.task.ranking_metric:
        levels |= {"reference alone": baselines.reference, CONFIDENCE: baselines.confidence}
    levels[f'"{shown(str(result.settings.baseline_column), 10)}"'] = baselines.column_score
    return {name: level for name, level in levels.items() if level is not None}


def _draw_levels_with_margin(axes: Axes, levels: dict[str, float]) -> None:
    """Draws more lines than can be labelled in place. Their labels stand apart, on the right."""
    low, high = axes.get_ylim()
    ordered = sorted(levels, key=levels.__getitem__)
    gap = MARGIN_LABEL_HEIGHT * (high - low)
    steps = gap * np.arange(len(ordered))
    wanted = np.array([max(levels[name], low) for name in ordered])
    # The nearest heights that lie a label's height apart.
    heights = isotonic_regression(wanted - steps).x + steps
    for name, level, height in zip(ordered, wanted, heights, strict=True):
        colour = RED if name == CONFIDENCE else GREY
        dashes = _DASHES.get(name, "-.")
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


def layer_bars(result: RunRecord) -> list[tuple[str, int, int]]:
    """The bars beneath the curve, each as its label, its first layer and its last.

    They mark the rise, and the first layer that beats each baseline.
    """
    bars = []
    rise = result.rise
    is_noise = result.settings.statistics and result.significance.significant_rise is None
    if rise is not None and rise.end > 0 and not is_noise:
        layers = f"layers {rise.start} to {rise.end}" if rise.layers > 1 else f"layer {rise.end}"
        bars.append((f"rise: {layers}", rise.start, rise.end))
    significance = result.significance
    beaten = {"the words": significance.beats_text, "your score": significance.beats_column}
    if result.metric == result.task.ranking_metric:
        beaten[CONFIDENCE] = significance.beats_confidence
    for name, beats in beaten.items():
        if beats is not None:
            bars.append((f"beats {name}: from layer {beats.layer}", beats.layer, beats.layer))
    return bars


def _draw_bars(axes: Axes, bars: Sequence[tuple[str, int, int]], layers: int, colour: str) -> None:
    """Makes room beneath the curve, and gives each bar a row there."""
    if not bars:
        return
    low, high = axes.get_ylim()
    ticks = [tick for tick in axes.get_yticks() if low <= tick <= high]
    axes.set_ylim(high - (high - low) / (1 - BAR_ROW_HEIGHT * len(bars)), high)
    axes.set_yticks(ticks)
    across = axes.get_xaxis_transform()
    for row, (words, first, last) in enumerate(reversed(bars)):
        height = BAR_ROW_HEIGHT * (row + 0.6)
        look: dict[str, Any] = {"color": colour, "linewidth": 3, "solid_capstyle": "butt"}
        axes.plot([first - 0.3, last + 0.3], [height] * 2, transform=across, **look)
        place: dict[str, Any] = {"xy": (last + 0.3, height), "xytext": (3, 0)}
        room_left = first
        room_right = layers - 1 - last
        if max(room_left, room_right) < BAR_LABEL_WIDTH * layers < last - first:
            # The label fits on neither side, so it goes on the bar.
            middle = ((first + last) / 2, height)
            gap = {"facecolor": "white", "linewidth": 0, "pad": 1.5}
            place = {"xy": middle, "xytext": (0, 0), "ha": "center", "bbox": gap}
        elif room_left > room_right:
            place = {"xy": (first - 0.3, height), "xytext": (-3, 0), "ha": "right"}
        axes.annotate(words, xycoords=across, va="center", color=colour, **place, **_LABEL)


def _draw_effects(axes: Axes, result: RunRecord, use: Use) -> None:
    layers = result.n_layers
    effect = result.curves["effect"]
    control = style.heights(result.curves["random_effect"].values)
    draw_curve(axes, effect, RED, "Effect")
    axes.plot(control, "--", color=GREY, linewidth=0.9, label="Random direction")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, -0.17), max(high, 1.05))
    at = (layers - 1, min(0, control[-1]))
    axes.annotate("random direction", at, (0, -3), ha="right", va="top", color=GREY, **_LABEL)
    claim = "used" if use.within_groups else "changes the answer"
    # A point at the first or last layer says only that the use goes on beyond it, so it gets no
    # mark. If the use lasts to the last layer, its start is marked in any case.
    lasts_to_the_end = use.used_until is not None and use.used_until.layer == layers - 1
    marked = {}
    if use.used_from and (use.used_from.layer != 0 or lasts_to_the_end):
        marked["from"] = use.used_from
    if use.used_until and not lasts_to_the_end:
        marked["until"] = use.used_until
    for end, point in marked.items():
        score = effect.values[point.layer] or 0
        on_curve = ScorePoint(point.layer, point.depth, score, point.interval)
        mark_point(axes, on_curve, f"{claim} {end}", layers, is_falling=end == "until")
    layer_axis(axes, layers)
    axes.set_ylabel("Effect (1 is a swap)")
    title = f"Edits at {edited_tokens(result.settings)}"
    axes.set_title(style.folded(title, style.COLUMN_LETTERS), parse_math=False)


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
        is_near_other = len(levels) > 1 and max(levels.values()) - min(levels.values()) < 0.06
        below = is_lowest or (0 < end - level < 0.08 and not is_near_other)
        place: dict[str, Any] = {
            "xytext": (-1, -2 if below else 1),
            "va": "top" if below else "bottom",
        }
        at = (1, max(level, axes.get_ylim()[0]))
        axes.annotate(
            name, at, xycoords=axes.get_yaxis_transform(), ha="right", color=GREY, **place, **_LABEL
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
    axes.annotate(words, (point.layer, point.score), zorder=6, **_LABEL | place)


def layer_axis(axes: Axes, layers: int) -> None:
    axes.set_xlim(-0.5, layers - 0.5)
    axes.set_xlabel(f"Layer (of {layers}, from 0)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def variant_suffix(result: RunRecord) -> str:
    """The end of a title that says how a run differs from the default, such as ", MLP"."""
    settings = result.settings
    parts = [
        {"mlp": "MLP", "mean_difference": "difference of means"}.get(settings.probe),
        settings.reference_column and "own answers",
        settings.reads_response and "read at the response",
        settings.noise and "with noise",
        scaling_departure(settings),
        settings.folds and f"{settings.folds}\N{NO-BREAK SPACE}folds",
    ]
    return "".join(f", {each}" for each in parts if each)


def scaling_departure(settings: ProbeSettings) -> str | None:
    """Words for states that are not scaled as they are by default for that kind of probe."""
    if settings.standardize == ProbeSettings(probe=settings.probe).standardize:
        return None
    return "standardized" if settings.standardize else "raw states"
