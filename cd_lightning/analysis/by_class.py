"""How each class fares: precision, recall and confusions."""

import numpy as np
from numpy.typing import NDArray

from cd_lightning.analysis.significance import Array
from cd_lightning.base.records import ClassScores

FALSE_POSITIVES = 0.01
Integers = NDArray[np.int64]


def class_scores(guesses: Integers, odds: Array, labels: Integers, layer: int) -> ClassScores:
    """guesses: [layers, rows]; odds: [layers, logits, rows]. `layer` is that of the matrix."""
    classes = max(2, odds.shape[1])

    def counts(numbers: Integers) -> Integers:
        return np.bincount(numbers, minlength=classes)

    def shares(tops: Integers, bottoms: Integers) -> list[float | None]:
        return [a / b if b else None for a, b in zip(tops.tolist(), bottoms.tolist(), strict=True)]

    hits = [counts(labels[each == labels]) for each in guesses]
    matrix = np.bincount(labels * classes + guesses[layer], minlength=classes**2)
    return ClassScores(
        precision=[shares(own, counts(each)) for own, each in zip(hits, guesses, strict=True)],
        recall=[shares(own, counts(labels)) for own in hits],
        confusion_matrix=matrix.reshape(classes, classes).tolist(),
        confusion_layer=layer,
        recall_at_1_percent_fpr=[_cautious_recall(each[0], labels) for each in odds]
        if classes == 2
        else None,
    )


def _cautious_recall(scores: Array, labels: Integers) -> float | None:
    """The highest recall of any threshold that lets at most 1% of the negative rows pass."""
    negatives, positives = np.sort(scores[labels == 0])[::-1], scores[labels == 1]
    if not len(negatives) or not len(positives):
        return None
    return float(np.mean(positives > negatives[int(FALSE_POSITIVES * len(negatives) + 1e-9)]))
