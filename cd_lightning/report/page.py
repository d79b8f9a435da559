"""index.html: one page that needs no other file and no connection."""

import base64
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from cd_lightning.base.style import LineStyle
from cd_lightning.config import VERSION
from cd_lightning.config.wording import capitalized, counted, listed
from cd_lightning.report.chapters import Report
from cd_lightning.report.figures import Pens
from cd_lightning.report.overview import Overview, score_text, what_was_probed
from cd_lightning.report.study import RAW, Run, Study, by_dataset, by_model, grouped, tally
from cd_lightning.report.tables import DEFINITION, Table
from cd_lightning.runs.conclusion import conclusion
from cd_lightning.runs.severity import Severity
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import METRICS

TITLES = {
    Severity.MAY_BE_WRONG: "The numbers may be wrong",
    Severity.SHOWS_LESS: "Quote the numbers only with this caveat",
    Severity.HARMLESS: "The scores are not affected",
}
PIXELS_PER_DASH = 2  # A figure's dashes count in widths of the line.
Warnings = dict[tuple[Severity, str], dict[str, list[str]]]
"""By severity and label, each distinct message with the titles of the results that have it."""


def page(
    report: Report, tables: Sequence[Table], captions: Mapping[str, str], files: Mapping[str, bytes]
) -> bytes:
    """Renders index.html. `captions` are by figure name, and `files` are embedded as downloads."""
    study = report.study
    warnings = _warnings(study)
    in_sections = {section.name for section in report.sections}
    template = jinja2.Template(
        _read_asset("page.html"),
        trim_blocks=True,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    text: str = template.render(
        version=VERSION,
        counts=_counts(study),
        definition=DEFINITION,
        overview=Overview.of(study),
        answer=_answer(report),
        has_raw_states=any(RAW in run.departures for run in study.runs),
        probed=what_was_probed(study),
        warnings=warnings,
        number_of={key: number for number, key in enumerate(warnings)},
        severities=TITLES,
        data=_chart_data(study, report.pens),
        has_variants=bool(study.varied),
        has_few_lines=len(study.rows) <= 3,
        metrics=_charted_metrics(study),
        experiments=grouped(report.sections, lambda section: section.kind),
        captions=captions,
        figures=[name for name in captions if name not in in_sections],
        tables=tables,
        notes=report.notes,
        capitalized=capitalized,
        encoded=lambda name: base64.b64encode(files[name]).decode(),
        style=_read_asset("page.css"),
        script=_read_asset("page.js"),
    )
    return text.encode(errors="replace")


def _read_asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _answer(report: Report) -> list[str]:
    """The answer of a study's only run, unless a section gives it, and the names of its targets."""
    result = report.study.only_result
    if result is None or conclusion(result) in (section.sentence for section in report.sections):
        return []
    lines = [conclusion(result), *(result.repeats.lines(result) if result.repeats else [])]
    if len(targets := result.settings.label_columns) > 1:
        lines.append(f"These scores are the mean over the targets: {listed(targets)}.")
    return lines


def _counts(study: Study) -> str:
    counts = tally(study.results)
    if study.runs:
        models = counted(len(by_model(study.runs)), "model")
        counts[0] += f" of {models} on {counted(len(by_dataset(study.runs)), 'dataset')}"
    return ", ".join(counts)


def _warnings(study: Study) -> Warnings:
    """All warnings, the gravest first."""
    found: Warnings = {}
    for named in study.results:
        for each in named.warnings:
            messages = found.setdefault((each.severity, each.label), {})
            messages.setdefault(each.message, []).append(named.title)
    return dict(sorted(found.items(), key=lambda pair: pair[0][0]))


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
    bag = run.result.baselines.text_score if run.result and not run.target else None
    return {
        "model": run.model,
        "dataset": run.dataset,
        "heading": run.heading,
        "name": run.name,
        "remarks": run.departures_beyond(run.variant),
        "hasCaveat": bool(run.caveats),
        "isMain": is_main,
        **_pen(pens.of_variant(run)),
        "metric": run.metric,
        "depth": run.concept_depth and run.concept_depth.layer,
        "bagOfWords": bag,
        "bagReading": "" if bag is None else f"; bag of words {score_text(bag)}",
        "metrics": {
            name: {
                "title": capitalized(run.words_for(name)),
                "chance": curve.chance,
                "values": curve.values,
                "band": curve.interval,
                "readings": _readings(curve, _points(run, name)),
            }
            for name, curve in run.metrics.items()
            if not METRICS[name].has_unit
        },
    }


def _readings(curve: Curve, points: Mapping[int, list[str]]) -> list[str]:
    """What a chart says of each layer. JavaScript would round a tie otherwise than the tables."""
    readings = []
    for layer, value in enumerate(curve.values):
        score = score_text(value)
        if ends := curve.interval_at(layer):
            score += f" ({' to '.join(map(score_text, ends))})"
        readings.append(", ".join([f"layer {layer}: {score}", *points.get(layer, [])]))
    return readings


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
    found: dict[int, list[str]] = {}
    for name, point in points:
        if point is not None:
            found.setdefault(point.layer, []).append(name.replace("_", " "))
    if (peak := run.metrics[metric].peak) is not None:
        found.setdefault(peak, []).append(f"peak {run.words_for(metric)}")
    return found
