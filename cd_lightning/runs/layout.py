"""How a run's record is laid out in results.json and layers.csv. docs/results.md has the keys."""

from dataclasses import fields
from types import SimpleNamespace
from typing import Any, TypeVar

from cd_lightning.analysis.curve import Curve
from cd_lightning.analysis.effects import EFFECT_CURVES
from cd_lightning.analysis.metrics import METRICS
from cd_lightning.data.writers import Cell
from cd_lightning.runs.formats import Content, from_plain
from cd_lightning.runs.record import CONTROL_CURVES, RunRecord

Run = TypeVar("Run", bound=RunRecord)
_FIRST = (
    *("llm", "dataset", "n_layers", "n_train", "n_test", "n_truncated"),
    *("metric", "metric_chance", "concept_depth", "rise"),
)
_MERGED = ("points", "significance", "by_class")  # Their fields are top-level keys of the file.
_LAID_OUT = (*_FIRST, *_MERGED, "curves", "use", "folder")


def keys_of(run: RunRecord) -> dict[str, Any]:
    """The content of results.json. A nested value is left as an object."""
    others = (each for each in fields(run) if each.name not in _LAID_OUT and not each.metadata)
    return {
        **{name: getattr(run, name) for name in _FIRST},
        **vars(run.points),
        "meaningless": run.meaningless,
        **{name: curve.values for name, curve in run.metrics.items()},
        **statistics_of(run),
        **vars(run.by_class),
        "classes": run.classes,
        "positive_label": run.positive_label,
        "chances": {name: curve.chance for name, curve in run.curves.items()},
        "causal": causal_of(run),
        **{each.name: getattr(run, each.name) for each in others},
    }


def statistics_of(run: RunRecord) -> dict[str, Any]:
    """The keys that come from resamples and controls. Each is there, even if it is None."""
    intervals = {name: curve.interval for name, curve in run.curves.items()}
    values = {name: curve.values for name, curve in run.curves.items()}
    return {
        **vars(run.significance),
        **{f"{name}_interval": intervals.get(name) for name in METRICS},
        **{name: values.get(name) for name in CONTROL_CURVES},
    }


def causal_of(run: RunRecord) -> SimpleNamespace | None:
    """The key `causal`: the edits' findings with their curves."""
    if run.use is None:
        return None
    keys = dict(vars(run.use))
    for name in EFFECT_CURVES:
        keys[name] = run.curves[name].values
        if run.curves[name].interval is not None:
            keys[f"{name}_interval"] = run.curves[name].interval
    return SimpleNamespace(**keys)


def record_from(content: Content, kind: type[Run]) -> Run:
    """The inverse of `keys_of`, for the plain content of a results.json."""
    holders = dict.fromkeys((*METRICS, *CONTROL_CURVES), content)
    holders |= dict.fromkeys(EFFECT_CURVES, content.get("causal") or {})
    chances = content.get("chances", {}) | {content["metric"]: content.get("metric_chance")}
    curves = {
        name: {
            "name": name,
            "values": holder[name],
            "chance": chances.get(name),
            "interval": holder.get(f"{name}_interval"),
        }
        for name, holder in holders.items()
        if holder.get(name) is not None
    }
    regrouped = {"curves": curves, "use": content.get("causal"), **dict.fromkeys(_MERGED, content)}
    run = from_plain(kind, content | regrouped)
    for name in (run.metric, run.task.plain_metric):
        if name not in run.curves:
            raise KeyError(name)
    return run


def layer_columns(run: RunRecord) -> dict[str, list[Cell]]:
    """The columns of layers.csv."""
    layers = range(run.n_layers)
    columns: dict[str, list[Cell]] = {
        "layer": list(layers),
        "depth": [layer / run.n_layers for layer in layers],
    }
    columns |= {name: list(curve.values) for name, curve in run.metrics.items()}
    if run.transfer and run.transfer.unseen:
        columns |= {f"unseen_{name}": list(own) for name, own in run.transfer.unseen.items()}
    for curve in run.curves.values():
        columns |= curve_columns(curve)
    if recall := run.by_class.recall_at_1_percent_fpr:
        columns["recall_at_1_percent_fpr"] = list(recall)
    if thresholds := run.by_class.threshold_at_1_percent_fpr:
        columns["threshold_at_1_percent_fpr"] = list(thresholds)
    if by_target := run.training.l2_by_target:
        for at, target in enumerate(run.settings.label_columns):
            columns[f"l2_{target}"] = [each[at] for each in by_target]
    points = [run.points.at(layer) for layer in layers]
    meaningless = run.meaningless
    depth = run.concept_depth
    return columns | {
        "l2": list(run.training.l2),
        "objective": list(run.training.objective),
        "converged": list(run.training.converged),
        "state_scale": list(run.state_scale),
        "points": [" ".join(names) for names in points],
        "meaningless": [" ".join(n for n in names if n in meaningless) for names in points],
        "concept_depth": [depth is not None and depth.layer == layer for layer in layers],
    }


def curve_columns(curve: Curve) -> dict[str, list[Cell]]:
    """A curve's values, and the two ends of any interval."""
    columns: dict[str, list[Cell]] = {curve.name: list(curve.values)}
    if curve.interval is not None:
        columns[f"{curve.name}_low"] = [each[0] if each else None for each in curve.interval]
        columns[f"{curve.name}_high"] = [each[1] if each else None for each in curve.interval]
    return columns
