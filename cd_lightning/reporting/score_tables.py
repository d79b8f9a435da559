"""A run's scores as tables of plain text: by layer, and by class."""

from collections.abc import Sequence

from cd_lightning.config.wording import aligned, shown
from cd_lightning.runs.record import RunRecord

BAR_WIDTH = 16
MOST_LABELS = 12
_HEADS = {"balanced_accuracy": "balanced", "f1": "F1", "auc": "AUC", "r2": "R²", "mae": "MAE"}


def layer_table(result: RunRecord) -> list[str]:
    """A row per layer. The run's metric comes last, with its interval and a bar."""
    metric, transfer, layers = result.metric, result.transfer, range(result.n_layers)
    hidden = {metric, *["balanced_accuracy"] * (not result.is_imbalanced)}
    scores = {_HEADS.get(k, k): each for k, each in result.curves.items() if k not in hidden}
    if control := result.statistics.control_score or result.statistics.control_accuracy:
        scores["control"] = control
    if transfer and transfer.unseen and transfer.n_unseen < result.n_test:
        scores["unseen"] = transfer.unseen[metric]
    if result.causal:
        scores |= {"effect": result.causal.effect, "random": result.causal.random_effect}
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
        columns["l2"] = _worded(result.training.l2, "g")
    head, *rows = aligned([list(columns), *map(list, zip(*columns.values(), strict=True))])
    chance = min(0.99, result.metric_chance or 0)
    lines = [f"{head}  {chance:<{BAR_WIDTH - 1}.2g}1"]
    for layer, (row, score) in enumerate(zip(rows, result.metric_curve, strict=True)):
        bar = "█" * round(((score or 0) - chance) / (1 - chance) * BAR_WIDTH)
        lines.append(f"{row}  {bar:<{BAR_WIDTH}}  {', '.join(result.points_at(layer))}".rstrip())
    return lines


def class_table(result: RunRecord) -> list[str]:
    """Each class's precision and recall, and what its test rows were taken for."""
    scores, names = result.by_class, [shown(each, 12) for each in result.classes]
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
    if (recalls := scores.recall_at_1_percent_fpr) and recalls[layer] is not None:
        lines.append(f"Recall at 1% false positives: {recalls[layer]:.3f}")
    return lines


def _worded(values: Sequence[float | None], form: str) -> list[str]:
    return ["-" if each is None else format(each, form) for each in values]
