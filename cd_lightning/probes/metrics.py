"""Each layer's scores: accuracy, balanced accuracy, F1 and AUC, or those of regression."""

from statistics import correlation, fmean

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cd_lightning.base.records import Curves
from cd_lightning.probes.logits import log_odds, predictions


def layer_curves(logits: Tensor, labels: Tensor) -> Curves:
    """The scores of every layer's logits.

    logits: [layers, classes, rows], with one logit for two labels; labels: [rows].
    """
    from torchmetrics.functional.classification import multiclass_stat_scores  # Slow to import.

    logits, labels = logits.cpu(), labels.cpu()
    classes = max(2, logits.shape[1])
    scored = range(classes) if classes > 2 else [1]
    curves = Curves(accuracy=[], balanced_accuracy=[], f1=[], auc=[])
    for layer in logits:
        # Hard predictions, since torchmetrics takes logits all in [0, 1] for probabilities. Its
        # counts are divided here, since its own ratios are float32: 7 of 10 would be below 0.7.
        counts = multiclass_stat_scores(predictions(layer), labels, classes, average=None)
        hits, false_alarms, _, misses, sizes = counts.T.tolist()
        curves.accuracy.append(sum(hits) / len(labels))
        curves.balanced_accuracy.append(fmean(hits[k] / n for k, n in enumerate(sizes) if n))
        divisors = {k: 2 * hits[k] + false_alarms[k] + misses[k] for k in scored}
        curves.f1.append(_mean([2 * hits[k] / each for k, each in divisors.items() if each]))
        odds = zip(scored, log_odds(layer), strict=True)
        curves.auc.append(
            _mean([_auc(own, labels == k) for k, own in odds if 0 < sizes[k] < len(labels)])
        )
    return curves


def class_metric(name: str, logits: Tensor, labels: Tensor) -> list[float]:
    """One curve of `layer_curves`, quick enough for every iteration. Every class must have rows."""
    from scipy.stats import rankdata  # Slow to import.

    members = one_hot(labels).T.double()  # [classes, rows]
    sizes = members.sum(1)
    if name == "auc":  # By Mann and Whitney's sum of ranks.
        scored = slice(-logits.shape[1], None)
        ranks = torch.from_numpy(rankdata(log_odds(logits).numpy(), axis=-1))
        own = sizes[scored]
        wins = (ranks * members[scored]).sum(-1) - own * (own + 1) / 2
        return (wins / (own * (len(labels) - own))).mean(1).tolist()
    hits = (predictions(logits) == labels).double() @ members.T
    if name == "balanced_accuracy":
        return (hits / sizes).mean(1).tolist()
    return (hits.sum(1) / len(labels)).tolist()


def regression_curves(predicted: Tensor, labels: Tensor) -> Curves:
    """R², Spearman's correlation and the mean absolute error, each averaged over the targets.

    predicted: [layers, targets, rows]; labels: [rows, targets].
    """
    from scipy.stats import rankdata  # Both are slow to import.
    from torchmetrics.functional import mean_absolute_error, r2_score

    truth = labels.cpu()
    curves = Curves(r2=[], spearman=[], mae=[])
    # Scaled, since torchmetrics takes a sum of squares below 1e-4 for 0.
    centre = truth.mean(0)
    spread = truth.std(0, correction=0) / 1e3
    varies = bool((truth != truth[0]).any(0).all())
    true_ranks = rankdata(truth, axis=0)
    for layer in predicted.cpu().mT:
        guessed, true = ((each - centre) / spread for each in (layer, truth))
        curves.r2.append(float(r2_score(guessed, true)) if varies else None)
        pairs = zip(rankdata(layer, axis=0).T, true_ranks.T, strict=True)
        is_ranked = varies and bool((layer != layer[0]).any(0).all())
        curves.spearman.append(fmean(correlation(*each) for each in pairs) if is_ranked else None)
        curves.mae.append(float(mean_absolute_error(layer.flatten(), truth.flatten())))
    return curves


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def _auc(scores: Tensor, positive: Tensor) -> float:
    from torchmetrics.functional.classification import binary_auroc

    # Ranks keep order and ties at any scale, where a sigmoid would round large logits into ties.
    _, ranks = scores.unique(return_inverse=True)
    return float(binary_auroc(ranks.double() / len(ranks), positive.to(torch.long)))
