"""Convergence and peak, model by model: the paper's figures 4 and 6."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cd_lightning.base import style
from cd_lightning.base.style import LineStyle, Picture
from cd_lightning.report.figures import footnote, mark_caveat
from cd_lightning.report.study import Run, by_dataset, by_model, grouped, score_words
from cd_lightning.runs.figure import LOWEST_R2

FEWEST_SPOKES = 3
MOST_DATASETS = 12
_MEASURES = {
    "concept_depth": "Concept depth",
    "converge": "Converge (depth)",
    "saturation": "Saturation (depth)",
}


def figure_4(runs: Sequence[Run], styles: Mapping[str, LineStyle]) -> Iterator[Picture]:
    for name, datasets in style.pages("figure4", list(by_dataset(runs).values()), MOST_DATASETS):
        yield _figure_4(name, [run for own in datasets for run in own], styles)


def _figure_4(file: str, runs: Sequence[Run], styles: Mapping[str, LineStyle]) -> Picture:
    models = by_model(runs)
    datasets = by_dataset(runs)
    measures = _measures(runs)
    offsets = {name: (at + 0.5) / len(models) * 0.8 - 0.4 for at, name in enumerate(models)}
    figure, axes = style.panels(len(measures), 1, 1.45, sharex=True)
    for panel, (measure, title) in zip(axes, measures.items(), strict=True):
        for place, own in enumerate(datasets.values()):
            for family in grouped(own, lambda run: (run.family, *run.departures)).values():
                places = [place + offsets[run.model] for run in family]
                panel.plot(
                    places,
                    [run.value_of(measure, math.nan) for run in family],
                    color="#888888",
                    lw=0.7,
                )
                for at, run in zip(places, family, strict=True):
                    _draw_point(panel, at, run, measure, styles[run.model])
            if place % 2:
                panel.axvspan(place - 0.5, place + 0.5, color="#F2F2F2", zorder=0, linewidth=0)
        panel.set_ylabel(style.folded(title, 22))
        panel.set_ylim(_floor(runs, measure) - 0.03, 1.03)
        panel.grid(axis="y")
    axes[-1].set_xlim(-0.5, len(datasets) - 0.5)
    names = [style.folded(own[0].heading, 18) for own in datasets.values()]
    axes[-1].set_xticks(range(len(names)), names, rotation=20, ha="right", rotation_mode="anchor")
    looks = {name: styles[name].mark | {"linestyle": ""} for name in models}
    style.add_legend(figure, looks)
    style.add_footer(figure, footnote(runs))
    has_lines = len(models) > len({run.family for run in runs})
    lines = (
        " A line joins a family's runs with like settings, from small to large."
        if has_lines
        else ""
    )
    caption = "Depths (layer over number of layers) and peak score, by dataset and model."
    return Picture(file, caption + lines + _about_marks(runs) + _sizes(models), figure)


def shared_datasets(runs: Sequence[Run]) -> list[str]:
    """The datasets that all of the models have."""
    count = len(by_model(runs))
    return [name for name, own in by_dataset(runs).items() if len(own) == count]


def figure_6(runs: Sequence[Run], styles: Mapping[str, LineStyle]) -> Iterator[Picture]:
    spokes = shared_datasets(runs)
    runs = [run for run in runs if run.dataset in spokes]
    models = by_model(runs)
    measures = _measures(runs)
    datasets = by_dataset(runs)
    headings = [style.folded(datasets[spoke][0].heading, 14) for spoke in spokes]
    angles = np.linspace(0, 2 * math.pi, len(spokes), endpoint=False)
    figure, axes = style.panels(len(measures), 3, 2.6, subplot_kw={"projection": "polar"})
    for panel, (measure, title) in zip(axes, measures.items(), strict=True):
        polar: Any = panel
        polar.set_theta_offset(math.pi / 2)
        polar.set_theta_direction(-1)
        for number, (name, own) in enumerate(models.items()):
            ring = [by_dataset(own)[spoke][0] for spoke in spokes]
            # A little apart, so that one model's bar does not hide another's.
            turned = angles + 0.05 * (number - (len(models) - 1) / 2)
            values = [run.value_of(measure, math.nan) for run in ring]
            panel.plot([*turned, turned[0]], [*values, values[0]], **styles[name].line, linewidth=1)
            for angle, run in zip(turned, ring, strict=True):
                _draw_point(panel, angle, run, measure, styles[name])
        panel.set_xticks(angles, [""] * len(spokes))
        for angle, name in zip(angles, headings, strict=True):  # Along the rim, and upright.
            turn = -math.degrees(angle) + (180 if math.cos(angle) < 0 else 0)
            place = {"rotation": turn, "ha": "center", "va": "center", "rotation_mode": "anchor"}
            panel.text(angle, 1.14 + 0.06 * name.count("\n"), name, place, fontsize=7)
        panel.set_ylim(0, 1.02)
        panel.set_yticks([0.25, 0.5, 0.75, 1], ["", "0.5", "", "1"], fontsize=style.SMALLEST)
        polar.set_rlabel_position(180 / len(spokes))
        polar.spines["polar"].set_visible(False)
        panel.set_title(title, pad=16 + 9 * headings[0].count("\n"))
    style.add_legend(figure, {name: styles[name].line | styles[name].mark for name in models})
    style.add_footer(figure, footnote(runs))
    caption = "Depths (layer over number of layers) and peak score, on the models' shared datasets."
    yield Picture("figure6", caption + _about_marks(runs), figure)


def _measures(runs: Sequence[Run]) -> dict[str, str]:
    """The titles of the depths that any of the runs has, and of the peak."""
    depths = {
        name: title for name, title in _MEASURES.items() if any(run.measure(name) for run in runs)
    }
    return depths | {"peak": f"Peak {score_words(runs)}"}


def _about_marks(runs: Sequence[Run]) -> str:
    text = ""
    if any(run.curve.interval for run in runs):
        text += " Bars are 95% intervals."
    measures = _measures(runs)
    if "saturation" in measures:
        text += (
            " Converge is the last layer at which accuracy changes by under 3%, and saturation "
            "the first within 3% of the highest accuracy."
        )
    if any(not run.measure(name) for run in runs for name in measures):
        text += " A run that lacks a point has no mark for it."
    return text


def _draw_point(panel: Axes, at: float, run: Run, measure: str, pen: LineStyle) -> None:
    if found := run.measure(measure):
        value, interval = found
        if interval:
            panel.plot([at, at], interval, color=pen.colour, linewidth=0.8, marker="")
        panel.plot(at, value, **pen.mark, markersize=3.5)
        mark_caveat(panel, run, at, value)


def _floor(runs: Sequence[Run], measure: str) -> float:
    if measure != "peak":
        return 0
    found = filter(None, (run.measure(measure) for run in runs))
    return max(LOWEST_R2, min([0.5, *(min(interval or [value]) for value, interval in found)]))


def _sizes(models: Mapping[str, Sequence[Run]]) -> str:
    sizes = []
    for name, runs in models.items():
        if count := runs[0].n_parameters:
            size = f"{count / 1e9:.3g}B" if count >= 999.5e6 else f"{count / 1e6:.3g}M"
            sizes.append(f"{name} has {size}")
    return f" Parameters: {', '.join(sizes)}." if sizes else ""
