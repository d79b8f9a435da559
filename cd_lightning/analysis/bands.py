"""Each layer's metrics on resamples of the test rows, and their 95% intervals."""

import math
from collections import defaultdict
from collections.abc import Collection
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats

from cd_lightning.analysis.curve import MetricCurve
from cd_lightning.analysis.depths import central
from cd_lightning.analysis.significance import Array, Flags, Units
from cd_lightning.base.records import CURVES, Band, Curves

Integers = NDArray[np.int64]
FEW = 10  # With fewer errors or hits than this, resamples understate the doubt.


def class_curves(
    curves: Curves, guesses: Integers, odds: Array, labels: Integers, units: Units, seed: int
) -> dict[str, MetricCurve]:
    """These curves of a classification, with their resamples.

    guesses: [layers, rows]; odds: [layers, logits, rows]; labels: [rows].
    """
    weights = units.resamples(seed)
    parts = [resampled(guesses, odds, labels, units, each, curves) for each in weights]
    counts = np.unique(labels, return_counts=True)[1]
    rows = len(labels)
    commonest = int(counts.max()) / rows
    even = 1 / len(counts)
    # Here all classes weigh alike, so a few groups of a rare class can decide much.
    weights_of_rows = even / np.bincount(labels)[labels]
    by_unit = units.sums(weights_of_rows * ((guesses == labels) - even))
    of_recalls = np.maximum((by_unit**2).sum(1), even * (1 - even) * (weights_of_rows**2).sum())
    at_chance: dict[str, tuple[float, Any, float]] = {
        "accuracy": (commonest, (commonest * (1 - commonest) / rows) ** 0.5, 1 / rows),
        "balanced_accuracy": (even, of_recalls**0.5, 1 / rows),
        "auc": (0.5, _auc_error_at_chance(odds, labels, units) if "auc" in curves else 0, 0),
        "f1": (np.nan, 0, 0),
    }
    return {
        name: MetricCurve(name, *_stacked(curves, parts, name), units, *at_chance[name])
        for name in curves
    }


def number_curves(
    curves: Curves, predicted: Array, labels: Array, units: Units, seed: int
) -> dict[str, MetricCurve]:
    """The same for a regression. predicted: [layers, targets, rows]; labels: [targets, rows].

    Spearman's correlation keeps the ranks of all rows in every resample.
    """
    truth = labels - labels.mean(-1, keepdims=True)
    errors = predicted - labels
    ranks, true_ranks = (stats.rankdata(each, axis=-1) for each in (predicted, labels))

    def of_draws(weights: Array) -> dict[str, Array]:
        shares = weights[:, units.of_row].T / (weights @ units.sizes)  # [rows, draws]

        def covariance(first: Array, second: Array) -> Array:
            whole = (first * second) @ shares
            found: Array = whole - (first @ shares) * (second @ shares)
            return np.where(np.abs(found) > 1e-12 * np.abs(whole), found, 0)

        unexplained = _ratio(errors**2 @ shares, covariance(truth, truth))
        spreads = np.sqrt(covariance(ranks, ranks) * covariance(true_ranks, true_ranks))
        by_target = {
            "r2": 1 - unexplained,
            "spearman": _ratio(covariance(ranks, true_ranks), spreads),
            "mae": np.abs(errors) @ shares,
        }
        return {name: each.mean(1).T for name, each in by_target.items()}

    parts = list(map(of_draws, units.resamples(seed)))
    least = {"spearman": (len(units.of_row) * len(labels)) ** -0.5}
    return {
        name: MetricCurve(name, *_stacked(curves, parts, name), units, 0.0, least.get(name, 0.0))
        for name in curves
    }


def band(curve: MetricCurve, labels: Integers | None = None) -> Band:
    """Each layer's interval. With the `labels` of classes, the metric is a share of rows."""
    rows = None if labels is None else _rows_behind(curve.name, np.bincount(labels))
    return [_interval(*each, rows) for each in zip(curve.values, curve.draws.T, strict=True)]


def _auc_error_at_chance(odds: Array, labels: Integers, units: Units) -> Array:
    """[layers]: the AUC's standard error if the scores say nothing of the labels.

    It is Mann and Whitney's, widened by how alike the ranks of a unit's rows are. That is taken
    from all units, since the few of a rare class cannot show it. odds: [layers, logits, rows].
    """
    rows = len(labels)
    pairs_in_units = max(1, units.sizes @ (units.sizes - 1))
    scored = range(odds.shape[1]) if odds.shape[1] > 1 else [1]
    variances = []
    for label, scores in zip(scored, odds.swapaxes(0, 1), strict=True):
        is_own = labels == label
        if is_own.all() or not is_own.any():
            continue
        ranks = stats.rankdata(scores, axis=-1)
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
        return np.zeros(len(odds))
    return np.asarray(np.sqrt(np.mean(variances, 0) / max(1, len(np.unique(labels)) - 1)))


def _stacked(curves: Curves, parts: list[dict[str, Array]], name: str) -> tuple[Array, Array]:
    return np.array(curves[name], dtype=float), np.concatenate([part[name] for part in parts])


def resampled(
    guesses: Integers,
    odds: Array,
    labels: Integers,
    units: Units,
    weights: Array,
    names: Collection[str] = CURVES,
) -> dict[str, Array]:
    """Each metric, [draws, layers], with the units weighted. NaN where it is undefined."""
    classes = max(2, odds.shape[1])
    scored = list(range(classes)) if classes > 2 else [1]
    by_row = np.ascontiguousarray(weights[:, units.of_row].T)  # [rows, draws]

    def totals(bins: Integers, counted: Flags | None = None, size: int = classes) -> Array:
        """[size, draws]: the weight of the rows in each bin."""
        rows = np.arange(len(bins)) if counted is None else np.flatnonzero(counted)
        members = sparse.csr_array((np.ones(len(rows)), (bins[rows], rows)), (size, len(bins)))
        return np.asarray(members @ by_row)

    def auc(scores: Array, positive: Flags) -> Array:
        # A bin for each positive row's score, and one for each gap: few, where classes are many.
        values = np.unique(scores[positive])
        bins = values.searchsorted(scores, "left") + values.searchsorted(scores, "right")
        ups, downs = (totals(bins, each, 2 * len(values) + 1) for each in (positive, ~positive))
        wins = np.einsum("rd,rd->d", ups, downs.cumsum(0) - downs / 2)
        return _ratio(wins, ups.sum(0) * downs.sum(0))

    sizes = totals(labels)
    found = defaultdict(list)
    for guessed, scores in zip(guesses, odds, strict=True):
        hits = totals(labels, guessed == labels)
        found["accuracy"].append(hits.sum(0) / sizes.sum(0))
        found["balanced_accuracy"].append(_mean(_ratio(hits, sizes)))
        if "f1" in names:
            found["f1"].append(_mean(_ratio(2 * hits, sizes + totals(guessed))[scored]))
        if "auc" in names:
            aucs = [auc(own, labels == k) for k, own in zip(scored, scores, strict=True)]
            found["auc"].append(_mean(np.array(aucs)))
    return {name: np.array(found[name]).T for name in names}


def _ratio(top: Array, bottom: Array) -> Array:
    return np.asarray(np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0))


def _mean(by_class: Array) -> Array:
    """Over the classes for which the metric is defined."""
    return _ratio(np.nansum(by_class, 0), 1.0 * np.isfinite(by_class).sum(0))


def _rows_behind(name: str, by_class: Integers) -> float:
    """How many independent rows would make a plain share as uncertain as this metric, roughly."""
    counts = by_class[by_class > 0]
    if name == "accuracy":
        return float(counts.sum())
    if name == "f1" and len(by_class) <= 2:
        return float(counts[-1])
    return float(len(counts) ** 2 / (1 / counts).sum())


def _interval(value: float, draws: Array, rows: float | None) -> list[float] | None:
    if math.isnan(value := float(value)):
        return None
    low, high = central(np.append(draws[np.isfinite(draws)], value), around=value)
    if rows is None:
        return [low, high]
    if min(value, 1 - value) * rows < FEW:  # Wilson's interval, which is never a single point.
        pull = NormalDist().inv_cdf(0.975) ** 2 / rows
        middle, half = value + pull / 2, (pull * value * (1 - value) + pull**2 / 4) ** 0.5
        low, high = min(low, (middle - half) / (1 + pull)), max(high, (middle + half) / (1 + pull))
    return [max(0.0, low), min(1.0, high)]
