"""The paper's figure 1: the states in two dimensions, layer by layer."""

import numpy as np

from cd_lightning.config.errors import InputError
from cd_lightning.reporting.study import style
from cd_lightning.reporting.study.records import Run
from cd_lightning.reporting.study.style import LineStyle, Picture
from cd_lightning.runs.files import PROJECTION
from cd_lightning.runs.projection import Projection

COLUMNS = 6


def figure_1(run: Run, name: str) -> Picture:
    projection, classes = _projection(run), run.source.classes
    labels = np.array(projection.labels)
    # As in the paper, the positive label is blue.
    styles = [
        LineStyle(number) for number in ([1, 0] if len(classes) == 2 else range(len(classes)))
    ]
    figure, axes = style.panels(run.n_layers, COLUMNS, 1.15)
    for layer, (panel, points) in enumerate(zip(axes, projection.points, strict=True)):
        for label, pen in enumerate(styles):
            x, y = points[:, labels == label]
            panel.scatter(x, y, s=3.5, alpha=0.65, linewidths=0, **pen.mark)
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set(visible=True, color="#BBBBBB", linewidth=0.5)
        panel.set_title(f"Layer {layer}: {run.metrics['accuracy'][layer]:.2f}", fontsize=7, pad=2)
    figure.supxlabel(style.folded(f"{run.label} on {run.dataset}", 100), fontsize=9)
    looks = {each: pen.mark | {"linestyle": ""} for each, pen in zip(classes, styles, strict=True)}
    style.add_legend(figure, looks)
    caption = (
        f"The first two principal components of {len(labels)} test rows' states, with each "
        "layer's accuracy. A probe uses all directions, so it may part what looks mixed here."
    )
    return Picture(name, caption, figure)


def _projection(run: Run) -> Projection:
    try:
        if run.result and run.result.projected.count(b"\n") > 1:
            return Projection.from_csv(run.result.projected, run.n_layers)
    except ValueError:
        pass
    raise InputError(f"{run.path.parent} lacks its {PROJECTION}, or that is damaged. Run it again.")
