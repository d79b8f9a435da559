"""The probes' outputs for the test rows, and what a classifier's outputs say.

A classifier's outputs are logits, [..., classes, rows]. Two labels share one: the positive one's.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cd_lightning.stats.arrays import Array, Integers

Labels = NDArray[Any]
"""Classes' numbers, [rows], or a regression's targets, [rows, targets]."""


@dataclass(frozen=True)
class Scores:
    """The test rows, with every layer's outputs for them.

    Attributes:
        units: [rows]. Rows with the same number share a group or a prompt.
        outputs: [layers, outputs, rows]: logits, or a regression's predictions.
        control: The scores of probes that were trained on shuffled labels, for the rows that have
            such probes.
        in_folds: Whether the rows are pooled from cross-validation.
        offsets: Like `outputs`. On another dataset, how far each row's probe is thrown off there,
            beyond the other folds' probes. A metric of the rows' order takes that away.
    """

    ids: list[int]
    labels: Labels
    units: Integers
    outputs: Array
    control: "Scores | None" = None
    in_folds: bool = False
    offsets: Array | None = None

    @classmethod
    def of(cls, outputs: Array, labels: Labels) -> "Scores":
        """The scores of rows that have no ids and are all independent."""
        numbers = np.arange(len(labels))
        return cls(numbers.tolist(), labels, numbers, outputs)

    def only(self, ids: Collection[int]) -> "Scores":
        kept = [at for at, row in enumerate(self.ids) if row in ids]
        return Scores(
            ids=[self.ids[at] for at in kept],
            labels=self.labels[kept],
            units=self.units[kept],
            outputs=self.outputs[..., kept],
            in_folds=self.in_folds,
            offsets=None if self.offsets is None else self.offsets[..., kept],
        )

    def to_rank(self, layer: int) -> Array:
        """One layer's outputs, such that those of different folds' probes can be ordered."""
        outputs: Array = self.outputs[layer]
        return outputs if self.offsets is None else outputs - self.offsets[layer]


def predictions(logits: Array) -> Integers:
    """The most probable label, and of equals the first: [..., rows]."""
    if logits.shape[-2] == 1:
        return (logits[..., 0, :] > 0).astype(np.int64)
    return np.asarray(logits.argmax(-2))


def probabilities(logits: Array) -> Array:
    from scipy.special import expit, softmax  # Slow to import.

    return np.asarray(expit(logits) if logits.shape[-2] == 1 else softmax(logits, axis=-2))


def log_odds(logits: Array) -> Array:
    """Each class's log-odds against the rest, which never round to a tie as probabilities do."""
    if logits.shape[-2] == 1:
        return logits
    is_best = np.arange(logits.shape[-2])[:, None] == logits.argmax(-2, keepdims=True)
    total = _log_sum(logits)
    # For the likeliest class, 1 - p could round to 0, so its rivals are added up one by one.
    rest_of_best = _log_sum(np.where(is_best, -np.inf, logits))
    rest_of_others = total + np.log1p(-np.exp(logits - total).clip(max=0.5))
    return np.asarray(logits - np.where(is_best, rest_of_best, rest_of_others))


def _log_sum(logits: Array) -> Array:
    from scipy.special import logsumexp  # Slow to import.

    return np.asarray(logsumexp(logits, axis=-2, keepdims=True))
