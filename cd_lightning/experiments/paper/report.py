"""The paper's figures and tables in a report, with notes on those that the runs do not allow."""

import math
from collections.abc import Iterator

from cd_lightning.config.wording import capitalized
from cd_lightning.experiments.paper import difficulty
from cd_lightning.experiments.paper.anchor.record import ANCHOR
from cd_lightning.experiments.paper.authors import is_authors_file, read_authors
from cd_lightning.experiments.paper.figures import (
    figure_1,
    figure_3,
    figure_5,
    figure_7,
    like_sized,
)
from cd_lightning.experiments.paper.point_figures import (
    FEWEST_SPOKES,
    MOST_DATASETS,
    figure_4,
    figure_6,
    shared_datasets,
)
from cd_lightning.report.chapters import Chapter, FileKind, Report
from cd_lightning.report.figures import numbered
from cd_lightning.report.study import Run, Study
from cd_lightning.report.tables import Row, Table, mean_of, table_of_runs
from cd_lightning.runs.record import PROJECTION
from cd_lightning.stats.metrics import METRICS

PLACES = {"first": 0.0, "25%": 0.25, "50%": 0.5, "67%": 0.67, "83%": 0.83, "last": 1.0}


def _add_to(report: Report) -> None:
    study = report.study
    makers = (difficulty.table_2, difficulty.table_5, difficulty.correlations, table_3)
    report.tables.extend(make(study) for make in makers)
    if study.runs:
        if not study.only_result:
            _add_figures_3_to_7(report)
        _add_figure_1(report)
    if len(study.runs) > 1 and not study.of_kind(difficulty.NamedAnchor):
        report.notes.append("No table2 or table5: no model was asked the datasets' questions.")


def _add_figure_1(report: Report) -> None:
    """Figure 1 shows the runs that were asked for, or else the one with the highest peak."""
    candidates = [
        run for run in report.study.main if run.result and run.result.files.get(PROJECTION)
    ]
    runs = report.projected or sorted(candidates, key=lambda run: run.value_of("peak", 0))[-1:]
    report.last_pictures.append(map(figure_1, runs, numbered("figure1", len(runs))))
    if not runs:
        report.notes.append("No figure1: no run has its projection.csv.")


def _add_figures_3_to_7(report: Report) -> None:
    study = report.study
    pens = report.pens
    alike = like_sized(study.main)
    report.pictures.append(figure_3(study, pens))
    report.pictures.append(figure_4(study.main, pens.models))
    if alike:
        report.pictures.append(figure_5(alike, pens))
    else:
        report.notes.append("No figure5: it needs models of two families and about one size.")
    for runs in (alike, study.main):
        if FEWEST_SPOKES <= len(shared_datasets(runs)) <= MOST_DATASETS:
            report.pictures.append(figure_6(runs, pens.models))
            break
    else:
        needed = f"{FEWEST_SPOKES} to {MOST_DATASETS} datasets"
        report.notes.append(f"No figure6: it needs {needed} that every model was run on.")
    if study.varied:
        report.pictures.append(figure_7(study, pens))
    else:
        report.notes.append("No figure7: it needs several runs of one model on one dataset.")


def layers_at(n_layers: int) -> list[int]:
    """The layer nearest to each depth of `PLACES`. A tie goes to the later layer."""
    return [min(math.floor(depth * n_layers + 0.5), n_layers - 1) for depth in PLACES.values()]


def table_3(study: Study) -> Table:
    caption = "The probes' scores at six depths, and the layers at those depths, counted from 0."
    return table_of_runs("table3", caption, study.runs, _score_rows, n_own_keys=1)


def _score_rows(run: Run) -> Iterator[Row]:
    layers = layers_at(run.n_layers)
    for metric, curve in run.metrics.items():
        if METRICS[metric].for_imbalance and metric != run.metric:
            continue
        row: Row = {"metric": capitalized(METRICS[metric].words), "mean of": mean_of(run)}
        for place, layer in zip(PLACES, layers, strict=True):
            value = curve.values[layer]
            row[place] = None if value is None else float(value)
        yield row | {"layers": " ".join(map(str, layers))}


CHAPTER = Chapter(
    add_to=_add_to,
    kinds=[
        FileKind("anchor", lambda path: path.name == ANCHOR, difficulty.read_anchor),
        FileKind("file of the authors' code", is_authors_file, read_authors),
    ],
    tidied=difficulty.with_one_anchor_each,
)
