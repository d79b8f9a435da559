"""Scores as colours, with a row for each run: by dataset or by span, and by depth."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from cd_lightning.base import style
from cd_lightning.base.style import Picture
from cd_lightning.config.fields import Tag
from cd_lightning.config.settings import PAPERS_SITE
from cd_lightning.report.figures import DAGGER, DEPTH, caveats_note, footnote, numbered, score_name
from cd_lightning.report.study import USUAL, Run, Study, by_model, grouped
from cd_lightning.report.variants import setting_departures

MOST_ROWS = 36  # With the panels' titles, as many fit on a page.
TITLE_ROWS = 1.5  # The room that a panel's title takes, in rows.
ROW_HEIGHT = 0.2  # Inches.
LABEL_LETTERS = 40
COLOURS = "viridis"


def heat_maps(study: Study) -> Iterator[Picture]:
    """A panel for each model, with a row for each dataset."""
    models = by_model(study.main)
    runs = [run for own in models.values() for run in own]
    floor = _colour_floor(runs)
    n_datasets = max(map(len, models.values()))
    models_per_page = max(1, MOST_ROWS // (n_datasets + 2))
    rows_per_page = models_per_page * min(n_datasets, MOST_ROWS)
    for name, own in style.pages("heatmap", runs, rows_per_page, even=False):
        figure = _heat_map(by_model(own), attrgetter("heading"), floor)
        style.add_footer(figure, footnote(own))
        yield Picture(name, f"{score_name(own)} by dataset and depth.{_note_on_dots(own)}", figure)


def span_maps(study: Study) -> Iterator[Picture]:
    """Heat maps of the runs of one model and dataset that differ only in site, span or pooling."""
    ours = (run for run in study.distinct if run.result)
    alike = grouped(ours, lambda run: (run.model, run.dataset, *_other_departures(run)))
    maps = [runs for runs in alike.values() if len(set(map(_place_read, runs))) > 1]
    for map_name, runs in zip(numbered("spans", len(maps)), maps, strict=True):
        first = runs[0]
        title = ", ".join([f"{first.model} on {first.dataset}", *_other_departures(first)])
        floor = _colour_floor(runs)
        for name, own in style.pages(map_name, runs, MOST_ROWS):
            figure = _heat_map({title: own}, _span_row, floor, by_layer=True)
            style.add_footer(figure, caveats_note(own))
            caption = f"{score_name(own)} by layer and by where the prompt is read."
            yield Picture(name, caption + _note_on_dots(own), figure)


def _span_row(run: Run) -> str:
    """Where the run reads, after any name that a sweep gave it."""
    is_named = run.variant != USUAL and run.departures_beyond(run.variant)
    return f"{run.variant}: {_place_read(run)}" if is_named else _place_read(run)


def _other_departures(run: Run) -> list[str]:
    """The departures that are not about where the prompt is read."""
    assert run.result is not None
    of_reading = setting_departures(run.result, Tag.READ)
    return [each for each in run.departures if each not in of_reading]


def _place_read(run: Run) -> str:
    assert run.result is not None
    settings = run.result.settings
    site = "" if settings.site == PAPERS_SITE else f", {settings.site}"
    token = " token" if settings.pooling in ("first", "last") else ""
    return f"{settings.span}, {settings.pooling}{token}{site}"


def _note_on_dots(runs: Sequence[Run]) -> str:
    return " A dot marks the concept depth." if any(run.concept_depth for run in runs) else ""


def _colour_floor(runs: Sequence[Run]) -> float:
    """The score at which the colours start, which all pages of a map share. They end at 1."""
    scores = (score for run in runs for score in run.curve.values if score is not None)
    return max(0, min([0.5, *scores]))


def _heat_map(
    titled: Mapping[str, Sequence[Run]],
    name_of: Callable[[Run], str],
    floor: float,
    by_layer: bool = False,
) -> Figure:
    """Draws a panel for each title, with a row for each run."""
    sizes = [len(runs) + TITLE_ROWS for runs in titled.values()]
    figure = Figure(figsize=(style.WIDTH, ROW_HEIGHT * sum(sizes) + 0.8), layout="constrained")
    axes = figure.subplots(len(titled), squeeze=False, sharex=True, height_ratios=sizes)[:, 0]
    norm = Normalize(floor, 1)
    for panel, (title, runs) in zip(axes, titled.items(), strict=True):
        for row, run in enumerate(runs):
            _draw_row(panel, row, run, norm, by_layer)
        labels = [
            style.folded(name_of(run), LABEL_LETTERS, lines=2)
            + (f" {DAGGER}" if run.caveats else "")
            for run in runs
        ]
        panel.set_yticks(np.arange(len(runs)) + 0.5, labels, linespacing=0.9)
        panel.set_ylim(len(runs), 0)
        panel.set_title(style.folded(title, 64), loc="left")
    axes[-1].set_xlabel("Layer" if by_layer else DEPTH)
    label = score_name(run for runs in titled.values() for run in runs)
    aspect = min(35, 3 * sum(sizes))
    colours = ScalarMappable(norm, COLOURS)
    figure.colorbar(colours, ax=list(axes), label=label, fraction=0.03, aspect=aspect)
    return figure


def _draw_row(panel: Axes, row: int, run: Run, scale: Normalize, by_layer: bool) -> None:
    unit = 1 if by_layer else 1 / run.n_layers
    edges = unit * (np.arange(run.n_layers + 1) - 0.5)
    panel.pcolormesh(
        edges,
        [row, row + 1],
        [run.curve.array],
        norm=scale,
        cmap=COLOURS,
        edgecolors="face",  # Hides the seams that viewers of PDF draw.
        linewidth=0.2,
    )
    if point := run.concept_depth:
        panel.plot(unit * point.layer, row + 0.5, "o", color="white", markeredgecolor="black")
