"""Makes every table and figure that a study's runs allow, with notes on what is missing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from cd_lightning.base import style
from cd_lightning.base.files import write_together, writing_to
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed
from cd_lightning.reporting.pictures import run_pictures
from cd_lightning.reporting.study import curve_figures, difficulty, point_figures, run_tables
from cd_lightning.reporting.study.answer_sections import answer_sections, answers_table
from cd_lightning.reporting.study.contrasts import contrasts, differences_table, like_sized
from cd_lightning.reporting.study.findings import Finding, findings
from cd_lightning.reporting.study.heat_maps import heat_maps, span_maps
from cd_lightning.reporting.study.naming import titled
from cd_lightning.reporting.study.page import page
from cd_lightning.reporting.study.pens import Pens
from cd_lightning.reporting.study.records import Run, Study
from cd_lightning.reporting.study.sections import Section, numbered
from cd_lightning.reporting.study.state_figure import figure_1
from cd_lightning.reporting.study.trace_sections import trace_sections

PAGE, MANIFEST = "index.html", ".report-files"


@dataclass(frozen=True)
class Report:
    files: dict[str, bytes]
    findings: list[Finding]
    notes: list[str]
    sections: Sequence[Section] = ()


def make_report(study: Study, projected: Sequence[Run] = ()) -> Report:
    """The report's files. Figure 1 shows the `projected` runs, or the one with the highest peak."""
    pens = Pens(study)
    paired = contrasts(study)
    correlations = difficulty.correlations(study)
    tables = [
        run_tables.depths_table(study),
        answers_table(study),
        run_tables.targets_table(study),
        run_tables.causal_table(study),
        run_tables.classes_table(study),
        run_tables.points_table(study),
        differences_table(paired),
        difficulty.table_2(study),
        difficulty.table_5(study),
        correlations,
        run_tables.table_3(study),
    ]
    tables = [table for table in tables if table.rows]
    found = findings(study, paired, correlations)
    sections = [*trace_sections(study, pens), *answer_sections(study, pens)]
    files: dict[str, bytes] = {}
    for table in chain(tables, *(section.tables for section in sections)):
        files |= table.files()
    notes = list(study.notes)
    captions = {}
    with style.house_style():
        of_sections = (section.draw() for section in sections)
        # One at a time, since each is large.
        for picture in chain(of_sections, _pictures(study, pens, projected, notes)):
            files |= picture.files()
            captions[picture.name] = picture.caption
    if len(study.runs) > 1 and not study.anchors:
        notes.append("Tables 2 and 5 need runs of `anchor`.")
    files[PAGE] = page(study, pens, found, sections, captions, tables, notes, files)
    return Report(files, found, notes, sections)


def write_report(folder: Path, report: Report) -> None:
    """Writes a report. It leaves no stale figure, and replaces no file of the user's."""
    with writing_to(folder):
        manifest = folder / MANIFEST
        ours = set(manifest.read_text("utf-8", "replace").splitlines() if manifest.exists() else ())
        present = {path.name for path in folder.glob("*")}
        if theirs := sorted(present & report.files.keys() - ours):
            raise InputError(
                f"{folder} has {listed(theirs, 3)}, which no report wrote. Pass another --output."
            )
        for name in present & ours - report.files.keys():
            (folder / name).unlink()
    # The list comes first, so that what a killed report has written still counts as ours.
    write_together(folder, {MANIFEST: "\n".join(report.files).encode(), **report.files})


def _pictures(
    study: Study, pens: Pens, projected: Sequence[Run], notes: list[str]
) -> Iterator[style.Picture]:
    """Yields the figures that the runs allow, and adds to `notes` why others are missing."""
    if not (main := study.main):
        if not study.traces:
            notes.append("Figures need runs of `fit` or `trace`.")
        return
    if len(study.runs) == 1 and (result := main[0].result):
        yield from run_pictures(titled(result, main[0].model, main[0].dataset))
    else:
        yield from _pictures_of_many_runs(study, pens, notes)
    yield from curve_figures.target_figures(study, pens)
    if not projected:
        candidates = [run for run in main if run.result and run.result.projection_csv]
        projected = sorted(candidates, key=lambda run: run.value_of("peak") or 0)[-1:]
    yield from map(figure_1, projected, numbered("figure1", len(projected)))
    if not projected:
        notes.append("Figure 1 needs a run with its projection.csv.")


def _pictures_of_many_runs(study: Study, pens: Pens, notes: list[str]) -> Iterator[style.Picture]:
    main = study.main
    alike = like_sized(main)
    yield from span_maps(study)
    yield from curve_figures.figure_3(study, pens)
    yield from point_figures.figure_4(main, pens.models)
    if alike:
        yield from curve_figures.figure_5(alike, pens)
    else:
        notes.append("Figure 5 needs models of two families and about one size.")
    fewest = point_figures.FEWEST_SPOKES
    most = point_figures.MOST_DATASETS
    for runs in (alike, main):
        if fewest <= len(point_figures.shared_datasets(runs)) <= most:
            yield point_figures.figure_6(runs, pens.models)
            break
    else:
        notes.append(f"Figure 6 needs {fewest} to {most} datasets that the models have in common.")
    if study.has_variants:
        yield from curve_figures.figure_7(study, pens)
    else:
        notes.append("Figure 7 needs variants of one model on one dataset.")
    yield from heat_maps(study)
