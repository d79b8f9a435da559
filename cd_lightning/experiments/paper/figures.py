"""The paper's figures 1, 3, 5 and 7: the states in two dimensions, and scores against depth."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from cd_lightning.base import style
from cd_lightning.base.style import LineStyle, Picture
from cd_lightning.config.errors import InputError
from cd_lightning.report.contrasts import of_like_size, smallest_first
from cd_lightning.report.figures import Pens, curve_pictures, numbered
from cd_lightning.report.study import Run, Study, by_dataset, by_model, grouped
from cd_lightning.runs.record import PROJECTION
from cd_lightning.runs.scores import Projection
from cd_lightning.stats.arrays import Array

COLUMNS = 6
MOST_LAYERS = 42
MOST_CLASSES = 21  # That a legend names.
MOST_MODELS = 5  # With more, each family gets a figure of its own.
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
        value = run.curve.values[layer]
        score = "" if value is None else f": {value:z.3f}"
        panel.set_title(f"Layer {layer}{score}", fontsize=style.SMALLEST, pad=2)
    style.add_footer(figure, run.title, run.caveats_in_words)
    if not classes:
        target = str(run.source.label_column).partition(", ")[0]
        figure.colorbar(dots, ax=axes, label=style.folded(target), fraction=0.02)
    elif len(classes) <= MOST_CLASSES:
        pairs = zip(classes, styles, strict=True)
        style.add_legend(figure, {each: pen.mark | {"linestyle": ""} for each, pen in pairs})
    caption = (
        f"The first two principal components of {len(labels)} test rows' states, with each layer's "
        f"{run.score_words}. A probe uses all directions, so it may separate labels that "
        "overlap here."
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
    content = run.result.files.get(PROJECTION, b"") if run.result else b""
    with suppress(ValueError):
        if content.count(b"\n") > 1:
            return Projection.from_csv(content, run.n_layers)
    raise InputError(f"{run.path.parent} lacks its {PROJECTION}, or that is damaged. Run it again.")


def figure_3(study: Study, pens: Pens) -> Iterator[Picture]:
    many = len(by_model(study.main)) > MOST_MODELS
    families = grouped(study.main, lambda run: run.family if many else "each model")
    for name, (family, runs) in zip(
        numbered("figure3", len(families)), families.items(), strict=True
    ):
        panels = list(by_dataset(runs).values())
        yield from curve_pictures(name, family, panels, pens.of_model)


def figure_5(alike: Sequence[Run], pens: Pens) -> Iterator[Picture]:
    panels = list(by_dataset(alike).values())
    shared = [runs for runs in panels if len(runs) > 1]
    return curve_pictures("figure5", "models of about one size", shared or panels, pens.of_model)


def figure_7(study: Study, pens: Pens) -> Iterator[Picture]:
    same_rows = all(len({run.rows for run in cell}) == 1 for cell in study.varied)
    subject = f"one model's variants{' ' if same_rows else ', not all '}on the same rows"
    return curve_pictures(
        "figure7",
        subject,
        study.varied,
        pens.of_variant,
        name_of=attrgetter("variant"),
        title_of=lambda run: f"{run.model} on {run.heading}",
    )


def like_sized(runs: Sequence[Run]) -> list[Run]:
    """All runs of the largest set of models that have about one size and different families."""
    models = smallest_first([own[0] for own in by_model(runs).values()])
    best: dict[str, str] = {}
    for at, smallest in enumerate(models):
        by_family: dict[str, str] = {}
        for run in of_like_size(smallest, models[at:]):
            by_family.setdefault(run.family, run.model)
        best = max(best, by_family, key=len)
    return [run for run in runs if run.model in best.values()] if len(best) > 1 else []
