"""A regression's predictions against the truth, at the layer of its concept depth."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cd_lightning.analysis.significance import Array
from cd_lightning.reporting import style
from cd_lightning.reporting.plot import BLUE, GREY
from cd_lightning.runs.headline import stored_scores
from cd_lightning.runs.record import RunRecord

MOST_TARGETS = 12
_DOTS = {"s": 4, "linewidths": 0, "rasterized": True}


def predicted_figure(result: RunRecord) -> Figure:
    """A panel for each target. Two targets get their plane too, which for places is a map."""
    scores, names, layer = (
        stored_scores(result),
        result.settings.label_columns,
        result.headline_layer,
    )
    truth, predicted = scores.labels.numpy().T, scores.logits[layer].numpy()
    shown = min(len(names), MOST_TARGETS)
    count = shown + 2 * (shown == 2)
    figure, axes = style.panels(count, 2 if count == 4 else 3, 2.1)
    if count == 1:
        figure.set_size_inches(style.COLUMN, 3.1)
    for panel, name, true, guessed in zip(axes[:shown], names, truth, predicted, strict=False):
        panel.scatter(true, guessed, color=BLUE, alpha=0.5, **_DOTS)  # type: ignore[arg-type]
        panel.axline((true[0], true[0]), slope=1, color=GREY, linewidth=0.8)
        panel.set(xlabel=style.folded(f"True {name}"), ylabel=style.folded(f"Predicted {name}"))
    if shown == 2:
        _draw_plane(axes[2:], names, truth, predicted)
    more = f", the first {shown} targets" * (shown < len(names))
    title = f"{result.title}: the test rows at layer {layer}{more}"
    figure.suptitle(style.folded(title, 46 if count == 1 else 100), fontsize=8)
    return figure


def _draw_plane(axes: list[Axes], names: list[str], truth: Array, predicted: Array) -> None:
    """A row has one colour in both panels, by its true place from left to right."""
    x, y = (1, 0) if names[0].lower().startswith("lat") or names[0].lower() == "y" else (0, 1)
    colours = np.argsort(np.argsort(truth[x]))
    axes[1].sharex(axes[0])
    axes[1].sharey(axes[0])
    for panel, title, points in zip(axes, ("True", "Predicted"), (truth, predicted), strict=True):
        panel.scatter(points[x], points[y], c=colours, cmap="viridis", **_DOTS)  # type: ignore[arg-type]
        panel.set(xlabel=style.folded(names[x]), ylabel=style.folded(names[y]))
        panel.set_title(style.folded(f"{title}, coloured by true {names[x]}", 46))
