"""index.html: one page that needs no other file and no connection."""

import base64
from collections.abc import Mapping, Sequence, Sized
from importlib import resources
from typing import Any

import jinja2

from cd_lightning.analysis.use import edited_tokens
from cd_lightning.base.records import METRIC_WORDS
from cd_lightning.config import VERSION
from cd_lightning.config.wording import capitalized, counted
from cd_lightning.reporting.study.findings import Finding
from cd_lightning.reporting.study.records import Run, Study, by_dataset, by_model, by_size, grouped
from cd_lightning.reporting.study.table import Table
from cd_lightning.reporting.terminal import answer

# Nine that can be told apart on white and on black. Dashes and marks differ too.
_COLOURS = (
    *("#1F78C8", "#E68A00", "#009E73", "#CC5FA8", "#D0391B"),
    *("#3DB8E0", "#8A63D2", "#8C8C1E", "#8A8A8A"),
)


def page(
    study: Study,
    found: Sequence[Finding],
    captions: Mapping[str, str],
    tables: Sequence[Table],
    notes: Sequence[str],
    files: Mapping[str, bytes],
) -> bytes:
    """`captions` are the figures', by name. The page holds `files` itself, for downloads."""
    models = list(dict.fromkeys(run.model for run in sorted(study.runs, key=by_size)))
    datasets = list(by_dataset(study.runs))
    cells = grouped(study.runs, lambda run: (run.model, run.dataset)).values()
    counts: dict[str, Sized] = {
        "run": study.runs,
        "model": models,
        "dataset": datasets,
        "anchor": study.anchors,
    }
    data = {
        "models": [
            {"name": m, "colour": _COLOURS[n % len(_COLOURS)]} for n, m in enumerate(models)
        ],
        "datasets": datasets,
        "runs": [_curve(run, place) for runs in cells for place, run in enumerate(runs)],
    }
    only = study.runs[0].result if len(study.runs) == 1 else None
    metrics = dict.fromkeys(name for run in study.runs for name in run.metrics if name != "mae")
    options: dict[str, Any] = {"autoescape": True, "undefined": jinja2.StrictUndefined}
    text: str = jinja2.Template(_own("page.html"), trim_blocks=True, **options).render(
        version=VERSION,
        counts=", ".join(counted(len(own), noun) for noun, own in counts.items() if own),
        answer=answer(only) if only else [],
        overview={name: by_dataset(runs) for name, runs in by_model(study.distinct).items()},
        findings=[] if only and not study.anchors else found,
        warnings=_warnings(study),
        notes=notes,
        words=METRIC_WORDS,
        edited_tokens=edited_tokens,
        metrics={name: capitalized(METRIC_WORDS[name]) for name in metrics},
        data=data,
        captions=captions,
        tables=tables,
        encoded=lambda name: base64.b64encode(files[name]).decode(),
        style=_own("page.css"),
        script=_own("page.js"),
    )
    return text.encode(errors="replace")


def _own(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _curve(run: Run, place: int) -> dict[str, Any]:
    """A run for the page's script. `place` is among its variants, and 0 for the main run."""
    chances = {"auc": 0.5, "r2": 0, "spearman": 0, run.metric: run.chance}
    if run.result and run.result.classes:
        chances = {"balanced_accuracy": 1 / len(run.result.classes), **chances}
        chances["accuracy"] = run.result.statistics.chance or chances.get("accuracy")
    named = run.result.points_at if run.result else run.points.at
    return {
        "model": run.model,
        "dataset": run.dataset,
        "name": f"{run.model}, {run.variant}" if place else run.label,
        "place": place,
        "metric": run.metric,
        "depth": run.concept_depth and run.concept_depth.layer,
        "chances": chances,
        "values": run.metrics,
        "bands": {metric: run.band(metric) for metric in run.metrics},
        "points": list(map(named, range(run.n_layers))),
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
