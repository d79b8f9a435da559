"""The figures of a transfer: its matrix, and each pair's curve."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from matplotlib.figure import Figure

from cd_lightning.base import style
from cd_lightning.runs.figure import layer_axis
from cd_lightning.stats.curve import Curve

TITLES = {"accuracy": "Accuracy", "auc": "AUC"}
_THIN = 0.6


@dataclass(frozen=True)
class Pair:
    """The scores of one run's probes on `n_test` test rows of another run, by layer.

    `layer` is the headline layer of the run that trained the probes. `curves` are by the names
    in `TITLES`.
    """

    trained_on: str
    tested_on: str
    layer: int
    n_test: int
    curves: dict[str, Curve]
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
    for axes, (metric, title) in zip(panels, TITLES.items(), strict=True):
        scores = [[pair.curves[metric].values[pair.layer] for pair in row] for row in rows]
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
    """A row of panels for each run that trained probes, with a line for each run's test rows."""
    figure, panels = style.panels(len(rows) * len(TITLES), len(TITLES), 1.9, sharey=True)
    styles = style.styles_for(pair.tested_on for pair in rows[0])
    for axes, (row, metric) in zip(panels, product(rows, TITLES), strict=True):
        chances = [pair.curves[metric].chance for pair in row]
        is_shared = len({round(each, 2) for each in chances if each is not None}) == 1
        for pair, chance in zip(row, chances, strict=True):
            curve = pair.curves[metric]
            pen = styles[pair.tested_on]
            axes.plot(style.heights(curve.values), **pen.line)
            if curve.interval:
                low, high = style.edges(curve.interval)
                axes.fill_between(range(len(curve)), low, high, color=pen.colour, alpha=0.18, lw=0)
            if chance is not None:
                colour = style.GREY if is_shared else pen.colour
                axes.axhline(chance, color=colour, linewidth=_THIN)
        title = style.folded(f"Trained on {row[0].trained_on}", 48)
        axes.set(title=title, ylabel=TITLES[metric], ylim=(0, 1.02))
        layer_axis(axes, len(row[0].cosine))
    lines = {f"Tested on {name}": pen.line for name, pen in styles.items()}
    style.add_legend(figure, lines | {"Chance": {"color": style.GREY, "linewidth": _THIN}})
    style.add_footer(
        figure,
        "Bands are 95% intervals. A high AUC beside a low accuracy means that the probe ranks the "
        "rows well, and only its threshold is off.",
    )
    return figure
