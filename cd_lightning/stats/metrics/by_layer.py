"""Every layer's accuracy, F1 and AUC, as torchmetrics computes them."""

from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import AUROC, Accuracy, F1Score, Metric

from cd_lightning.stats.arrays import Array
from cd_lightning.stats.scores import Scores, log_odds, predictions

# Rounding must not part two layers whose AUCs are equal, since the first of them is the peak.
DECIMALS = 12


class LayerMetrics(nn.ModuleDict):
    """A torchmetrics `Metric` for each name and layer: `metrics["auc"][layer]`.

    With more than two labels, F1 and AUC are means over the labels.
    """

    def score(self, scores: Scores) -> dict[str, list[float | None]]:
        """Makes new metrics, and gives their values by name. `scores` are those of all ranks."""
        layers, outputs, _ = scores.outputs.shape
        labels = torch.from_numpy(scores.labels)
        # A label without a test row has no AUC, where torchmetrics would count 0.
        present, among_present = labels.unique(return_inverse=True)
        self.update(_new_metrics(layers, outputs, len(present)))
        found: dict[str, list[float | None]] = {name: [] for name in self}
        for layer, logits in enumerate(scores.outputs):
            # Hard predictions, since torchmetrics takes logits in [0, 1] for probabilities.
            guesses = torch.from_numpy(predictions(logits))
            found["accuracy"].append(self._value("accuracy", layer, guesses, labels))
            has_f1 = outputs > 1 or bool(guesses.any() or labels.any())
            found["f1"].append(self._value("f1", layer, guesses, labels) if has_f1 else None)
            auc = None
            if len(present) > 1:
                ranks = _ranks(scores.to_rank(layer))
                ranks = ranks[:, present] if outputs > 1 else ranks[:, 0]
                auc = round(self._value("auc", layer, ranks, among_present), DECIMALS)
            found["auc"].append(auc)
        return found

    def _value(self, name: str, layer: int, guesses: Tensor, labels: Tensor) -> float:
        metric = self.get_submodule(f"{name}.{layer}")
        assert isinstance(metric, Metric)
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # AUROC computes in the default dtype.
        try:
            metric.update(guesses, labels)
            return float(metric.compute())
        finally:
            torch.set_default_dtype(usual)


def _new_metrics(layers: int, outputs: int, present: int) -> dict[str, nn.Module]:
    # Every rank has all rows already, so no metric gathers them.
    options: dict[str, Any] = {"sync_on_compute": False}
    options["task"] = "multiclass" if outputs > 1 else "binary"
    metrics = {
        "accuracy": Accuracy(**options, num_classes=outputs, average="micro"),
        "f1": F1Score(**options, num_classes=outputs, average="macro"),
        "auc": AUROC(**options, num_classes=max(2, present), average="macro"),
    }
    # The points compare accuracies with thresholds that they can land on, so float32 will not do.
    return {
        name: nn.ModuleList(metric.clone().set_dtype(torch.float64) for _ in range(layers))
        for name, metric in metrics.items()
    }


def _ranks(logits: Array) -> Tensor:
    """Each label's ranks of the rows, in (0, 1]: [outputs, rows] -> [rows, outputs].

    They are in the order of the probabilities, which would round to ties where logits are large.
    """
    from scipy.stats import rankdata  # Slow to import.

    return torch.from_numpy(rankdata(log_odds(logits), axis=1).T / logits.shape[1])
