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
    accuracy, f1 = [], []
    for layer in logits:
        # Hard predictions, since torchmetrics takes logits all in [0, 1] for probabilities. Its
        # counts are divided here, since its own ratios are float32: 7 of 10 would be below 0.7.
        counts = binary_stat_scores((layer > 0).long(), labels)
        hits, false_alarms, rejections, misses, _ = counts.tolist()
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
