"""The metrics of classification. To add one, write its function and list it in `CLASS_METRICS`."""

from functools import cached_property

import numpy as np

from cd_lightning.stats.arrays import Array, Flags, Integers, ratio
from cd_lightning.stats.bootstrap import Units
from cd_lightning.stats.metrics.metric import Metric, Ranking
from cd_lightning.stats.scores import Scores, log_odds, predictions

FEW_BINS = 8  # Up to so many, a dense product is quicker than a sparse one.


class ClassRows:
    """One layer's logits for the test rows, which each resample weighs in its own way.

    logits: [logits, rows]; labels: [rows]; weights: [rows, draws]. All counts are [classes, draws].
    """

    def __init__(self, logits: Array, labels: Integers, weights: Array) -> None:
        self.logits = logits
        self.labels = labels
        self.n_classes = max(2, len(logits))
        self.scored_classes = _scored_classes(len(logits))
        self._weights = weights

    @cached_property
    def sizes(self) -> Array:
        """The rows that have each label."""
        return self.totals(self.labels, self.n_classes)

    @cached_property
    def guessed(self) -> Array:
        """The rows that the probe gives each label."""
        return self.totals(predictions(self.logits), self.n_classes)

    @cached_property
    def hits(self) -> Array:
        """The rows of each label that the probe gets right."""
        return self.totals(self.labels, self.n_classes, predictions(self.logits) == self.labels)

    def totals(self, bins: Integers, n_bins: int, counted: Flags | None = None) -> Array:
        """The weight of the `counted` rows in each bin: [bins, draws]. bins: [rows]."""
        counted = np.ones(len(bins), dtype=bool) if counted is None else counted
        if n_bins <= FEW_BINS:
            is_member = counted & (bins == np.arange(n_bins)[:, None])
            return np.asarray(is_member.astype(float) @ self._weights)
        from scipy import sparse  # Slow to import.

        starts = np.append(0, counted.cumsum())
        members = (np.ones(starts[-1]), bins[counted], starts)
        return np.asarray(sparse.csc_array(members, (n_bins, len(bins))) @ self._weights)


class ClassMetric(Metric):
    weighted_rows = ClassRows


def accuracy(rows: ClassRows) -> Array:
    return ratio(rows.hits.sum(0), rows.sizes.sum(0))


def balanced_accuracy(rows: ClassRows) -> Array:
    """The mean of the labels' recalls."""
    return _mean_over_classes(ratio(rows.hits, rows.sizes))


def f1(rows: ClassRows) -> Array:
    by_class = ratio(2 * rows.hits, rows.sizes + rows.guessed)
    return _mean_over_classes(by_class[rows.scored_classes])


def auc(rows: ClassRows) -> Array:
    """The area under the ROC curve, of each label against the rest."""
    by_class = []
    for label, odds in zip(rows.scored_classes, log_odds(rows.logits), strict=True):
        is_own = rows.labels == label
        # A bin for each own row's score, and one for each gap: few, where classes are many.
        own_odds = np.unique(odds[is_own])
        bins = own_odds.searchsorted(odds, "left") + own_odds.searchsorted(odds, "right")
        own = rows.totals(bins, 2 * len(own_odds) + 1, is_own)
        others = rows.totals(bins, 2 * len(own_odds) + 1, ~is_own)
        wins = np.einsum("bd,bd->d", own, others.cumsum(0) - others / 2)
        by_class.append(ratio(wins, own.sum(0) * others.sum(0)))
    return _mean_over_classes(np.array(by_class))


def matthews_correlation(rows: ClassRows) -> Array:
    """The correlation of the predicted labels with the true ones, for any number of labels."""
    total = rows.sizes.sum(0)
    covariance = rows.hits.sum(0) * total - (rows.sizes * rows.guessed).sum(0)
    of_truth = total**2 - (rows.sizes**2).sum(0)
    of_guesses = total**2 - (rows.guessed**2).sum(0)
    # A constant answer scores 0, as in scikit-learn.
    found = np.where(of_guesses > 0, ratio(covariance, np.sqrt(of_truth * of_guesses)), 0)
    return np.where(of_truth > 0, found, np.nan)


def _scored_classes(logits: int) -> list[int]:
    """The classes that F1 and AUC are of: all, or of two only the positive one."""
    return list(range(logits)) if logits > 2 else [1]


def _mean_over_classes(by_class: Array) -> Array:
    """[classes, draws] -> [draws], over the classes for which the score is defined."""
    return ratio(np.nansum(by_class, 0), np.isfinite(by_class).sum(0))


def _commonest_share(labels: Integers) -> float:
    return int(np.bincount(labels).max()) / len(labels)


def _even_share(labels: Integers) -> float:
    return 1 / len(np.unique(labels))


def error_of_share(share: float, rows: int) -> float:
    """The standard error of a share of independent rows."""
    return float((share * (1 - share) / rows) ** 0.5)


def _accuracy_error(scores: Scores, _: Units) -> float:
    return error_of_share(_commonest_share(scores.labels), len(scores.labels))


def _balanced_error(scores: Scores, units: Units) -> Array:
    """The least standard error of balanced accuracy: [layers].

    All classes weigh alike in it, so a few groups of a rare class can decide much.
    """
    chance = _even_share(scores.labels)
    weights = chance / np.bincount(scores.labels)[scores.labels]
    is_right = predictions(scores.outputs) == scores.labels
    in_groups = (units.sums(weights * (is_right - chance)) ** 2).sum(1)
    if_independent = chance * (1 - chance) * (weights**2).sum()
    return np.asarray(np.maximum(in_groups, if_independent) ** 0.5)


def _auc_error(scores: Scores, units: Units) -> Array:
    """Mann and Whitney's error, [layers], widened by how alike the ranks of a unit's rows are.

    That likeness is taken from all units, since the few of a rare class cannot show it.
    """
    from scipy.stats import rankdata  # Slow to import.

    rows = units.n_rows
    pairs_in_units = max(1, units.sizes @ (units.sizes - 1))
    odds_by_class = log_odds(scores.outputs).swapaxes(0, 1)
    variances = []
    for label, odds in zip(_scored_classes(len(odds_by_class)), odds_by_class, strict=True):
        is_own = scores.labels == label
        if is_own.all() or not is_own.any():
            continue
        ranks = rankdata(odds, axis=-1)
        for side in (is_own, ~is_own):
            ranks[:, side] -= ranks[:, side].mean(1, keepdims=True)
        squares = (ranks**2).sum(1)
        products = (units.sums(ranks) ** 2).sum(1) - squares
        likeness = (products / pairs_in_units / np.maximum(squares / rows, 1e-12)).clip(0, 1)
        weights = np.where(is_own, 1 / is_own.sum(), -1 / (~is_own).sum())
        if_independent = weights @ weights
        if_copies = max(if_independent, (units.sums(weights[None]) ** 2).sum())
        spread = (1 - likeness) * if_independent + likeness * if_copies
        variances.append(spread * (rows + 1) / (12 * rows))
    if not variances:
        return np.zeros(len(scores.outputs))
    free_classes = max(1, len(np.unique(scores.labels)) - 1)
    return np.asarray(np.sqrt(np.mean(variances, 0) / free_classes))


def _rows_of_class_mean(labels: Integers) -> float:
    """A mean over classes is about as uncertain as a share of this many rows."""
    counts = np.unique(labels, return_counts=True)[1]
    return float(len(counts) ** 2 / (1 / counts).sum())


def _rows_of_f1(labels: Integers) -> float:
    """With two labels, F1 rests on the positive rows."""
    if labels.max() > 1:
        return _rows_of_class_mean(labels)
    return float(np.sum(labels == labels.max()))


CLASS_METRICS = (
    ClassMetric(
        "accuracy",
        words="accuracy",
        heading="accuracy",
        compute=accuracy,
        chance=_commonest_share,
        least_error=_accuracy_error,
        counts_rows=True,
        effective_rows=len,
    ),
    ClassMetric(
        "balanced_accuracy",
        words="balanced accuracy",
        heading="balanced",
        compute=balanced_accuracy,
        chance=_even_share,
        least_error=_balanced_error,
        counts_rows=True,
        effective_rows=_rows_of_class_mean,
        for_imbalance=True,
    ),
    ClassMetric(
        "f1", words="F1", heading="F1", compute=f1, effective_rows=_rows_of_f1, is_macro=True
    ),
    ClassMetric(
        "auc",
        words="AUC",
        heading="AUC",
        compute=auc,
        chance=lambda _: 0.5,
        least_error=_auc_error,
        effective_rows=_rows_of_class_mean,
        is_macro=True,
        # An AUC is always further from chance than its accuracy: 0.7 goes with about 0.77.
        ranking=Ranking(enough=0.8, ignores="threshold", needs_new_data=False),
    ),
    ClassMetric(
        "mcc",
        words="Matthews correlation",
        heading="MCC",
        compute=matthews_correlation,
        lowest=-1.0,
        chance=lambda _: 0.0,
        for_imbalance=True,
    ),
)
