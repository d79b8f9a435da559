"""Makes every table, section and figure that a study allows, and writes them to a folder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import chain
from pathlib import Path

from cd_lightning.base import style
from cd_lightning.base.files import write_together, writing_to
from cd_lightning.base.style import Picture
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed
from cd_lightning.report.chapters import Report, Section, chapters
from cd_lightning.report.contrasts import contrasts, differences_table
from cd_lightning.report.figures import Pens, numbered, target_figures
from cd_lightning.report.heat_maps import heat_maps, span_maps
from cd_lightning.report.overview import overview_table
from cd_lightning.report.page import page
from cd_lightning.report.study import Named, Run, Study, grouped
from cd_lightning.report.tables import run_tables
from cd_lightning.runs.figure import curve_figure
from cd_lightning.runs.pictures import curve_caption, run_pictures
from cd_lightning.runs.record import short
from cd_lightning.runs.result import Result

PAGE = "index.html"
MANIFEST = ".report-files"


def make_report(study: Study, projected: Sequence[Run] = ()) -> Report:
    """A report's contents, with nothing drawn yet. `projected` is from `--project`."""
    tables = [overview_table(study), *run_tables(study), differences_table(contrasts(study))]
    report = Report(study, Pens(study), projected, list(study.notes), tables)
    report.sections.extend(_sections_of_parts(study, report.pens))
    for chapter in chapters():
        chapter.add_to(report)
    return report


def report_files(report: Report) -> dict[str, bytes]:
    """Renders a report's tables, its figures and its page, by file name."""
    tables = [table for table in report.tables if table.rows]
    files: dict[str, bytes] = {}
    for table in chain(tables, *(section.tables for section in report.sections)):
        files |= table.files()
    captions = {}
    with style.house_style():
        of_sections = (_with_caveats(section.draw(), section.source) for section in report.sections)
        for picture in chain(of_sections, pictures(report)):  # One at a time, since each is large.
            files |= picture.files()
            captions[picture.name] = picture.caption
    return files | {PAGE: page(report, tables, captions, files)}


def pictures(report: Report) -> Iterator[Picture]:
    """Draws the figures that are in no section. Iterate inside `style.house_style`."""
    study = report.study
    if result := study.only_result:
        (run,) = study.runs
        for picture in run_pictures(_titled(result, run.model, run.dataset)):
            yield _with_caveats(picture, run)
    yield from span_maps(study)
    yield from chain(*report.pictures)
    if study.runs and not result:
        yield from heat_maps(study)
    yield from target_figures(study, report.pens)
    yield from chain(*report.last_pictures)


def _with_caveats(picture: Picture, source: Named) -> Picture:
    style.add_footer(picture.figure, source.caveats_in_words)
    return picture


class _Titled(Result):
    """A result whose figures call its model and its dataset what a report calls them."""

    @property
    def title(self) -> str:
        source = f" (trained on {short(self.transfer.trained_on)})" if self.transfer else ""
        return f"{self.llm} on {self.dataset}{source}"


def _titled(result: Result, model: str, dataset: str) -> Result:
    parts = {each.name: getattr(result, each.name) for each in fields(result)}
    parts["settings"] = replace(result.settings, llm=model, dataset=dataset)
    return _Titled(**parts)


def _sections_of_parts(study: Study, pens: Pens) -> Iterator[Section]:
    """A section for each part of a run that has words for one."""
    found = [
        (run, part, text)
        for run in study.runs
        for part, result in run.parts
        if (text := part.section(result))
    ]
    for kind, own in grouped(found, lambda each: each[2].name).items():
        for name, (run, part, text) in zip(numbered(kind, len(own)), own, strict=True):
            assert run.result is not None
            draw = partial(_run_picture, name, run, text.note, pens.of_model(run).colour)
            if part.picture_name:
                draw = partial(part.picture, run.result, name, run.title)
            yield Section(
                **vars(replace(text, name=name)),
                source=run,
                draw=draw,
                is_narrow=not part.picture_name,
            )


def _run_picture(name: str, run: Run, note: str, colour: str) -> Picture:
    assert run.result is not None
    figure = curve_figure(run.result, colour=colour)
    figure.axes[0].title.set_text(style.folded(run.title, style.COLUMN_LETTERS))
    settings = ", ".join(run.departures_beyond(run.variant))
    caption = [curve_caption(run.result), note, settings and f"Settings: {settings}."]
    return Picture(name, " ".join(filter(None, caption)), figure)


def write_report(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes a report. It leaves no stale figure, and replaces no file of the user's."""
    with writing_to(folder):
        manifest = folder / MANIFEST
        ours = set(manifest.read_text("utf-8", "replace").splitlines() if manifest.exists() else ())
        present = {path.name for path in folder.glob("*")}
        if theirs := sorted(present & files.keys() - ours):
            raise InputError(
                f"{folder} has {listed(theirs, 3)}, which no report wrote. Pass another --output."
            )
        for name in present & ours - files.keys():
            (folder / name).unlink()
    # The list comes first, so that what a killed report has written still counts as ours.
    write_together(folder, {MANIFEST: "\n".join(files).encode(), **files})
