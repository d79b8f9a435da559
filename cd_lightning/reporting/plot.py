"""The concept-depth curve as a picture."""

import io
import math
import textwrap
import warnings
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cd_lightning.runs.record import RunRecord

# Okabe and Ito's colours. Shapes and sizes differ too, since points often share a layer.
_LINES = {
    "accuracy": ("Accuracy", "#0072B2", "-", 2.2),
    "balanced_accuracy": ("Balanced accuracy", "#56B4E9", "-", 1.6),
    "unseen": ("Accuracy, unseen rows", "#E69F00", "-", 1.6),
    "control": ("Shuffled labels", "#BBBBBB", "-", 1.2),
    "f1": ("F1", "#777777", ":", 1.2),
    "auc": ("AUC", "#777777", "--", 1.0),
}
_MARKS = {
    "jump": ("^", "#D55E00", 14),
    "significant_jump": ("^", "#D55E00", 5),
    "onset": ("|", "#000000", 24),
    "converge": ("s", "#000000", 9),
    "peak": ("*", "#E69F00", 15),
    "comprehension": ("o", "#009E73", 16),
    "saturation": ("D", "#CC79A7", 13),
}


class NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot, which would keep every one alive."""

    def _repr_png_(self) -> bytes:
        return _png(self, dpi=90)


def curve_png(result: RunRecord) -> bytes:
    return _png(curve_figure(result), dpi=150)


def _png(figure: Figure, dpi: int) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        # A folder's name in the title may have letters that the font lacks.
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        figure.savefig(content, format="png", dpi=dpi)
    return content.getvalue()


def curve_figure(result: RunRecord, axes: Axes | None = None) -> Figure:
    if axes is None:
        axes = NotebookFigure(figsize=(10, 5.4), layout="constrained").subplots()
        if result.verdict:
            axes.figure.supxlabel(textwrap.fill(result.verdict.sentence, 130), fontsize=10)
    _draw_metrics(axes, result)
    _draw_points(axes, result)
    layers: Any = result.n_layers
    depth = axes.secondary_xaxis("top", functions=(lambda x: x / layers, lambda x: x * layers))
    depth.set_xlabel("Depth (layer / number of layers)")
    axes.set_xlabel("Layer")
    axes.set_ylabel(f"Score on {result.n_test:,} test rows")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.set_ylim(min(axes.get_ylim()[0], 1 / len(result.classes) - 0.05), 1.03)
    axes.grid(alpha=0.25)
    axes.legend(
        loc="center left", bbox_to_anchor=(1.01, 0.5), frameon=False, labelspacing=0.9, fontsize=9
    )
    axes.set_title(textwrap.fill(result.title + _variant(result), 64), parse_math=False, pad=10)
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure


def _variant(result: RunRecord) -> str:
    """How the run departs from the paper's usual one."""
    settings = result.settings
    parts = [
        {"mlp": "MLP", "mean_difference": "difference of means"}.get(settings.probe),
        settings.noise and "with noise",
        settings.standardize and "standardized",
        settings.folds and f"{settings.folds} folds",
    ]
    return "".join(f", {each}" for each in parts if each)


def _draw_metrics(axes: Axes, result: RunRecord) -> None:
    curves = dict(result.curves)
    if not result.is_imbalanced:
        del curves["balanced_accuracy"]
    if result.transfer and result.transfer.unseen and result.transfer.n_unseen < result.n_test:
        curves["unseen"] = result.transfer.unseen.accuracy
    if control := result.statistics.control_accuracy:
        curves["control"] = control
    for name, values in curves.items():
        label, colour, style, width = _LINES[name]
        label = f"Macro {label}" if name in ("f1", "auc") and len(result.classes) > 2 else label
        heights = [math.nan if value is None else value for value in values]
        axes.plot(heights, style, color=colour, linewidth=width, label=label)
    if band := result.accuracy_interval:
        low, high = zip(*filter(None, band), strict=True)
        shade = {"color": _LINES["accuracy"][1], "alpha": 0.15, "linewidth": 0}
        axes.fill_between(range(result.n_layers), low, high, label="95% interval", **shade)  # type: ignore[arg-type]
    levels = {"Majority class": result.baselines.majority, "Words alone": result.baselines.text}
    for (label, level), colour, style in zip(
        levels.items(), ("#000000", "#009E73"), ("-", "-."), strict=True
    ):
        if level is not None:
            axes.axhline(level, color=colour, linestyle=style, linewidth=1, zorder=1, label=label)
    # The picture travels without its run, so it carries this warning itself.
    if short := [layer for layer, done in enumerate(result.training.converged) if not done]:
        heights = [result.accuracy[layer] for layer in short]
        axes.plot(short, heights, "x", color="red", label="Not converged")


def _draw_points(axes: Axes, result: RunRecord) -> None:
    for name, point in result.named_points():
        marker, colour, size = _MARKS[name]
        where = f"layer {point.layer}" if point else "none"
        if point and point.interval:
            where += " ({} to {})".format(*point.interval)
        axes.plot(
            [point.layer] if point else [],
            [point.accuracy] if point else [],
            marker,
            color=colour,
            markersize=size,
            markerfacecolor=colour if name == "significant_jump" else "none",
            markeredgewidth=1.6,
            label=f"{name.replace('_', ' ').capitalize()}: {where}",
        )
