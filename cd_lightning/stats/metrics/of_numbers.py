"""The metrics of regression, each the mean over the targets.

To add one, write its function and list it in `NUMBER_METRICS`.
"""

import math

import numpy as np

from cd_lightning.stats.arrays import Array, ratio
from cd_lightning.stats.bootstrap import Units
from cd_lightning.stats.metrics.metric import Metric, Ranking
from cd_lightning.stats.scores import Scores

_ROUNDING = 1e-12


class NumberRows:
    """One layer's predictions for the test rows, which each resample weighs in its own way.

    predicted and `truth`: [targets, rows]; labels: [rows, targets]; weights: [rows, draws].
    """

    def __init__(self, predicted: Array, labels: Array, weights: Array) -> None:
        self.predicted = predicted
        self.truth = labels.T
        self._weights = weights
        self._totals = weights.sum(0)

    def mean(self, values: Array) -> Array:
        """[targets, rows] -> [targets, draws]."""
        return np.asarray(values @ self._weights / self._totals)

    def covariance(self, first: Array, second: Array) -> Array:
        """Two of [targets, rows] -> [targets, draws]. It is 0 where only rounding is left."""
        product = self.mean(first * second)
        found = product - self.mean(first) * self.mean(second)
        return np.where(np.abs(found) > _ROUNDING * np.abs(product), found, 0)


class NumberMetric(Metric):
    weighted_rows = NumberRows


def r2(rows: NumberRows) -> Array:
    centred = rows.truth - rows.truth.mean(-1, keepdims=True)
    errors = rows.mean((rows.predicted - rows.truth) ** 2)
    return np.asarray(1 - ratio(errors, rows.covariance(centred, centred)).mean(0))


def spearman(rows: NumberRows) -> Array:
    """Spearman's correlation. Every resample keeps the ranks that the rows have among all rows."""
    from scipy.stats import rankdata  # Slow to import.

    ranks = rankdata(rows.predicted, axis=-1)
    true_ranks = rankdata(rows.truth, axis=-1)
    spreads = np.sqrt(rows.covariance(ranks, ranks) * rows.covariance(true_ranks, true_ranks))
    return np.asarray(ratio(rows.covariance(ranks, true_ranks), spreads).mean(0))


def _correlation_error(_: Scores, units: Units) -> float:
    """The standard error of a correlation by chance, if the rows of a unit were all alike."""
    return 1 / math.sqrt(units.effective_count)


def mean_absolute_error(rows: NumberRows) -> Array:
    return np.asarray(rows.mean(np.abs(rows.predicted - rows.truth)).mean(0))


NUMBER_METRICS = (
    NumberMetric(
        "r2",
        words="R²",
        heading="R²",
        compute=r2,
        lowest=-math.inf,
        chance=lambda _: 0.0,
        least_error=lambda *_: 0.0,  # Guessing falls below 0, so it cannot pass by luck.
    ),
    NumberMetric(
        "spearman",
        words="Spearman correlation",
        heading="spearman",
        compute=spearman,
        lowest=-1.0,
        chance=lambda _: 0.0,
        least_error=_correlation_error,
        ranking=Ranking(enough=0.7, ignores="scale or level", needs_new_data=True),
    ),
    NumberMetric(
        "mae",
        words="mean absolute error",
        heading="MAE",
        compute=mean_absolute_error,
        has_unit=True,
    ),
)
