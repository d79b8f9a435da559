"""How each class fares: precision, recall and confusions."""

from dataclasses import dataclass, replace

import numpy as np

from cd_lightning.stats.arrays import Array, Integers, as_list, ratio
from cd_lightning.stats.scores import Scores, predictions

FALSE_POSITIVES = 0.01
FEWEST_NEGATIVES = 100  # Among fewer, one row is more than that share.


@dataclass(frozen=True)
class ClassScores:
    """Scores by class, which are all None for a task without classes.

    Attributes:
        precision: Like `recall`, [layers][classes], and None where there is nothing to divide by.
        confusion_matrix: [true class][predicted class], at `confusion_layer`.
        recall_at_1_percent_fpr: Per layer, for two classes, at 1% false positives. None where the
            negative rows are too few to show that rate.
        threshold_at_1_percent_fpr: Per layer, the logit above which rows count as positive there.
    """

    precision: list[list[float | None]] | None = None
    recall: list[list[float | None]] | None = None
    confusion_matrix: list[list[int]] | None = None
    confusion_layer: int | None = None
    recall_at_1_percent_fpr: list[float | None] | None = None
    threshold_at_1_percent_fpr: list[float | None] | None = None


def class_scores(tested: Scores, layer: int) -> ClassScores:
    """Every layer's scores by class, and the confusion matrix at one `layer`."""
    labels = tested.labels
    guesses = predictions(tested.outputs)
    classes = max(2, tested.outputs.shape[1])

    def counts(numbers: Integers) -> Integers:
        return np.bincount(numbers, minlength=classes)

    hits = [counts(labels[each == labels]) for each in guesses]
    matrix = np.bincount(labels * classes + guesses[layer], minlength=classes**2)
    scores = ClassScores(
        precision=[
            as_list(ratio(own, counts(each))) for own, each in zip(hits, guesses, strict=True)
        ],
        recall=[as_list(ratio(own, counts(labels))) for own in hits],
        confusion_matrix=matrix.reshape(classes, classes).tolist(),
        confusion_layer=layer,
    )
    if classes > 2:
        return scores
    cautious = [_cautious_recall(logits, labels) for (logits,) in tested.outputs]
    return replace(
        scores,
        recall_at_1_percent_fpr=[recall for recall, _ in cautious],
        threshold_at_1_percent_fpr=[threshold for _, threshold in cautious],
    )


def _cautious_recall(logits: Array, labels: Integers) -> tuple[float | None, float | None]:
    """The highest recall that lets at most 1% of the negative rows pass, and its threshold."""
    negatives = np.sort(logits[labels == 0])[::-1]
    positives = logits[labels == 1]
    if len(negatives) < FEWEST_NEGATIVES or not len(positives):
        return None, None
    highest_refused = negatives[int(FALSE_POSITIVES * len(negatives) + 1e-9)]
    passed = logits[logits > highest_refused]
    # Midway between two rows, so that rounding moves neither across it.
    threshold = (highest_refused + passed.min()) / 2 if len(passed) else highest_refused + 1
    return float(np.mean(positives > threshold)), float(threshold)
