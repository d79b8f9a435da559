"""Scores as colours, with a row for each run: by dataset or by span, and by depth."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from cd_lightning.config.wording import shown
from cd_lightning.reporting import style
from cd_lightning.reporting.study.curve_figures import DEPTH
from cd_lightning.reporting.study.records import Run, Study, by_model, grouped, score_name
from cd_lightning.reporting.style import Picture

MOST_ROWS = 36  # With the panels' titles, as many fit on a page.


def heat_maps(study: Study) -> Iterator[Picture]:
    runs = [run for own in by_model(study.main).values() for run in own]
    per_model = max(map(len, by_model(runs).values()))
    most = max(1, MOST_ROWS // (per_model + 2)) * min(per_model, MOST_ROWS)
    for name, own in style.pages("heatmap", runs, most, even=False):
        figure = _heat_map(grouped(own, lambda run: run.label), lambda run: run.dataset, runs)
        yield Picture(name, f"{score_name(own)} by dataset and depth.{_dots(own)}", figure)


def span_maps(study: Study) -> Iterator[Picture]:
    """For runs of one model and dataset that differ only in their site, span or pooling."""

    def rest(run: Run) -> object:
        others = (each for each in run.departures if not re.match("(site|span) |.* pooling$", each))
        return run.model, run.dataset, *others

    alike = grouped((run for run in study.distinct if run.result), rest).values()
    maps = [runs for runs in alike if len({_where(run) for run in runs}) > 1]
    for number, runs in enumerate(maps, 1):
        for name, own in style.pages(
            f"spans-{number}" if len(maps) > 1 else "spans", runs, MOST_ROWS
        ):
            titled = {f"{runs[0].model} on {runs[0].dataset}": list(own)}
            caption = f"{score_name(own)} by layer and by where the prompt is read.{_dots(own)}"
            yield Picture(name, caption, _heat_map(titled, _where, runs, by_layer=True))


def _where(run: Run) -> str:
    assert run.result is not None
    settings = run.result.settings
    site = "" if settings.site == "mlp_input" else f", {settings.site}"
    token = " token" * (settings.pooling in ("first", "last"))
    return f"{settings.span}, {settings.pooling}{token}{site}"


def _dots(runs: Sequence[Run]) -> str:
    return " A dot marks the concept depth." * any(run.concept_depth for run in runs)


def _heat_map(
    titled: dict[str, list[Run]],
    name_of: Callable[[Run], str],
    on_scale: Sequence[Run],
    by_layer: bool = False,
) -> Figure:
    """A panel for each title, with a row for each of its runs."""
    sizes = [len(runs) + 1.5 for runs in titled.values()]
    figure = Figure(figsize=(style.WIDTH, 0.2 * sum(sizes) + 0.8), layout="constrained")
    axes = figure.subplots(len(titled), squeeze=False, sharex=True, height_ratios=sizes)[:, 0]
    lowest = np.nanmin([0.5, *(each for run in on_scale for each in style.heights(run.scores))])
    scale = ScalarMappable(Normalize(max(0, lowest), 1), "viridis")
    for panel, (title, runs) in zip(axes, titled.items(), strict=True):
        for row, run in enumerate(runs):
            edges = np.arange(run.n_layers + 1.0)
            edges = edges - 0.5 if by_layer else edges / run.n_layers
            cells = np.array([run.scores], dtype=float)
            # An edge of the cell's own colour hides the seams that viewers of PDF draw.
            looks = {"norm": scale.norm, "cmap": scale.cmap, "edgecolors": "face", "linewidth": 0.2}
            panel.pcolormesh(edges, [row, row + 1], cells, **looks)
            if point := run.concept_depth:
                middle = edges[point.layer : point.layer + 2].mean()
                panel.plot(middle, row + 0.5, "o", color="white", markeredgecolor="black")
        panel.set_yticks(np.arange(len(runs)) + 0.5, [shown(name_of(run), 36) for run in runs])
        panel.set_ylim(len(runs), 0)
        panel.set_title(style.folded(title, 80), loc="left")
    axes[-1].set_xlabel("Layer" if by_layer else DEPTH)
    label = score_name(run for runs in titled.values() for run in runs)
    figure.colorbar(
        scale, ax=list(axes), label=label, fraction=0.03, aspect=min(35, 3 * sum(sizes))
    )
    return figure
