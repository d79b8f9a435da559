"""A run's second figure: all of its scores, and the points of its accuracy."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cd_lightning.base.records import METRIC_WORDS
from cd_lightning.config.wording import capitalized
from cd_lightning.reporting import style
from cd_lightning.reporting.plot import BLUE, GREY, draw_curve, layer_axis, variant
from cd_lightning.runs.record import RunRecord


def details_figure(result: RunRecord) -> Figure:
    figure = style.NotebookFigure(figsize=(style.WIDTH, 3.0), layout="constrained")
    scores, other = figure.subplots(1, 2)
    figure.suptitle(style.folded(result.title + variant(result), 100), fontsize=8)
    _draw_scores(scores, result)
    if result.settings.is_regression:
        draw_curve(other, result.mae, result.mae_interval, BLUE, "Mean absolute error")
        other.set_ylabel("Mean absolute error")
        other.set_ylim(bottom=0)
    else:
        _draw_points(other, result)
    for axes in (scores, other):
        layer_axis(axes, result.n_layers)
    return figure


def _draw_scores(axes: Axes, result: RunRecord) -> None:
    macro = "macro " * (len(result.classes) > 2)
    curves = {
        macro * (name in ("f1", "auc")) + METRIC_WORDS[name]: values
        for name, values in result.curves.items()
        if name != "mae"
        and (name != "balanced_accuracy" or result.is_imbalanced or name == result.metric)
    }
    word, transfer = METRIC_WORDS[result.metric], result.transfer
    if transfer and transfer.unseen and transfer.n_unseen < result.n_test:
        curves[f"{word}, unseen rows"] = transfer.unseen[result.metric]
    if control := result.statistics.control_score or result.statistics.control_accuracy:
        curves[f"{word}, shuffled labels"] = control
    for number, (name, values) in enumerate(curves.items()):
        axes.plot(style.heights(values), **style.LineStyle(number).line, label=capitalized(name))
    for number, values in enumerate(result.repeats.scores[1:] if result.repeats else ()):
        label = None if number else f"{capitalized(word)}, other splits"
        axes.plot(style.heights(values), color="#AAAAAA", linewidth=0.5, zorder=1, label=label)
    axes.set_ylim(max(axes.get_ylim()[0], -0.5), 1.02)
    axes.set_ylabel(f"Score on {result.n_test:,} test rows")
    axes.grid()
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, fontsize=style.SMALLEST)


def _draw_points(axes: Axes, result: RunRecord) -> None:
    """A row for each point, since several often lie at one layer."""
    named, names = [("concept_depth", result.concept_depth), *result.named_points()], []
    for row, (name, point) in enumerate(named):
        names.append(capitalized(result.marked(name).replace("_", " ").replace(" (", "\n(")))
        if point is None:
            axes.text(0, row, "none", va="center", color=GREY, fontsize=style.SMALLEST)
            continue
        colour = "#AAAAAA" if name in result.meaningless else BLUE
        axes.plot(point.interval or [], [row] * len(point.interval or []), color=colour)
        axes.plot(point.layer, row, "o", color=colour, label=names[-1])
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_title("Points" + ", with 95% intervals" * result.settings.statistics)
    axes.grid(axis="x")
