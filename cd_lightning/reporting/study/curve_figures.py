"""The score against relative depth: the paper's figures 3, 5 and 7."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from matplotlib.axes import Axes

from cd_lightning.config.wording import capitalized
from cd_lightning.reporting import style
from cd_lightning.reporting.plot import LOWEST_R2
from cd_lightning.reporting.study.records import (
    Run,
    Study,
    by_dataset,
    by_model,
    grouped,
    score_name,
)
from cd_lightning.reporting.style import LineStyle, Picture

MOST_MODELS = 5  # With more, each family gets a figure of its own.
MOST_PANELS = 12
MOST_BANDS = 2  # More would blend into grey, so their intervals are drawn as bars.
DEPTH = "Depth (layer / number of layers)"
Panel = tuple[str, Sequence[Run]]


def figure_3(study: Study, styles: Mapping[str, LineStyle]) -> Iterator[Picture]:
    many = len(by_model(study.main)) > MOST_MODELS
    families = grouped(study.main, lambda run: run.family if many else "each model")
    for number, (family, runs) in enumerate(families.items(), 1):
        name = f"figure3-{number}" if len(families) > 1 else "figure3"
        yield from _pictures(name, family, by_dataset(runs), styles, lambda run: run.label)


def figure_5(alike: Sequence[Run], styles: Mapping[str, LineStyle]) -> Iterator[Picture]:
    shared = {name: runs for name, runs in by_dataset(alike).items() if len(runs) > 1}
    titled, subject = shared or by_dataset(alike), "models of about one size"
    return _pictures("figure5", subject, titled, styles, lambda run: run.label)


def figure_7(study: Study) -> Iterator[Picture]:
    titled: dict[str, list[Run]] = {}
    for runs in study.ablations:
        title = f"{runs[0].model} on {runs[0].dataset}"
        titled[title if title not in titled else f"{title}, sample {len(titled) + 1}"] = runs
    styles = style.styles_for(run.variant for runs in study.ablations for run in runs)
    subject = "one model's variants on the same rows"
    return _pictures("figure7", subject, titled, styles, lambda run: run.variant)


def _pictures(
    name: str,
    subject: str,
    titled: Mapping[str, Sequence[Run]],
    styles: Mapping[str, LineStyle],
    name_of: Callable[[Run], str],
) -> Iterator[Picture]:
    for own_name, panels in style.pages(name, list(titled.items()), MOST_PANELS):
        drawn = [run for _, runs in panels for run in runs]
        figure, axes = style.panels(len(panels), 3, 1.75 if len(panels) > 2 else 2.6, sharey=True)
        for panel, (title, runs) in zip(axes, panels, strict=True):
            _draw_panel(panel, runs, [styles[name_of(run)] for run in runs])
            told_apart = score_name(drawn) != score_name(runs)
            panel.set_title(style.folded(title + f" ({score_name(runs)})" * told_apart))
        floor = min(axes[0].get_ylim()[0], *(_chance(run) - 0.05 for run in drawn))
        axes[0].set_ylim(max(floor, LOWEST_R2), 1.01)
        figure.supxlabel(DEPTH, fontsize=8)
        figure.supylabel(score_name(drawn), fontsize=8)
        looks = {key: pen.line for key, pen in styles.items() if key in map(name_of, drawn)}
        if not all(all(run.result.training.converged) for run in drawn if run.result):
            looks["Not converged"] = {"color": "red", "marker": "x", "linestyle": ""}
        style.add_legend(figure, looks)
        yield Picture(own_name, _caption(subject, panels), figure)


def _draw_panel(panel: Axes, runs: Sequence[Run], pens: Sequence[LineStyle]) -> None:
    for number, (run, pen) in enumerate(zip(runs, pens, strict=True)):
        scores, band = style.heights(run.scores), run.band() or []
        panel.plot(run.depths, scores, **pen.line)
        low, high = style.edges(band)
        if band and len(runs) <= MOST_BANDS:
            panel.fill_between(run.depths, low, high, color=pen.colour, alpha=0.18, linewidth=0)
        elif band:  # Each line at layers of its own, so that the bars do not hide each other.
            some = slice(number % run.n_layers, None, max(len(runs), run.n_layers // 5))
            panel.vlines(run.depths[some], low[some], high[some], color=pen.colour, linewidth=0.7)
        if point := run.concept_depth:
            panel.plot(point.depth, point.score, "o", color=pen.colour, mec="black", mew=0.6)
        for layer, converged in enumerate(run.result.training.converged if run.result else ()):
            if not converged:
                panel.plot(run.depths[layer], scores[layer], "x", color="red")
    for chance in {run.chance for run in runs} - {None}:
        panel.axhline(chance or 0, color="#888888", linewidth=0.6, zorder=1)
    panel.set_xlim(-0.02, 1)
    panel.grid()


def _chance(run: Run) -> float:
    return 0.5 if run.chance is None else run.chance


def _caption(subject: str, panels: Sequence[Panel]) -> str:
    """Names only what is drawn."""
    drawn = [run for _, runs in panels for run in runs]
    kinds = {len(runs) <= MOST_BANDS for _, runs in panels if any(run.band() for run in runs)}
    marks = " and ".join("bands" if each else "bars" for each in sorted(kinds, reverse=True))
    parts = {
        f"{score_name(drawn)} of {subject}, by depth.": True,
        "Dots mark the concept depth.": any(run.concept_depth for run in drawn),
        f"{capitalized(marks)} are 95% intervals.": bool(marks),
        "The grey line is chance.": any(run.chance is not None for run in drawn),
    }
    return " ".join(words for words, applies in parts.items() if applies)
