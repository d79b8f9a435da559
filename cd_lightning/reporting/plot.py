"""A run's figure: its metric by layer, with chance, the text baseline and the concept depth."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from cd_lightning.analysis.points import ScorePoint
from cd_lightning.analysis.use import edited_tokens
from cd_lightning.base.records import METRIC_WORDS, Band, Causal
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.config.wording import capitalized
from cd_lightning.reporting import style
from cd_lightning.runs.record import RunRecord

BLUE, RED, GREY = "#0072B2", "#D55E00", "#555555"
LEFT_PART = 0.55  # A point in this part of the layers is named on its right.
BAR_WORDS = 0.38  # The share of the axis that the rise's words take.
BAR_ROW = 0.075  # Of the panel's height.
LOWEST_R2 = -0.5  # R² has no floor, and one wild layer would flatten the rest.
_LABEL: dict[str, Any] = {
    "fontsize": style.SMALLEST,
    "textcoords": "offset points",
    "path_effects": [withStroke(linewidth=2, foreground="white")],
}


def curve_figure(result: RunRecord, axes: Axes | None = None) -> Figure:
    """At the width of a paper's column, or into `axes`. Lines are named where they run."""
    if axes is None:
        with style.house_style():
            causal = result.shown_effects
            size = (style.COLUMN, 4.4 if causal else 2.7)
            figure = style.NotebookFigure(figsize=size, layout="constrained")
            if causal is None:
                return curve_figure(result, figure.subplots())
            upper, lower = figure.subplots(2, sharex=True, height_ratios=(5, 4))
            curve_figure(result, upper)
            upper.set_xlabel("")
            _draw_effects(lower, causal, edited_tokens(result.settings))
            return figure
    word, scores = METRIC_WORDS[result.metric], result.metric_curve
    draw_curve(axes, scores, result.metric_band, BLUE, capitalized(word))
    words = result.baselines.text if result.metric == "accuracy" else result.baselines.text_score
    levels = {"chance": result.metric_chance, "words alone": words}
    known = {name: level for name, level in levels.items() if level is not None}
    floor = min([axes.get_ylim()[0], *(level - 0.09 for level in known.values())])
    axes.set_ylim(max(floor, LOWEST_R2), 1.02)
    _draw_bars(axes, layer_bars(result), result.n_layers)
    draw_levels(axes, known, scores)
    if point := result.concept_depth:
        is_crowded = any(0 < point.score - level < 0.2 for level in known.values())
        has_sky = max(each or 0 for each in scores) < 0.78
        dip = min(each or 0 for each in scores[point.layer :][: result.n_layers // 2])
        has_dip = point.layer < LEFT_PART * result.n_layers and dip < point.score - 0.02
        has_room = dip - max(known.values(), default=0) > 0.11
        height = 1 if is_crowded and has_sky else dip - 0.015 if has_dip and has_room else None
        mark_point(axes, point, "concept depth", result.n_layers, height)
    # The picture travels without its run, so it carries this warning itself.
    if short := [layer for layer, done in enumerate(result.training.converged) if not done]:
        heights = style.heights([scores[layer] for layer in short])
        axes.plot(short, heights, "x", color="red", label="Not converged")
        axes.text(0.02, 0.98, "× not converged", color="red", va="top", transform=axes.transAxes)
    layer_axis(axes, result.n_layers)
    axes.set_ylabel(f"{capitalized(word)} ({result.n_test:,} test rows)")
    axes.set_title(style.folded(result.title + variant(result), 44), parse_math=False)
    return axes.get_figure(root=True)  # type: ignore[return-value]


def layer_bars(result: RunRecord) -> list[tuple[str, int, int]]:
    """What the verdict says of stretches of layers: each one's words, first layer and last."""
    bars = []
    rise = result.rise
    is_noise = result.settings.statistics and result.statistics.significant_rise is None
    if rise is not None and rise.end > 0 and not is_noise:
        layers = f"layers {rise.start} to {rise.end}" if rise.layers > 1 else f"layer {rise.end}"
        bars.append((f"rise: {layers}", rise.start, rise.end))
    if (beats := result.statistics.beats_text) is not None:
        bars.append((f"beats the words: from layer {beats.layer}", beats.layer, beats.layer))
    return bars


def _draw_bars(axes: Axes, bars: Sequence[tuple[str, int, int]], layers: int) -> None:
    """Makes room beneath the curve, and gives each bar a row there."""
    if not bars:
        return
    low, high = axes.get_ylim()
    ticks = [tick for tick in axes.get_yticks() if low <= tick <= high]
    axes.set_ylim(high - (high - low) / (1 - BAR_ROW * len(bars)), high)
    axes.set_yticks(ticks)
    across = axes.get_xaxis_transform()
    for row, (words, first, last) in enumerate(reversed(bars)):
        height = BAR_ROW * (row + 0.6)
        look: dict[str, Any] = {"color": BLUE, "linewidth": 3, "solid_capstyle": "butt"}
        axes.plot([first - 0.3, last + 0.3], [height] * 2, transform=across, **look)
        place: dict[str, Any] = {"xy": (last + 0.3, height), "xytext": (3, 0)}
        room = max(first, layers - 1 - last)
        if room < BAR_WORDS * layers < last - first:  # A long bar carries its words itself.
            middle = ((first + last) / 2, height)
            gap = {"facecolor": "white", "linewidth": 0, "pad": 1.5}
            place = {"xy": middle, "xytext": (0, 0), "ha": "center", "bbox": gap}
        elif first > layers - 1 - last:
            place = {"xy": (first - 0.3, height), "xytext": (-3, 0), "ha": "right"}
        axes.annotate(words, xycoords=across, va="center", color=BLUE, **place, **_LABEL)


def _draw_effects(axes: Axes, causal: Causal, tokens: str) -> None:
    layers = len(causal.effect)
    control = style.heights(causal.random_effect)
    draw_curve(axes, causal.effect, causal.effect_interval, RED, "Effect")
    axes.plot(control, "--", color=GREY, linewidth=0.9, label="Random direction")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, -0.17), max(high, 1.05))
    at = (layers - 1, min(0, control[-1]))
    axes.annotate("random direction", at, (0, -3), ha="right", va="top", color=GREY, **_LABEL)
    claim = "used" if causal.within_groups else "changes the answer"
    for end, point in (("from", causal.used_from), ("until", causal.used_until)):
        # A point at the model's very edge says only that the use goes on beyond it.
        is_edge = point and point.layer == (0 if end == "from" else layers - 1)
        spans_all = causal.used_until and causal.used_until.layer == layers - 1
        if point and (not is_edge or (spans_all and end == "from")):
            marked = ScorePoint(
                point.layer, point.depth, causal.effect[point.layer] or 0, point.interval
            )
            mark_point(axes, marked, f"{claim} {end}", layers, is_falling=end == "until")
    layer_axis(axes, layers)
    axes.set_ylabel("Effect (1 is a swap)")
    axes.set_title(style.folded(f"Edits at {tokens}", 46), parse_math=False)


def draw_curve(
    axes: Axes, values: Sequence[float | None], band: Band | None, colour: str, label: str
) -> None:
    axes.plot(style.heights(values), color=colour, linewidth=1.6, label=label, zorder=3)
    if band and any(band):
        low, high = style.edges(band)
        axes.fill_between(range(len(band)), low, high, color=colour, alpha=0.2, linewidth=0)


def draw_levels(axes: Axes, levels: dict[str, float], curve: Sequence[float | None]) -> None:
    """Level lines, named at the right: the lowest beneath its line, and the others above."""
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
    """A dot on the curve, with a bar for its interval, and its name on the side that has room."""
    low, high = point.interval or (point.layer, point.layer)
    axes.plot([low, high], [point.score] * 2, color=RED, linewidth=1.2, zorder=4)
    axes.plot(
        point.layer, point.score, "o", color=RED, mec="black", zorder=5, label=capitalized(name)
    )
    words = f"{name}:\nlayer {point.layer}"
    if point.interval:
        words += f" ({low} to {high})"
    # A curve rises, so there is room below it on the right, and above it on the left.
    on_right = point.layer < LEFT_PART * layers
    place: dict[str, Any] = {"xytext": (6, -4), "va": "top"}
    place = place if on_right else {"xytext": (-6, 4), "ha": "right"}
    place |= {"xytext": (6 if on_right else -6, -6), "va": "top"} if is_falling else {}
    if height is not None:  # Clear of the curve, with a line to the dot.
        corner = (int(not on_right), int(height < point.score))
        place = {"xytext": (point.layer, height), "textcoords": "data", "va": "top"}
        place["arrowprops"] = {"arrowstyle": "-", "linewidth": 0.5, "relpos": corner}
        place["ha"] = "left" if on_right else "right"
    axes.annotate(words, (point.layer, point.score), zorder=6, **_LABEL | place)


def layer_axis(axes: Axes, layers: int) -> None:
    axes.set_xlim(-0.5, layers - 0.5)
    axes.set_xlabel(f"Layer (of {layers}, from 0)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def variant(result: RunRecord) -> str:
    """How the run departs from the default one."""
    settings = result.settings
    parts = [
        {"mlp": "MLP", "mean_difference": "difference of means"}.get(settings.probe),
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
