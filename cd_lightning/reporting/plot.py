"""The concept-depth curve as a picture."""

import io
import math
import textwrap
import warnings
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cd_lightning.reporting.result import Result

# Okabe and Ito's colours. Shapes and sizes differ too, since points often share a layer.
_LINES = {
    "accuracy": ("Accuracy", "#0072B2", "-", 2.2),
    "f1": ("F1", "#777777", ":", 1.2),
    "auc": ("AUC", "#777777", "--", 1.0),
}
_MARKS = {
    "jump": ("^", "#D55E00", 11),
    "converge": ("s", "#000000", 9),
    "peak": ("*", "#E69F00", 15),
    "comprehension": ("o", "#009E73", 16),
    "saturation": ("D", "#CC79A7", 13),
}


def curve_png(result: Result) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        # A folder's name in the title may have letters that the font lacks.
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        curve_figure(result).savefig(content, format="png", dpi=150)
    return content.getvalue()


def curve_figure(result: Result) -> Figure:
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes = figure.subplots()
    _draw_metrics(axes, result)
    _draw_points(axes, result)
    layers: Any = result.n_layers
    depth = axes.secondary_xaxis("top", functions=(lambda x: x / layers, lambda x: x * layers))
    depth.set_xlabel("Depth (layer / number of layers)")
    axes.set_xlabel("Layer")
    axes.set_ylabel(f"Score on {result.n_test:,} test rows")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.set_ylim(min(axes.get_ylim()[0], 0.45), 1.03)
    axes.grid(alpha=0.25)
    axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5), frameon=False, labelspacing=1.1)
    axes.set_title(textwrap.fill(result.title, 64), parse_math=False, pad=10)
    return figure


def _draw_metrics(axes: Axes, result: Result) -> None:
    for name, values in result.metrics().items():
        label, colour, style, width = _LINES[name]
        heights = [math.nan if value is None else value for value in values]
        axes.plot(heights, style, color=colour, linewidth=width, label=label)
    axes.axhline(0.5, color="#BBBBBB", linewidth=1, zorder=1, label="Chance")
    # The picture travels without its run, so it carries this warning itself.
    if short := [layer for layer, done in enumerate(result.training.converged) if not done]:
        heights = [result.accuracy[layer] for layer in short]
        axes.plot(short, heights, "x", color="red", label="Not converged")


def _draw_points(axes: Axes, result: Result) -> None:
    for name, point in result.points.named():
        marker, colour, size = _MARKS[name]
        axes.plot(
            [point.layer] if point else [],
            [point.accuracy] if point else [],
            marker,
            color=colour,
            markersize=size,
            markerfacecolor="none",
            markeredgewidth=1.6,
            label=f"{name.capitalize()}: {f'layer {point.layer}' if point else 'none'}",
        )
