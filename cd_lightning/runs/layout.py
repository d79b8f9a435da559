"""How a run's record is laid out in results.json and layers.csv.

docs/reference/results.md has the keys.
"""

from dataclasses import fields
from types import SimpleNamespace
from typing import Any, TypeVar

from cd_lightning.config.settings import Settings
from cd_lightning.data.writers import Cell
from cd_lightning.runs.formats import Content, from_plain
from cd_lightning.runs.parts import Part
from cd_lightning.runs.record import CONTROL_CURVES, RunRecord, part_kinds
from cd_lightning.runs.settings import extended
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import METRICS

Run = TypeVar("Run", bound=RunRecord)
_FIRST = (
    *("llm", "dataset", "n_layers", "n_train", "n_test", "n_truncated"),
    *("metric", "metric_chance", "concept_depth", "rise"),
)
_MERGED = ("points", "significance", "by_class")  # Their fields are top-level keys of the file.
_LAID_OUT = (*_FIRST, *_MERGED, "curves", "baselines", "beats", "parts", "files", "folder")


def keys_of(run: RunRecord) -> dict[str, Any]:
    """The content of results.json. A nested value is left as an object."""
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
        "baselines": run.baselines,
        **{kind.key: _part_with_curves(run, kind) for kind in part_kinds()},
        **{
            each.name: getattr(run, each.name) for each in fields(run) if each.name not in _LAID_OUT
        },
    }


def statistics_of(run: RunRecord) -> dict[str, Any]:
    """The keys that come from resamples and controls. Each is there, even if it is None."""
    intervals = {name: curve.interval for name, curve in run.curves.items()}
    values = {name: curve.values for name, curve in run.curves.items()}
    return {
        **vars(run.significance),
        **{f"beats_{name}": place for name, place in run.beats.items()},
        **{f"{name}_interval": intervals.get(name) for name in METRICS},
        **{name: values.get(name) for name in CONTROL_CURVES},
    }


def _part_with_curves(run: RunRecord, kind: type[Part]) -> object:
    part = run.parts.get(kind.key)
    if part is None or not kind.curves:
        return part
    keys = dict(vars(part))
    for name in kind.curves:
        keys[name] = run.curves[name].values
        if run.curves[name].interval is not None:
            keys[f"{name}_interval"] = run.curves[name].interval
    return SimpleNamespace(**keys)


def record_from(content: Content, kind: type[Run]) -> Run:
    """The inverse of `keys_of`, for the plain content of a results.json."""
    holders: dict[str, Any] = dict.fromkeys((*METRICS, *CONTROL_CURVES), content)
    parts = {}
    for each in part_kinds():
        if (stored := content.get(each.key)) is not None:
            parts[each.key] = from_plain(each, stored)
            holders |= dict.fromkeys(each.curves, stored)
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
    regrouped = {
        "settings": from_plain(extended(Settings), content["settings"]),
        "curves": curves,
        "parts": parts,
        "beats": {key[6:]: each for key, each in content.items() if key.startswith("beats_")},
        **dict.fromkeys(_MERGED, content),
    }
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
