"""index.html: one page that needs no other file and no connection."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2

from cd_lightning.base.style import LineStyle
from cd_lightning.config import VERSION
from cd_lightning.config.wording import capitalized, counted, listed
from cd_lightning.report.chapters import Report
from cd_lightning.report.figures import Pens
from cd_lightning.report.study import Named, Run, Study, by_dataset, by_model, grouped, tally
from cd_lightning.report.tables import Table
from cd_lightning.runs.conclusion import conclusion
from cd_lightning.runs.result import Result
from cd_lightning.runs.severity import Severity, rank_of, severity_of
from cd_lightning.stats.metrics import METRICS

TITLES = {
    Severity.MAY_BE_WRONG: "The numbers may be wrong",
    Severity.SHOWS_LESS: "The numbers show less than they seem to",
    Severity.HARMLESS: "The numbers are not affected",
}
MARKS = {Severity.MAY_BE_WRONG: "!", Severity.SHOWS_LESS: "?"}
MOST_TARGETS = 4
PIXELS_PER_DASH = 2  # A figure's dashes count in widths of the line.


def page(
    report: Report, tables: Sequence[Table], captions: Mapping[str, str], files: Mapping[str, bytes]
) -> bytes:
    """Renders index.html. `captions` are by figure name, and `files` are embedded as downloads."""
    study = report.study
    only = study.only_result
    warnings = _cautions(study)
    in_sections = {section.name for section in report.sections}
    are_summed_up = sum(section.sums_up_run for section in report.sections) == len(study.runs)
    if are_summed_up:
        in_sections.add("curve")
    template = jinja2.Template(
        _read_asset("page.html"),
        trim_blocks=True,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    text: str = template.render(
        version=VERSION,
        counts=_counts(study),
        answer=_answer(only) if only and not are_summed_up else [],
        sections_lead=len(study.runs) == 1 or are_summed_up,
        headings=[runs[0].heading for runs in by_dataset(study.runs).values()],
        overview={name: by_dataset(runs) for name, runs in study.rows.items()},
        remarks=_remarks,
        marks_of=_marks(warnings),
        warnings=warnings,
        marks=MARKS,
        severities=TITLES,
        data=_chart_data(study, report.pens),
        has_variants=bool(study.varied),
        metrics=_charted_metrics(study),
        findings=[] if only and not study.unprobed else report.findings,
        sections=report.sections,
        captions=captions,
        figures=[name for name in captions if name not in in_sections],
        tables=tables,
        notes=report.notes,
        encoded=lambda name: base64.b64encode(files[name]).decode(),
        style=_read_asset("page.css"),
        script=_read_asset("page.js"),
    )
    return text.encode(errors="replace")


def _read_asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _answer(result: Result) -> list[str]:
    """The run's answer, with any repeats, and the names of several targets."""
    lines = [conclusion(result), *(result.repeats.lines(result) if result.repeats else [])]
    if len(targets := result.settings.label_columns) > 1:
        lines.append(f"These scores are the mean over the targets: {listed(targets)}.")
    return lines


def _counts(study: Study) -> str:
    counts = tally(study.probed)
    if study.probed:
        counts.append(counted(len({each.model for each in study.probed}), "model"))
        counts.append(counted(len({each.dataset for each in study.probed}), "dataset"))
    return ", ".join(counts + tally(study.unprobed))


@dataclass(frozen=True)
class Caution:
    """Warnings of one severity, and all the results that have just these."""

    severity: Severity
    messages: Sequence[str]
    subjects: list[Named] = field(default_factory=list)


def _cautions(study: Study) -> list[Caution]:
    """All warnings, the gravest first."""
    found: dict[tuple[int, tuple[str, ...]], Caution] = {}
    for named in [*study.runs, *study.others]:
        for severity, own in grouped(named.warnings, severity_of).items():
            messages = tuple(each.message for each in own)
            caution = found.setdefault((rank_of(own[0]), messages), Caution(severity, messages))
            caution.subjects.append(named)
    return [found[key] for key in sorted(found, key=lambda key: key[0])]


def _marks(cautions: Sequence[Caution]) -> dict[Named, list[int]]:
    """For each result, the places of the cautions that bear on its numbers."""
    marks = defaultdict(list)
    for at, caution in enumerate(cautions):
        for named in caution.subjects if caution.severity in MARKS else ():
            marks[named].append(at)
    return marks


def _remarks(run: Run, row: str) -> list[str]:
    """The lines beneath a run's concept depth in the overview."""
    point = run.concept_depth
    score = [f"{run.score_words} {point.score:z.3f}"] if point else []
    remarks = [", ".join(filter(None, [*score, run.verdict]))]
    if point:
        remarks += _targets_at(run, point.layer)
    remarks += [part.remark(result) for part, result in run.parts]
    remarks.append(", ".join(run.differences_from(row)))
    return [each for each in remarks if each]


def _targets_at(run: Run, layer: int) -> list[str]:
    scores = []
    for own in run.by_target(MOST_TARGETS):
        value = own.curve.values[layer]
        scores.append(f"{own.target} {'undefined' if value is None else f'{value:z.3f}'}")
    if len(run.targets) > MOST_TARGETS:
        scores.append("the others are in the table targets")
    return scores


def _chart_data(study: Study, pens: Pens) -> dict[str, Any]:
    """What the page's script needs to draw the curves, and to read out their values."""
    curves = []
    for cell in study.cells:
        for run in cell:
            curves += [_curve(each, run is cell[0], pens) for each in (run, *run.by_target())]
    models = [{"name": name, **_pen(pens.models[name])} for name in by_model(study.runs)]
    return {"models": models, "datasets": list(by_dataset(study.runs)), "runs": curves}


def _charted_metrics(study: Study) -> dict[str, str]:
    """The titles of the metrics that share the charts' axis, by name."""
    names = (name for run in study.runs for name in run.metrics if not METRICS[name].has_unit)
    return {name: capitalized(METRICS[name].words) for name in names}


def _curve(run: Run, is_main: bool, pens: Pens) -> dict[str, Any]:
    return {
        "model": run.model,
        "dataset": run.dataset,
        "heading": run.heading,
        "name": run.name,
        "settings": ", ".join(run.departures_beyond(run.variant)),
        "isMain": is_main,
        **_pen(pens.of_variant(run)),
        "metric": run.metric,
        "depth": run.concept_depth and run.concept_depth.layer,
        "metrics": {
            name: {
                "title": capitalized(run.words_for(name)),
                "chance": curve.chance,
                "values": curve.values,
                "band": curve.interval,
                "points": _points(run, name),
            }
            for name, curve in run.metrics.items()
            if not METRICS[name].has_unit
        },
    }


def _pen(pen: LineStyle) -> dict[str, str]:
    # Black would vanish on a dark page.
    colour = "currentColor" if pen.colour == "#000000" else pen.colour
    return {"colour": colour, "dashes": " ".join(f"{PIXELS_PER_DASH * n:g}" for n in pen.dashes)}


def _points(run: Run, metric: str) -> dict[int, list[str]]:
    """By layer, the names of the points that lie on one metric's curve."""
    points: list[tuple[str, Any]] = []
    if metric == run.metric:
        points.append(("concept_depth", run.concept_depth))
        for part, _ in run.parts:
            points += part.points().items()
    if metric == "accuracy":  # The paper's points are of accuracy, whatever the run's metric.
        points += [(name, point) for name, point in run.points.named() if name != "peak"]
    found: dict[int, list[str]] = {}
    for name, point in points:
        if point is not None:
            shown = run.result.shown_name(name) if run.result else name
            found.setdefault(point.layer, []).append(shown.replace("_", " "))
    if (peak := run.metrics[metric].peak) is not None:
        found.setdefault(peak, []).append(f"peak {run.words_for(metric)}")
    return found
