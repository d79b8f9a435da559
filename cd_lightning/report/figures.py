"""Curves of many runs against depth, and the colours and footnotes that all figures share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from matplotlib.axes import Axes

from cd_lightning.base import style
from cd_lightning.base.style import LineStyle, Picture, styles_for
from cd_lightning.config.wording import capitalized, listed
from cd_lightning.report.study import (
    Run,
    Study,
    by_dataset,
    by_model,
    caveats_of,
    grouped,
    score_words,
)
from cd_lightning.runs.figure import LOWEST_R2

MOST_NAMED = 6
MOST_PANELS = 12
MOST_BANDS = 2  # More would blend into grey, so their intervals are drawn as bars.
DAGGER = "†"
DEPTH = "Depth (layer / number of layers)"


class Pens:
    """A model keeps its colour throughout a report, and a variant its dashes."""

    def __init__(self, study: Study) -> None:
        self.models = styles_for([*by_model(study.runs), *(each.model for each in study.probed)])
        cells = study.varied
        usual_first = [cell[0] for cell in cells] + [run for cell in cells for run in cell[1:]]
        self._variants = styles_for(run.variant for run in usual_first)
        self._with_variants = {(run.model, run.dataset) for run in usual_first}

    def of_model(self, run: Run) -> LineStyle:
        return self.models[run.model]

    def of_variant(self, run: Run) -> LineStyle:
        """A run's line beside its variants. With only one model, the colour is free for them."""
        if (run.model, run.dataset) not in self._with_variants:
            return self.of_model(run)
        variant = self._variants[run.variant].number
        colour = self.of_model(run).number if len(self.models) > 1 else variant
        return LineStyle(colour, pattern=variant)


def score_name(runs: Iterable[Run]) -> str:
    return capitalized(score_words(runs))


def footnote(runs: Sequence[Run], name_of: Callable[[Run], str] = attrgetter("model")) -> str:
    """What a figure must say of its runs, beyond their names and their datasets' headings."""
    notes = [scores_note(runs), _settings_note(runs, name_of), caveats_note(runs)]
    return " ".join(filter(None, notes))


def scores_note(runs: Sequence[Run]) -> str:
    """Says where the runs' scores are not of one metric, or not of the same labels."""
    return f"{_metrics_note(runs)} {_labels_note(runs)}".strip() if runs else ""


def caveats_note(runs: Sequence[Run]) -> str:
    labels = "; ".join(caveats_of(runs))
    return labels and f"{DAGGER} Has one or more of these caveats (see the overview): {labels}."


def mark_caveat(panel: Axes, run: Run, x: float, y: float) -> None:
    """Puts a dagger beside a run's point, if the run has a caveat."""
    if run.caveats:
        panel.annotate(DAGGER, (x, y), (2.5, 2), textcoords="offset points", size=style.SMALLEST)


def _labels_note(runs: Sequence[Run]) -> str:
    sentences = []
    for words, alike in grouped(runs, lambda run: run.own_labels and run.own_labels.words).items():
        datasets = [name for name, own in by_dataset(alike).items() if len(by_model(own)) > 1]
        if words and datasets:
            sentences.append(f"On {_first_few(datasets)}, the labels differ by model: {words}.")
    return " ".join(sentences)


def _metrics_note(runs: Sequence[Run]) -> str:
    """Says which score each run has, if they differ in that."""
    by_words = grouped(runs, lambda run: run.score_words)
    commonest = max(by_words, key=lambda words: len(by_words[words]))
    datasets = by_dataset(runs)
    others = []
    for words, own in by_words.items():
        if words == commonest:
            continue
        subjects = []
        for dataset, of_dataset in by_dataset(own).items():
            is_whole = len(of_dataset) == len(datasets[dataset])
            subjects += [dataset] if is_whole else [run.title for run in of_dataset]
        others.append(f"{words} for {_first_few(subjects)}")
    return f"The score is {commonest}, but {', and '.join(others)}." if others else ""


def _settings_note(runs: Sequence[Run], name_of: Callable[[Run], str]) -> str:
    """Says which runs have settings that neither `name_of` nor their dataset's heading gives."""
    having: dict[str, list[Run]] = {}
    for run in runs:
        for departure in run.departures_beyond(name_of(run)):
            having.setdefault(departure, []).append(run)
    by_name = grouped(runs, name_of)
    sentences = []
    for departure, own in having.items():
        subjects = []
        for name, named in grouped(own, name_of).items():
            if len(named) == len(by_name[name]):
                subjects.append(name)
            else:
                subjects += dict.fromkeys(f"{name} on {run.dataset}" for run in named)
        who = "all runs" if len(own) == len(runs) else _first_few(subjects)
        sentences.append(f"{capitalized(departure)}: {who}.")
    return " ".join(sentences)


def _first_few(names: Sequence[str]) -> str:
    return listed(names, MOST_NAMED, show=str)  # Whole, since a cut could make two alike.


def target_figures(study: Study, pens: Pens) -> Iterator[Picture]:
    """A panel for each target of the regressions that have several."""
    runs = [each for run in study.main for each in run.by_target()]
    panels = list(grouped(runs, lambda run: (run.dataset, run.target)).values())
    return curve_pictures("targets", "each target alone", panels, pens.of_model)


def curve_pictures(
    name: str,
    subject: str,
    panels: Sequence[Sequence[Run]],
    style_of: Callable[[Run], LineStyle],
    name_of: Callable[[Run], str] = attrgetter("model"),
    title_of: Callable[[Run], str] = attrgetter("heading"),
) -> Iterator[Picture]:
    """Draws the runs' scores against depth.

    `name_of` gives a line's name in the legend, and `title_of` a panel's title from its first run.
    """
    for own_name, own in style.pages(name, panels, MOST_PANELS):
        drawn = [run for runs in own for run in runs]
        figure, axes = style.panels(len(own), 3, 1.75 if len(own) > 2 else 2.6, sharey=True)
        for panel, runs in zip(axes, own, strict=True):
            _draw_panel(panel, runs, style_of)
            panel.set_title(style.folded(title_of(runs[0]), 28))
        chances = (0.5 if run.curve.chance is None else run.curve.chance for run in drawn)
        floor = min(axes[0].get_ylim()[0], *(chance - 0.05 for chance in chances))
        axes[0].set_ylim(max(floor, LOWEST_R2), 1.01)
        figure.supylabel(score_name(drawn), fontsize=8)
        style.add_footer(figure, DEPTH, footnote(drawn, name_of))
        style.add_legend(figure, _legend(grouped(drawn, name_of), style_of))
        yield Picture(own_name, _caption(subject, own), figure)


def _legend(
    named: dict[str, list[Run]], style_of: Callable[[Run], LineStyle]
) -> dict[str, dict[str, Any]]:
    looks = {}
    for name, runs in named.items():
        looks[name] = _look(style_of(runs[0]))
        if len({style_of(run).colour for run in runs}) > 1:  # A variant of several models.
            looks[name]["color"] = style.GREY
    if any(run.unconverged for runs in named.values() for run in runs):
        looks["Not converged"] = {"color": "red", "marker": "x", "linestyle": ""}
    return looks


def _draw_panel(panel: Axes, runs: Sequence[Run], style_of: Callable[[Run], LineStyle]) -> None:
    for number, run in enumerate(runs):
        line_style = style_of(run)
        scores = run.curve.array
        band = run.curve.interval or []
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
        marked = point.layer if point else run.curve.peak or 0
        mark_caveat(panel, run, run.depths[marked], scores[marked])
        for layer in run.unconverged:
            panel.plot(run.depths[layer], scores[layer], "x", color="red")
    for chance in {run.curve.chance for run in runs} - {None}:
        panel.axhline(chance or 0, color="#888888", linewidth=0.6, zorder=1)
    panel.set_xlim(-0.02, 1)
    panel.grid()


def _look(line_style: LineStyle) -> dict[str, Any]:
    """Variants may share their model's colour, so their lines have markers too."""
    if line_style.pattern is None:
        return line_style.line
    return line_style.line | line_style.mark | {"markersize": 3.5, "markerfacecolor": "white"}


def _caption(subject: str, panels: Sequence[Sequence[Run]]) -> str:
    """A caption that explains only the marks that the panels have."""
    drawn = [run for runs in panels for run in runs]
    sizes = [len(runs) for runs in panels if any(run.curve.interval for run in runs)]
    interval_marks = []
    if any(size <= MOST_BANDS for size in sizes):
        interval_marks.append("bands")
    if any(size > MOST_BANDS for size in sizes):
        interval_marks.append("bars")
    sentences = [f"{score_name(drawn)} of the probes by depth, for {subject}."]
    if any(run.concept_depth for run in drawn):
        sentences.append("Filled dots mark the concept depth.")
    if interval_marks:
        sentences.append(f"{capitalized(' and '.join(interval_marks))} are 95% intervals.")
    if any(run.curve.chance is not None for run in drawn):
        sentences.append("The grey line is chance.")
    return " ".join(sentences)


def numbered(name: str, count: int) -> Iterable[str]:
    """The names of `count` things of a kind: spans, or else spans-1, spans-2 and so on."""
    return [name] if count == 1 else [f"{name}-{number + 1}" for number in range(count)]
