"""The paper's figure 1: the states in two dimensions, layer by layer."""

import math
from typing import Any

import numpy as np

from cd_lightning.analysis.arrays import Array
from cd_lightning.base import style
from cd_lightning.base.style import LineStyle, Picture
from cd_lightning.config.errors import InputError
from cd_lightning.reporting.study.records import Run
from cd_lightning.runs.projection import Projection
from cd_lightning.runs.record import PROJECTION

COLUMNS, MOST_LAYERS, MOST_NAMED = 6, 42, 21
FENCE = 3  # Tukey's fence for far outliers, in interquartile ranges.
_DOTS: dict[str, Any] = {"s": 3.5, "alpha": 0.65, "linewidths": 0}


def figure_1(run: Run, name: str) -> Picture:
    projection = _projection(run)
    classes = run.source.classes
    labels = np.array(projection.labels)
    layers = range(0, run.n_layers, math.ceil(run.n_layers / MOST_LAYERS))
    # As in the paper, the positive label is blue.
    styles = list(map(LineStyle, [1, 0] if len(classes) == 2 else range(len(classes))))
    figure, axes = style.panels(len(layers), COLUMNS, 1.1)
    has_outliers = False
    for layer, panel in zip(layers, axes, strict=True):
        points = _clip_outliers(projection.points[layer])
        has_outliers |= bool((points != projection.points[layer]).any())
        for label, pen in enumerate(styles):
            x, y = points[:, labels == label]
            panel.scatter(x, y, **_DOTS, **pen.mark)
        if not classes:
            dots = panel.scatter(points[0], points[1], c=labels, cmap="viridis", **_DOTS)
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set(visible=True, color="#BBBBBB", linewidth=0.5)
        score = "" if run.scores[layer] is None else f": {run.scores[layer]:z.2f}"
        panel.set_title(f"Layer {layer}{score}", fontsize=style.SMALLEST, pad=2)
    figure.supxlabel(style.folded(run.title, 100), fontsize=8)
    if not classes:
        target = str(run.source.label_column).partition(", ")[0]
        figure.colorbar(dots, ax=axes, label=style.folded(target), fraction=0.02)
    elif len(classes) <= MOST_NAMED:
        pairs = zip(classes, styles, strict=True)
        style.add_legend(figure, {each: pen.mark | {"linestyle": ""} for each, pen in pairs})
    caption = (
        f"The first two principal components of {len(labels)} test rows' states, with each layer's "
        f"{run.score_words}. A probe uses all directions, so it may part what looks "
        "mixed."
    )
    if has_outliers:
        caption += " Far outliers are drawn at the edge."
    return Picture(name, caption, figure)


def _clip_outliers(points: Array) -> Array:
    """Clips `points` [2, rows] at the fence, since a few outliers would squeeze all others."""
    low, high = np.quantile(points, [0.25, 0.75], axis=1, keepdims=True)
    reach = np.where(high > low, FENCE * (high - low), np.inf)
    return np.asarray(points.clip(low - reach, high + reach))


def _projection(run: Run) -> Projection:
    try:
        if run.result and run.result.projection_csv.count(b"\n") > 1:
            return Projection.from_csv(run.result.projection_csv, run.n_layers)
    except ValueError:
        pass
    raise InputError(f"{run.path.parent} lacks its {PROJECTION}, or that is damaged. Run it again.")
