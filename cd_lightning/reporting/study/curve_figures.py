"""The score against relative depth: the paper's figures 3, 5 and 7."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from matplotlib.axes import Axes

from cd_lightning.base import style
from cd_lightning.base.style import LineStyle, Picture
from cd_lightning.config.wording import capitalized
from cd_lightning.reporting.plot import LOWEST_R2
from cd_lightning.reporting.study.labels import footnote, score_name
from cd_lightning.reporting.study.pens import Pens
from cd_lightning.reporting.study.records import (
    Run,
    Study,
    by_dataset,
    by_model,
    grouped,
)
from cd_lightning.reporting.study.sections import numbered

MOST_MODELS = 5  # With more, each family gets a figure of its own.
MOST_PANELS = 12
MOST_BANDS = 2  # More would blend into grey, so their intervals are drawn as bars.
DEPTH = "Depth (layer / number of layers)"
Panel = tuple[str, Sequence[Run]]
"""What a panel's title has before the dataset, and its runs."""


@dataclass(frozen=True)
class _Lines:
    """What a figure's lines stand for: each one's name in the legend, and its style."""

    name_of: Callable[[Run], str]
    style_of: Callable[[Run], LineStyle]


def _models(pens: Pens) -> _Lines:
    return _Lines(attrgetter("model"), pens.of_model)


def figure_3(study: Study, pens: Pens) -> Iterator[Picture]:
    many = len(by_model(study.main)) > MOST_MODELS
    families = grouped(study.main, lambda run: run.family if many else "each model")
    for name, (family, runs) in zip(
        numbered("figure3", len(families)), families.items(), strict=True
    ):
        panels = [("", own) for own in by_dataset(runs).values()]
        yield from _pictures(name, family, panels, _models(pens))


def figure_5(alike: Sequence[Run], pens: Pens) -> Iterator[Picture]:
    panels = [("", runs) for runs in by_dataset(alike).values()]
    shared = [panel for panel in panels if len(panel[1]) > 1]
    return _pictures("figure5", "models of about one size", shared or panels, _models(pens))


def figure_7(study: Study, pens: Pens) -> Iterator[Picture]:
    panels = [(f"{cell[0].model} on ", cell) for cell in study.cells if len(cell) > 1]
    same_rows = all(len({run.rows for run in cell}) == 1 for _, cell in panels)
    subject = f"one model's variants{' ' if same_rows else ', not all '}on the same rows"
    return _pictures("figure7", subject, panels, _Lines(attrgetter("variant"), pens.of_variant))


def target_figures(study: Study, pens: Pens) -> Iterator[Picture]:
    """A panel for each target of the regressions that have several."""
    runs = [each for run in study.main for each in run.by_target()]
    panels = [("", own) for own in grouped(runs, lambda run: (run.dataset, run.target)).values()]
    return _pictures("targets", "each target alone", panels, _models(pens))


def _pictures(name: str, subject: str, panels: Sequence[Panel], lines: _Lines) -> Iterator[Picture]:
    for own_name, own in style.pages(name, panels, MOST_PANELS):
        drawn = [run for _, runs in own for run in runs]
        figure, axes = style.panels(len(own), 3, 1.75 if len(own) > 2 else 2.6, sharey=True)
        for panel, (start, runs) in zip(axes, own, strict=True):
            _draw_panel(panel, runs, list(map(lines.style_of, runs)))
            panel.set_title(style.folded(start + runs[0].heading))
        floor = min(axes[0].get_ylim()[0], *(_chance(run) - 0.05 for run in drawn))
        axes[0].set_ylim(max(floor, LOWEST_R2), 1.01)
        figure.supylabel(score_name(drawn), fontsize=8)
        style.add_footer(figure, DEPTH, footnote(drawn, lines.name_of))
        style.add_legend(figure, _legend(drawn, lines))
        yield Picture(own_name, _caption(subject, own), figure)


def _legend(drawn: Sequence[Run], lines: _Lines) -> dict[str, dict[str, Any]]:
    looks = {}
    for name, runs in grouped(drawn, lines.name_of).items():
        looks[name] = _look(lines.style_of(runs[0]))
        if len({lines.style_of(run).colour for run in runs}) > 1:  # A variant of several models.
            looks[name]["color"] = style.GREY
    if not all(all(run.result.training.converged) for run in drawn if run.result):
        looks["Not converged"] = {"color": "red", "marker": "x", "linestyle": ""}
    return looks


def _draw_panel(panel: Axes, runs: Sequence[Run], line_styles: Sequence[LineStyle]) -> None:
    for number, (run, line_style) in enumerate(zip(runs, line_styles, strict=True)):
        scores = style.heights(run.scores)
        band = run.band() or []
        # Each line has its bars and markers at other layers, so that they do not overlap.
        some = slice(number % run.n_layers, None, max(len(runs), run.n_layers // 5))
        panel.plot(run.depths, scores, markevery=some, **_look(line_style))
        low, high = style.edges(band)
        if band and len(runs) <= MOST_BANDS:
            panel.fill_between(
                run.depths, low, high, color=line_style.colour, alpha=0.18, linewidth=0
            )
        elif band:
            panel.vlines(
                run.depths[some], low[some], high[some], color=line_style.colour, linewidth=0.7
            )
        if point := run.concept_depth:
            panel.plot(point.depth, point.score, "o", color=line_style.colour, mec="black", mew=0.6)
        for layer, converged in enumerate(run.result.training.converged if run.result else ()):
            if not converged:
                panel.plot(run.depths[layer], scores[layer], "x", color="red")
    for chance in {run.chance for run in runs} - {None}:
        panel.axhline(chance or 0, color="#888888", linewidth=0.6, zorder=1)
    panel.set_xlim(-0.02, 1)
    panel.grid()


def _look(line_style: LineStyle) -> dict[str, Any]:
    """Variants may share their model's colour, so their lines have markers too."""
    if line_style.pattern is None:
        return line_style.line
    return line_style.line | line_style.mark | {"markersize": 3.5, "markerfacecolor": "white"}


def _chance(run: Run) -> float:
    return 0.5 if run.chance is None else run.chance


def _caption(subject: str, panels: Sequence[Panel]) -> str:
    """A caption that explains only the marks that the panels have."""
    drawn = [run for _, runs in panels for run in runs]
    sizes = [len(runs) for _, runs in panels if any(run.band() for run in runs)]
    interval_marks = []
    if any(size <= MOST_BANDS for size in sizes):
        interval_marks.append("bands")
    if any(size > MOST_BANDS for size in sizes):
        interval_marks.append("bars")
    sentences = [f"{score_name(drawn)} of {subject}, by depth."]
    if any(run.concept_depth for run in drawn):
        sentences.append("Dots mark the concept depth.")
    if interval_marks:
        sentences.append(f"{capitalized(' and '.join(interval_marks))} are 95% intervals.")
    if any(run.chance is not None for run in drawn):
        sentences.append("The grey line is chance.")
    return " ".join(sentences)
