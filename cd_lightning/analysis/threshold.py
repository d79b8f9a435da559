"""A threshold on a probe's logit that lets a named share of the negative rows pass."""

import math
from dataclasses import dataclass

import numpy as np

from cd_lightning.analysis.arrays import Array, Integers


@dataclass(frozen=True)
class Threshold:
    """Rows with a logit above `logit` count as positive.

    Attributes:
        recall: The share of the positive rows that passed, among those that it was chosen on.
    """

    logit: float
    false_positive_rate: float
    n_negatives: int
    recall: float

    @property
    def probability(self) -> float:
        from scipy.special import expit  # Slow to import.

        return float(expit(self.logit))


def negatives_needed(rate: float) -> int:
    """The fewest negative rows of which one makes up no more than `rate`."""
    return math.ceil(1 / rate - 1e-9)


def threshold_for(logits: Array, labels: Integers, rate: float) -> Threshold:
    """Chooses a threshold on rows that their probe was not trained on. logits, labels: [rows].

    A new negative row lies above the k-th highest of n with a chance of k / (n + 1). So k is the
    greatest for which that is within the `rate`.
    """
    negatives = np.sort(logits[labels == 0])[::-1]
    rank = int(rate * (len(negatives) + 1) + 1e-9)
    assert rank >= 1, "too few negative rows"
    logit = float(negatives[rank - 1])
    return Threshold(logit, rate, len(negatives), float(np.mean(logits[labels == 1] > logit)))
