"""index.html: one page that needs no other file and no connection."""

import base64
from collections.abc import Mapping, Sequence, Sized
from importlib import resources
from typing import Any

import jinja2

from cd_lightning.config import VERSION
from cd_lightning.config.wording import counted, listed
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.study.cautions import MARKS, TITLES, cautions
from cd_lightning.reporting.study.charts import chart_data, charted_metrics
from cd_lightning.reporting.study.findings import Finding
from cd_lightning.reporting.study.overview import overview
from cd_lightning.reporting.study.pens import Pens
from cd_lightning.reporting.study.records import NamedTrace, Run, Study, by_dataset
from cd_lightning.reporting.study.sections import Section
from cd_lightning.reporting.study.table import Table
from cd_lightning.reporting.terminal import conclusion


def page(
    study: Study,
    pens: Pens,
    found: Sequence[Finding],
    sections: Sequence[Section],
    captions: Mapping[str, str],
    tables: Sequence[Table],
    notes: Sequence[str],
    files: Mapping[str, bytes],
) -> bytes:
    """Renders index.html. `captions` are by figure name, and `files` are embedded as downloads."""
    only = study.runs[0].result if len(study.runs) == 1 else None
    warnings = cautions(study)
    in_sections = {section.name for section in sections}
    answer = _answer(only) if only else []
    if only and only.responses:  # Its section has its sentence and its curve.
        in_sections.add("curve")
        answer = []
    options: dict[str, Any] = {"autoescape": True, "undefined": jinja2.StrictUndefined}
    text: str = jinja2.Template(_read_asset("page.html"), trim_blocks=True, **options).render(
        version=VERSION,
        counts=_counts(study),
        answer=answer,
        sections_lead=len(study.runs) == 1 or all(run.is_on_own_answers for run in study.runs),
        headings=[runs[0].heading for runs in by_dataset(study.runs).values()],
        overview=overview(study, warnings),
        warnings=warnings,
        marks=MARKS,
        gravities=TITLES,
        data=chart_data(study, pens),
        has_variants=study.has_variants,
        metrics=charted_metrics(study),
        findings=[] if only and not study.anchors else found,
        sections=sections,
        captions=captions,
        figures=[name for name in captions if name not in in_sections],
        tables=tables,
        notes=notes,
        encoded=lambda name: base64.b64encode(files[name]).decode(),
        style=_read_asset("page.css"),
        script=_read_asset("page.js"),
    )
    return text.encode(errors="replace")


def _answer(result: Result) -> list[str]:
    """What the run printed at its end, less the concept depth, which the overview has."""
    lines = conclusion(result)[1:]
    if len(targets := result.settings.label_columns) > 1:
        lines.append(f"These scores are the mean over the targets: {listed(targets)}.")
    return lines


def _counts(study: Study) -> str:
    probed: list[Run | NamedTrace] = [*study.runs, *study.traces]
    things: dict[str, Sized] = {
        "run": study.runs,
        "trace": study.traces,
        "model": {each.model for each in probed},
        "dataset": {each.dataset for each in probed},
        "anchor": study.anchors,
    }
    return ", ".join(counted(len(own), noun) for noun, own in things.items() if own)


def _read_asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
