"""index.html: one page that needs no other file and no connection."""

import base64
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from cd_lightning.config import VERSION
from cd_lightning.config.wording import counted
from cd_lightning.reporting.study.findings import Finding
from cd_lightning.reporting.study.records import METRICS, Run, Study, by_dataset, by_size, grouped
from cd_lightning.reporting.study.style import Picture, styles_for
from cd_lightning.reporting.study.table import Table

_DPI = 170


def page(
    study: Study,
    found: Sequence[Finding],
    pictures: Sequence[Picture],
    tables: Sequence[Table],
    notes: Sequence[str],
) -> bytes:
    models = styles_for(run.model for run in sorted(study.runs, key=by_size))
    datasets = list(by_dataset(study.runs))
    cells = grouped(study.runs, lambda run: (run.model, run.dataset)).values()
    counts = {"run": study.runs, "model": models, "dataset": datasets, "anchor": study.anchors}
    data = {
        "models": [{"name": name, "colour": pen.colour} for name, pen in models.items()],
        "datasets": datasets,
        "runs": [_curve(run, place) for runs in cells for place, run in enumerate(runs)],
    }
    template = jinja2.Template(_own("page.html"), autoescape=True, undefined=jinja2.StrictUndefined)
    text: str = template.render(
        version=VERSION,
        counts=", ".join(counted(len(own), noun) for noun, own in counts.items() if own),
        findings=found,
        warnings=_warnings(study),
        notes=notes,
        metrics=METRICS,
        data=data,
        pictures=[
            (each, base64.b64encode(each.rendered("png", _DPI)).decode()) for each in pictures
        ],
        tables=tables,
        style=_own("page.css"),
        script=_own("page.js"),
    )
    return text.encode(errors="replace")


def _own(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _curve(run: Run, place: int) -> dict[str, Any]:
    """A run for the page's script. `place` is among its variants, and 0 for the main run."""
    return {
        "model": run.model,
        "dataset": run.dataset,
        "name": f"{run.model}, {run.variant}" if place else run.label,
        "place": place,
        "chance": run.result.statistics.chance if run.result else None,
        "values": run.metrics,
        "bands": {metric: run.band(metric) for metric in METRICS},
        "points": [run.points.at(layer) for layer in range(run.n_layers)],
    }


def _warnings(study: Study) -> list[tuple[str, str]]:
    ours = [
        (f"{run.model} on {run.dataset}, {run.variant}", each.message)
        for run in study.runs
        for each in (run.result.warnings if run.result else ())
    ]
    return ours + [
        (f"{own.model} on {own.dataset}, anchor", each.message)
        for own in study.anchors
        for each in own.anchor.warnings
    ]
