"""A regression's predictions against the truth, at the layer of its concept depth."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cd_lightning.base import style
from cd_lightning.base.style import BLUE, GREY
from cd_lightning.stats.arrays import Array
from cd_lightning.stats.scores import Scores

MOST_TARGETS = 12
_DOTS = {"s": 4, "linewidths": 0, "rasterized": True}


def predicted_figure(scores: Scores, names: list[str], layer: int, title: str) -> Figure:
    """Draws predictions against the truth, in a panel for each target.

    Exactly two targets are also drawn against each other, which for coordinates gives a map.
    """
    truth = scores.labels.T
    predicted = scores.outputs[layer]
    shown = min(len(names), MOST_TARGETS)
    count = 4 if shown == 2 else shown
    figure, axes = style.panels(count, 2 if count == 4 else 3, 2.1)
    if count == 1:
        figure.set_size_inches(style.COLUMN, 3.1)
    for panel, name, true, guessed in zip(axes[:shown], names, truth, predicted, strict=False):
        panel.scatter(true, guessed, color=BLUE, alpha=0.5, **_DOTS)  # type: ignore[arg-type]
        panel.axline((true[0], true[0]), slope=1, color=GREY, linewidth=0.8)
        panel.set(xlabel=style.folded(f"True {name}"), ylabel=style.folded(f"Predicted {name}"))
    if shown == 2:
        _draw_plane(axes[2:], names, truth, predicted)
    title += f": the test rows at layer {layer}"
    if shown < len(names):
        title += f", the first {shown} targets"
    figure.suptitle(
        style.folded(title, style.COLUMN_LETTERS if count == 1 else style.PAGE_LETTERS), fontsize=8
    )
    return figure


def _draw_plane(axes: list[Axes], names: list[str], truth: Array, predicted: Array) -> None:
    """Draws two targets against each other: the truth in one panel, predictions in the other.

    A row has the same colour in both, by its true position from left to right.
    """
    first_name = names[0].lower()
    first_is_vertical = first_name.startswith("lat") or first_name == "y"
    x, y = (1, 0) if first_is_vertical else (0, 1)
    colours = np.argsort(np.argsort(truth[x]))
    axes[1].sharex(axes[0])
    axes[1].sharey(axes[0])
    for panel, title, points in zip(axes, ("True", "Predicted"), (truth, predicted), strict=True):
        panel.scatter(points[x], points[y], c=colours, cmap="viridis", **_DOTS)  # type: ignore[arg-type]
        panel.set(xlabel=style.folded(names[x]), ylabel=style.folded(names[y]))
        panel.set_title(style.folded(f"{title}, coloured by true {names[x]}", 46))
