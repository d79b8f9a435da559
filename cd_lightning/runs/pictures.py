"""A run's figures as files, and details.png, which has its other scores and its points."""

from collections.abc import Iterator
from functools import partial

from matplotlib.axes import Axes

from cd_lightning.base import style
from cd_lightning.base.style import BLUE, GREY
from cd_lightning.config.wording import capitalized
from cd_lightning.runs.figure import (
    curve_figure,
    draw_curve,
    layer_axis,
    layer_bars,
    variant_suffix,
)
from cd_lightning.runs.record import SCORES, RunRecord
from cd_lightning.runs.scores import stored_scores
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import METRICS


def run_pictures(result: RunRecord) -> Iterator[style.Picture]:
    """Yields a run's figures, the main one first. Iterate inside `style.house_style`."""
    yield style.Picture("curve", curve_caption(result), curve_figure(result))
    if SCORES in result.files:
        scores = partial(stored_scores, result)
        yield from result.task.pictures(scores, result.headline_layer, result.title)
    yield details_picture(result)


def pictures(result: RunRecord) -> dict[str, bytes]:
    """A run's figures as PNG and as PDF, by file name."""
    files: dict[str, bytes] = {}
    with style.house_style():
        for picture in run_pictures(result):
            files |= picture.files()
        for part in result.parts.values():
            if name := part.picture_name:
                files |= part.picture(result, name, result.title + variant_suffix(result)).files()
    return files


def curve_caption(result: RunRecord) -> str:
    sentences = [f"{capitalized(result.metric_words)} by layer."]
    if result.headline.interval is not None:
        sentences.append("The band is its 95% interval.")
    if result.concept_depth is not None:
        sentences.append("The dot marks the concept depth.")
    if layer_bars(result):
        sentences.append("Bars mark where it rises, and where it first beats a baseline.")
    sentences += [f"Below: {part.caption(result)}." for part in result.drawn_parts]
    return " ".join(sentences)


def details_picture(result: RunRecord) -> style.Picture:
    """Draws all scores on the left, and the points on the right.

    If a metric is in the labels' own unit, its curve takes the right panel instead.
    """
    figure = style.NotebookFigure(figsize=(style.WIDTH, 3.0), layout="constrained")
    left, right = figure.subplots(1, 2)
    figure.suptitle(
        style.folded(result.title + variant_suffix(result), style.PAGE_LETTERS), fontsize=8
    )
    _draw_scores(left, result)
    errors = [curve for name, curve in result.metrics.items() if METRICS[name].has_unit]
    if errors:
        subject = _draw_errors(right, errors)
    else:
        subject = "layer of each point"
        _draw_points(right, result)
    for axes in (left, right):
        layer_axis(axes, result.n_layers)
    return style.Picture("details", f"All scores by layer, and the {subject}.", figure)


def _draw_errors(axes: Axes, errors: list[Curve]) -> str:
    """Draws the curves of the error metrics, and returns their names for the caption."""
    names = [METRICS[curve.name].words for curve in errors]
    for curve, name, colour in zip(errors, names, style.COLOURS, strict=False):
        draw_curve(axes, curve, colour, capitalized(name))
    if len(errors) > 1:
        axes.legend()
    axes.set_ylabel(capitalized(" and ".join(names)))
    axes.set_ylim(bottom=0)
    return " and ".join(names)


def _draw_scores(axes: Axes, result: RunRecord) -> None:
    curves = {}
    for name, curve in result.shown_metrics.items():
        metric = METRICS[name]
        macro = "macro " if metric.is_macro and len(result.classes) > 2 else ""
        if not metric.has_unit:
            curves[macro + metric.words] = curve.values
    word = result.metric_words
    transfer = result.transfer
    if transfer and transfer.unseen and transfer.n_unseen < result.n_test:
        curves[f"{word}, unseen rows"] = transfer.unseen[result.metric]
    if control := result.curves.get("control_score"):
        curves[f"{word}, shuffled labels"] = control.values
    for number, (name, values) in enumerate(curves.items()):
        axes.plot(style.heights(values), **style.LineStyle(number).line, label=capitalized(name))
    other_splits = result.repeats.scores[1:] if result.repeats else []
    for number, values in enumerate(other_splits):
        label = None if number else f"{capitalized(word)}, other splits"
        axes.plot(style.heights(values), color="#AAAAAA", linewidth=0.5, zorder=1, label=label)
    axes.set_ylim(max(axes.get_ylim()[0], -0.5), 1.02)
    axes.set_ylabel(f"Score on {result.n_test:,} test rows")
    axes.grid()
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, fontsize=style.SMALLEST)


def _draw_points(axes: Axes, result: RunRecord) -> None:
    """Draws each point in a row of its own, since several often lie at one layer."""
    points = [("concept_depth", result.concept_depth), *result.named_points()]
    names = []
    for row, (name, point) in enumerate(points):
        words = result.shown_name(name).replace("_", " ")
        if name == "peak":
            words = "layer of peak accuracy"
        names.append(capitalized(words.replace(" (", "\n(")))
        if point is None:
            axes.text(0, row, "none", va="center", color=GREY, fontsize=style.SMALLEST)
            continue
        colour = "#AAAAAA" if name in result.meaningless else BLUE
        interval = point.interval or []
        axes.plot(interval, [row] * len(interval), color=colour)
        axes.plot(point.layer, row, "o", color=colour, label=names[-1])
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_title("Points, with 95% intervals" if result.settings.statistics else "Points")
    axes.grid(axis="x")
