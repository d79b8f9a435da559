"""A run's scores as tables of plain text: by layer, by class, and its points."""

from collections.abc import Sequence

from cd_lightning.analysis.points import ScorePoint
from cd_lightning.base.records import METRIC_WORDS
from cd_lightning.config.wording import aligned, listed, shown
from cd_lightning.runs.record import RunRecord

BAR_WIDTH = 16
MOST_LABELS = 12
MOST_TARGETS = 2
_MARKED = ("concept_depth", "jump", "converge")
_HEADS = {"balanced_accuracy": "balanced", "f1": "F1", "auc": "AUC", "r2": "R²", "mae": "MAE"}


def layer_table(result: RunRecord) -> list[str]:
    """A row per layer. The run's metric comes last, with its interval and a bar."""
    metric = result.metric
    layers = range(result.n_layers)
    hidden = {metric} if result.is_imbalanced else {metric, "balanced_accuracy"}
    scores = {_HEADS.get(k, k): each for k, each in result.curves.items() if k not in hidden}
    if control := result.statistics.control_score or result.statistics.control_accuracy:
        scores["control"] = control
    if causal := result.shown_effects:
        scores |= {"effect": causal.effect, "random": causal.random_effect}
    scores[_HEADS.get(metric, metric)] = result.metric_curve
    columns = {
        "layer": list(map(str, layers)),
        "depth": [f"{layer / result.n_layers:.2f}" for layer in layers],
        **{
            name: _worded(each, ".4g" if name == "MAE" else "z.3f") for name, each in scores.items()
        },
    }
    if band := result.metric_band:
        between = " to " if result.settings.is_regression else "-"
        columns["95%"] = [between.join(_worded(each or (), "z.2f")) for each in band]
    if result.settings.l2 is None or len(result.settings.penalties) > 1:
        by_target = result.training.l2_by_target or [[each] for each in result.training.l2]
        columns["l2"] = [listed(_worded(each, "g"), MOST_TARGETS) for each in by_target]
    head, *rows = aligned([list(columns), *map(list, zip(*columns.values(), strict=True))])
    chance = min(0.99, result.metric_chance or 0)
    lines = [f"{head}  {chance:<{BAR_WIDTH - 1}.2g}1"]
    for layer, (row, score) in enumerate(zip(rows, result.metric_curve, strict=True)):
        bar = "█" * round(((score or 0) - chance) / (1 - chance) * BAR_WIDTH)
        marks = [name for name in result.points_at(layer) if name in _MARKED]
        lines.append(f"{row}  {bar:<{BAR_WIDTH}}  {', '.join(marks)}".rstrip())
    return lines


def class_table(result: RunRecord) -> list[str]:
    """Each class's precision and recall, and what its test rows were taken for."""
    scores = result.by_class
    names = [shown(each, 12) for each in result.classes]
    layer, matrix = scores.confusion_layer, scores.confusion_matrix
    if layer is None or not (matrix and scores.precision and scores.recall):
        return []
    few = len(names) <= MOST_LABELS // 2
    rows = [[f"at layer {layer}", "precision", "recall", *(f"as {n}" for n in names if few)]]
    for at, name in enumerate(names[:MOST_LABELS]):
        shares = _worded([scores.precision[layer][at], scores.recall[layer][at]], ".3f")
        rows.append([name, *shares, *(f"{count:,}" for count in matrix[at] if few)])
    lines = aligned(rows, "<")
    if len(names) > MOST_LABELS:
        lines.append(f"and {len(names) - MOST_LABELS:,} more, in results.json")
    return lines


def point_table(result: RunRecord) -> list[list[str]]:
    """The concept depth and the points of accuracy, under a header."""
    shares = result.statistics.point_shares
    rows = [["point", "layer", "depth", "score", "95% interval", "in resamples"]]
    for name, point in [("concept_depth", result.concept_depth), *result.named_points()]:
        cells = ["none", "", "", ""]
        if point is not None:
            interval = " to ".join(map(str, point.interval or ()))
            score = point.score if isinstance(point, ScorePoint) else point.accuracy
            cells = [str(point.layer), f"{point.depth:.2f}", f"{score:.3f}", interval]
        share = (shares or {}).get(name, point and point.share)
        rows.append([result.marked(name), *cells, "" if share is None else f"{share:.0%}"])
    return rows if shares else [row[:4] for row in rows]


def point_notes(result: RunRecord) -> list[str]:
    """What a reader of `point_table` must know."""
    notes = []
    if result.metric != "accuracy" and not result.settings.is_regression:
        notes.append(f"concept_depth reads {METRIC_WORDS[result.metric]}, and the others accuracy.")
    if result.meaningless:
        notes.append("A point is meaningless if guessing the commonest label gets as far.")
    return notes


def _worded(values: Sequence[float | None], form: str) -> list[str]:
    return ["-" if each is None else format(each, form) for each in values]
