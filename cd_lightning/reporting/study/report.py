"""Makes all that a study's runs allow, and says what they do not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cd_lightning.base.files import write_together, writing_to
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed
from cd_lightning.reporting import style
from cd_lightning.reporting.pictures import run_pictures
from cd_lightning.reporting.study import curve_figures, difficulty, point_figures, run_tables
from cd_lightning.reporting.study.contrasts import contrasts, differences_table, like_sized
from cd_lightning.reporting.study.findings import Finding, findings
from cd_lightning.reporting.study.heat_maps import heat_maps, span_maps
from cd_lightning.reporting.study.page import page
from cd_lightning.reporting.study.records import Run, Study, by_model
from cd_lightning.reporting.study.state_figure import figure_1

PAGE, MANIFEST = "index.html", ".report-files"


@dataclass(frozen=True)
class Report:
    files: dict[str, bytes]
    findings: list[Finding]
    notes: list[str]


def make_report(study: Study, projected: Sequence[Run] = ()) -> Report:
    """The report's files. Figure 1 shows the `projected` runs, or the one with the highest peak."""
    paired, correlations = contrasts(study), difficulty.correlations(study)
    tables = [
        run_tables.depths_table(study),
        run_tables.causal_table(study),
        run_tables.classes_table(study),
        run_tables.points_table(study),
        differences_table(paired),
        difficulty.table_2(study),
        difficulty.table_5(study),
        correlations,
        run_tables.table_3(study),
    ]
    tables, found = [each for each in tables if each.rows], findings(study, paired, correlations)
    files = {name: content for table in tables for name, content in table.files().items()}
    notes, captions = list(study.notes), {}
    with style.house_style():
        for picture in _pictures(study, projected, notes):  # One at a time, since each is large.
            files |= {f"{picture.name}.{kind}": picture.rendered(kind) for kind in ("png", "pdf")}
            captions[picture.name] = picture.caption
    if len(study.runs) > 1 and not study.anchors:
        notes.append("Tables 2 and 5 need runs of `anchor`.")
    files[PAGE] = page(study, found, captions, tables, notes, files)
    return Report(files, found, notes)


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


def _pictures(study: Study, projected: Sequence[Run], notes: list[str]) -> Iterator[style.Picture]:
    """Those that the runs allow. What they do not is added to `notes`."""
    if not (main := study.main):
        notes.append("Figures need runs of `fit`.")
        return
    if len(study.runs) == 1 and (result := main[0].result):
        yield from run_pictures(result)
    else:
        yield from _of_many(study, notes)
    having = [run for run in main if run.result and run.result.projected]
    projected = projected or sorted(having, key=lambda run: (run.measure("peak") or [0])[0])[-1:]
    for number, run in enumerate(projected, 1):
        yield figure_1(run, f"figure1-{number}" if len(projected) > 1 else "figure1")
    if not projected:
        notes.append("Figure 1 needs a run with its projection.csv.")


def _of_many(study: Study, notes: list[str]) -> Iterator[style.Picture]:
    main = study.main
    styles, alike = style.styles_for(by_model(main)), like_sized(main)
    yield from span_maps(study)
    yield from curve_figures.figure_3(study, styles)
    yield from point_figures.figure_4(main, styles)
    if alike:
        yield from curve_figures.figure_5(alike, styles)
    else:
        notes.append("Figure 5 needs models of two families and about one size.")
    fewest, most = point_figures.FEWEST_SPOKES, point_figures.MOST_DATASETS
    for runs in (alike, main):
        if fewest <= len(point_figures.shared_datasets(runs)) <= most:
            yield point_figures.figure_6(runs, styles)
            break
    else:
        notes.append(
            f"Figure 6 needs {fewest} to {most} datasets that the models have in common, all with "
            "the same settings."
        )
    if study.ablations:
        yield from curve_figures.figure_7(study)
    else:
        notes.append("Figure 7 needs variants of one model on the same rows.")
    yield from heat_maps(study)
