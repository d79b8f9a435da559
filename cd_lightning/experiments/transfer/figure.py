"""The figures of a transfer: its matrix, and each pair's curve."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from cd_lightning.base import style
from cd_lightning.runs.figure import layer_axis


@dataclass(frozen=True)
class Pair:
    """The scores of one run's probes on `n_test` test rows of another run, by layer.

    `layer` is the headline layer of the run that trained the probes.
    """

    trained_on: str
    tested_on: str
    layer: int
    n_test: int
    accuracy: list[float | None]
    auc: list[float | None]
    cosine: list[float | None]


def as_matrix(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """The pairs as a matrix, with a row for each run that trained probes."""
    names = dict.fromkeys(pair.trained_on for pair in pairs)
    return [[pair for pair in pairs if pair.trained_on == name] for name in names]


def transfer_pictures(pairs: Sequence[Pair]) -> dict[str, bytes]:
    rows = as_matrix(pairs)
    with style.house_style():
        matrix = style.Picture("transfer", "", _matrix_figure(rows))
        curves = style.Picture("transfer-curves", "", _curves_figure(rows))
        return matrix.files() | curves.files()


def _matrix_figure(rows: list[list[Pair]]) -> Figure:
    figure = Figure(figsize=(style.WIDTH, 1.6 + 0.4 * len(rows)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    places = range(len(rows))
    titles = {"accuracy": "Accuracy", "auc": "AUC"}
    for axes, (metric, title) in zip(panels, titles.items(), strict=True):
        scores = [[getattr(pair, metric)[pair.layer] for pair in row] for row in rows]
        cells = np.array(scores, dtype=float)
        image = axes.imshow(cells, vmin=0, vmax=1, cmap="RdBu", aspect="auto")
        for (y, x), value in np.ndenumerate(cells):
            words = "no rows" if np.isnan(value) else f"{value:.2f}"
            is_dark = abs(value - 0.5) > 0.3
            colour = "white" if is_dark else "black"
            axes.text(x, y, words, ha="center", va="center", color=colour, fontsize=style.SMALLEST)
        names = [style.folded(pair.tested_on, 24) for pair in rows[0]]
        axes.set_xticks(places, names, rotation=25, ha="right", rotation_mode="anchor")
        axes.set(title=title, xlabel="Tested on")
    labels = [f"{style.folded(row[0].trained_on, 24)}\n(layer {row[0].layer})" for row in rows]
    panels[0].set_yticks(places, labels)
    panels[0].set_ylabel("Trained on")
    figure.colorbar(image, ax=panels, fraction=0.03)
    return figure


def _curves_figure(rows: list[list[Pair]]) -> Figure:
    figure, panels = style.panels(len(rows), 3, 2.0, sharey=True)
    styles = style.styles_for(pair.tested_on for pair in rows[0])
    for axes, row in zip(panels, rows, strict=True):
        for pair in row:
            axes.plot(style.heights(pair.accuracy), **styles[pair.tested_on].line)
        axes.set(title=style.folded(f"Trained on {row[0].trained_on}"), ylim=(0, 1.02))
        layer_axis(axes, len(row[0].accuracy))
        axes.grid()
    figure.supylabel("Accuracy", fontsize=8)
    style.add_legend(figure, {f"Tested on {name}": pen.line for name, pen in styles.items()})
    return figure
