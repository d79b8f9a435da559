"""Each layer's accuracy, F1 and AUC."""

from dataclasses import dataclass

from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_stat_scores


@dataclass(frozen=True)
class Curves:
    """One value per layer. `None` is a metric that the rows do not define."""

    accuracy: list[float]
    f1: list[float | None]
    auc: list[float | None]


def layer_curves(logits: Tensor, labels: Tensor) -> Curves:
    """logits: [layers, rows]; labels: [rows], where 1 is the positive class."""
    logits, labels = logits.cpu(), labels.cpu()
    # Hard predictions, since torchmetrics takes logits that all lie in [0, 1] for probabilities.
    # Its counts are divided here, since its own ratios are float32: 0.7 would fall below 0.7.
    counts = binary_stat_scores(
        (logits > 0).long(), labels.expand_as(logits), multidim_average="samplewise"
    )
    accuracy, f1 = [], []
    for hits, false_alarms, rejections, misses, _ in counts.reshape(-1, 5).tolist():
        accuracy.append((hits + rejections) / len(labels))
        f1_divisor = 2 * hits + false_alarms + misses
        f1.append(2 * hits / f1_divisor if f1_divisor else None)
    return Curves(accuracy, f1, [_auc(layer, labels) for layer in logits])


def _auc(logits: Tensor, labels: Tensor) -> float | None:
    if labels.min() == labels.max():
        return None
    # Ranks keep order and ties at any scale, where a sigmoid would round large logits into ties.
    _, ranks = logits.unique(return_inverse=True)
    return float(binary_auroc(ranks.double() / len(ranks), labels))
