"""What the page's script needs to draw the curves, and to read out their values."""

from typing import Any

from cd_lightning.analysis.metrics import METRICS
from cd_lightning.base.style import LineStyle
from cd_lightning.config.wording import capitalized
from cd_lightning.reporting.study.pens import Pens
from cd_lightning.reporting.study.records import Run, Study, by_dataset, by_model

PIXELS_PER_DASH = 2  # A figure's dashes count in widths of the line.


def chart_data(study: Study, pens: Pens) -> dict[str, Any]:
    curves = []
    for cell in study.cells:
        for run in cell:
            curves += [_curve(each, run is cell[0], pens) for each in (run, *run.by_target())]
    models = [{"name": name, **_pen(pens.models[name])} for name in by_model(study.runs)]
    return {"models": models, "datasets": list(by_dataset(study.runs)), "runs": curves}


def charted_metrics(study: Study) -> dict[str, str]:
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
        points += run.result.used_points() if run.result else []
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
