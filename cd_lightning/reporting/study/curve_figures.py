"""Accuracy against relative depth: the paper's figures 3, 5 and 7, and a heat map."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from cd_lightning.reporting.study import style
from cd_lightning.reporting.study.records import Run, Study, by_dataset, by_model, grouped
from cd_lightning.reporting.study.style import LineStyle, Picture

MOST_MODELS = 5  # With more, each family gets a figure of its own.
DEPTH = "Depth (layer / number of layers)"
_BANDS = "Bands are 95% intervals, and the grey line is chance."


def figure_3(study: Study, styles: Mapping[str, LineStyle]) -> Iterator[Picture]:
    many = len(by_model(study.main)) > MOST_MODELS
    families = grouped(study.main, lambda run: run.family if many else "each model")
    for number, (name, runs) in enumerate(families.items(), 1):
        figure = _curves(by_dataset(runs), styles, lambda run: run.label)
        caption = f"Accuracy of {name} by depth. {_BANDS}"
        yield Picture(f"figure3-{number}" if len(families) > 1 else "figure3", caption, figure)


def figure_5(alike: Sequence[Run], styles: Mapping[str, LineStyle]) -> Picture:
    shared = {name: runs for name, runs in by_dataset(alike).items() if len(runs) > 1}
    figure = _curves(shared or by_dataset(alike), styles, lambda run: run.label)
    return Picture("figure5", f"Accuracy of models of about one size. {_BANDS}", figure)


def figure_7(study: Study) -> Picture:
    titled: dict[str, list[Run]] = {}
    for runs in study.ablations:
        title = f"{runs[0].model} on {runs[0].dataset}"
        titled[title if title not in titled else f"{title}, sample {len(titled) + 1}"] = runs
    styles = style.styles_for(run.variant for runs in study.ablations for run in runs)
    figure = _curves(titled, styles, lambda run: run.variant)
    return Picture("figure7", f"Variants of one model on the same rows. {_BANDS}", figure)


def heat_map(study: Study) -> Picture:
    models = by_model(study.main)
    sizes = [len(runs) + 1.5 for runs in models.values()]
    figure = Figure(figsize=(style.WIDTH, 0.2 * sum(sizes) + 0.8), layout="constrained")
    axes = figure.subplots(len(models), squeeze=False, sharex=True, height_ratios=sizes)[:, 0]
    lowest = min(min(style.heights(run.metrics["accuracy"])) for run in study.main)
    scale = ScalarMappable(Normalize(min(0.5, lowest), 1), "viridis")
    for panel, (model, runs) in zip(axes, models.items(), strict=True):
        for row, run in enumerate(runs):
            cells = np.array([run.metrics["accuracy"]], dtype=float)
            panel.pcolormesh(
                [*run.depths, 1],
                [row, row + 1],
                cells,
                norm=scale.norm,
                cmap=scale.cmap,
                rasterized=True,
            )
            if point := run.points.comprehension:
                middle = point.depth + 0.5 / run.n_layers
                panel.plot(middle, row + 0.5, "o", color="white", markeredgecolor="black")
        panel.set_yticks(np.arange(len(runs)) + 0.5, [style.folded(run.dataset) for run in runs])
        panel.set_ylim(len(runs), 0)
        panel.set_title(style.folded(model, 80), loc="left")
    axes[-1].set_xlabel(DEPTH)
    figure.colorbar(scale, ax=list(axes), label="Accuracy", fraction=0.03, aspect=35)
    caption = "Accuracy by dataset and depth. A dot marks comprehension: 0.7 for two labels."
    return Picture("heatmap", caption, figure)


def _curves(
    titled: Mapping[str, Sequence[Run]], styles: Mapping[str, LineStyle], name: Callable[[Run], str]
) -> Figure:
    figure, axes = style.panels(len(titled), 3, 1.75 if len(titled) > 2 else 2.6, sharey=True)
    for panel, (title, runs) in zip(axes, titled.items(), strict=True):
        for run in runs:
            pen, accuracy = styles[name(run)], style.heights(run.metrics["accuracy"])
            panel.plot(run.depths, accuracy, **pen.line)
            if band := run.band():
                low, high = zip(*filter(None, band), strict=True)
                panel.fill_between(run.depths, low, high, color=pen.colour, alpha=0.15, linewidth=0)
            for layer, converged in enumerate(run.result.training.converged if run.result else ()):
                if not converged:
                    panel.plot(run.depths[layer], accuracy[layer], "x", color="red")
        for chance in {run.result.statistics.chance for run in runs if run.result} - {None}:
            panel.axhline(chance or 0, color="#888888", linewidth=0.6, zorder=1)
        panel.set_title(style.folded(title))
        panel.set_xlim(0, 1)
        panel.grid()
    axes[0].set_ylim(min(axes[0].get_ylim()[0], 0.45), 1.01)
    figure.supxlabel(DEPTH, fontsize=9)
    figure.supylabel("Accuracy", fontsize=9)
    drawn = [run for runs in titled.values() for run in runs]
    looks = {key: pen.line for key, pen in styles.items() if key in map(name, drawn)}
    if not all(all(run.result.training.converged) for run in drawn if run.result):
        looks["Not converged"] = {"color": "red", "marker": "x", "linestyle": ""}
    style.add_legend(figure, looks)
    return figure
