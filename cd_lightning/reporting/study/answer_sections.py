"""Runs on the LLM's own answers in a report: a section for each, and one table of them all."""

from collections.abc import Iterator
from functools import partial

from cd_lightning.analysis.points import Place
from cd_lightning.base import style
from cd_lightning.base.style import Picture
from cd_lightning.reporting import terminal
from cd_lightning.reporting.pictures import curve_caption
from cd_lightning.reporting.plot import curve_figure
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.study.cautions import messages
from cd_lightning.reporting.study.labels import footnote
from cd_lightning.reporting.study.pens import Pens
from cd_lightning.reporting.study.records import Run, Study
from cd_lightning.reporting.study.run_tables import Row, table_of_runs
from cd_lightning.reporting.study.sections import Section, numbered
from cd_lightning.reporting.study.table import Table


def answer_sections(study: Study, pens: Pens) -> list[Section]:
    runs = [run for run in study.runs if run.is_on_own_answers]
    names = numbered("answers", len(runs))
    return [_section(name, run, pens) for name, run in zip(names, runs, strict=True)]


def _section(name: str, run: Run, pens: Pens) -> Section:
    result = run.result
    assert result is not None
    verdict = result.significance.verdict
    return Section(
        name=name,
        kind="Own answers",
        title=f"Own answers of {run.title}",
        sentence=verdict.sentence if verdict else _untested(result),
        draw=partial(_picture, name, run, result, pens.of_model(run).colour),
        warnings=messages(result.warnings, (result.llm, result.dataset)),
        tables=[],
        remarks=terminal.answered(result.responses),
        is_narrow=True,
    )


def _untested(result: Result) -> str:
    """The sentence of a run without statistics, which has no verdict."""
    depth = terminal.conclusion(result)[0].removesuffix(".")
    return f"{depth}. Whether the probe beats the model's confidence was not tested."


def _picture(name: str, run: Run, result: Result, colour: str) -> Picture:
    figure = curve_figure(result, colour=colour)
    figure.axes[0].title.set_text(style.folded(run.title, style.COLUMN_LETTERS))
    about_labels = "The labels are whether the model's own response is right."
    caption = f"{curve_caption(result)} {about_labels} {footnote([run], lambda run: run.variant)}"
    return Picture(name, caption.strip(), figure)


def answers_table(study: Study) -> Table:
    caption = (
        "Runs on the model's own answers: the share of its responses that are right, and the "
        "probes' peak AUC. Then come the AUC of the model's confidence and of a guess from the "
        "reference alone, each with the first layer that is significantly above it. Each model has "
        "its own labels."
    )
    return table_of_runs("own-answers", caption, study.runs, _answer_rows)


def _answer_rows(run: Run) -> Iterator[Row]:
    result = run.result
    if result is None or (responses := result.responses) is None:
        return

    def first_layer(place: Place | None) -> str | None:
        if not result.settings.statistics:
            return "not tested"
        return "none" if place is None else str(place.layer)

    yield {
        "responses": responses.n_rows,
        "right": responses.share_right,
        "cut off": responses.n_cut_off,
        "empty": responses.n_empty,
        "peak AUC": run.metrics["auc"].top,
        "confidence": result.baselines.confidence,
        "beats confidence": first_layer(result.significance.beats_confidence),
        "reference": result.baselines.reference,
        "beats reference": first_layer(result.significance.beats_reference),
    }
