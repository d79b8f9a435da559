"""95% intervals of each layer's metrics, from the same resamples at every layer."""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from cd_lightning.analysis.depths import central
from cd_lightning.analysis.significance import Array, Flags, Units
from cd_lightning.base.records import Band, Curves

Integers = NDArray[np.int64]
FEW = 10  # With fewer errors or hits than this, resamples understate the doubt.


def bands(
    curves: Curves, guesses: Integers, odds: Array, labels: Integers, units: Units, seed: int
) -> dict[str, Band]:
    """Each metric's interval at every layer, by the metric's name.

    guesses: [layers, rows]; odds: [layers, logits, rows]; labels: [rows].
    """
    parts = [resampled(guesses, odds, labels, units, each) for each in units.resamples(seed)]
    counts = np.bincount(labels)
    found: dict[str, Band] = {}
    for name, values in curves.items():
        draws = np.concatenate([part[name] for part in parts]).T
        rows = _rows_behind(name, counts[counts > 0], odds.shape[1])
        found[name] = [_interval(*each, rows) for each in zip(values, draws, strict=True)]
    return found


def resampled(
    guesses: Integers, odds: Array, labels: Integers, units: Units, weights: Array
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

    sizes, by_layer = totals(labels), []
    for guessed, scores in zip(guesses, odds, strict=True):
        hits = totals(labels, guessed == labels)
        aucs = [auc(own, labels == k) for k, own in zip(scored, scores, strict=True)]
        by_layer.append(
            [
                hits.sum(0) / sizes.sum(0),
                _mean(_ratio(hits, sizes)),
                _mean(_ratio(2 * hits, sizes + totals(guessed))[scored]),
                _mean(np.array(aucs)),
            ]
        )
    names = ("accuracy", "balanced_accuracy", "f1", "auc")
    return dict(zip(names, np.array(by_layer).transpose(1, 2, 0), strict=True))


def _ratio(top: Array, bottom: Array) -> Array:
    return np.asarray(np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0))


def _mean(by_class: Array) -> Array:
    """Over the classes for which the metric is defined."""
    return _ratio(np.nansum(by_class, 0), 1.0 * np.isfinite(by_class).sum(0))


def _rows_behind(name: str, counts: Integers, logits: int) -> float:
    """How many independent rows would make a plain share as uncertain as this metric, roughly."""
    if name == "accuracy":
        return float(counts.sum())
    if name == "f1" and logits == 1:
        return float(counts[-1])
    return float(len(counts) ** 2 / (1 / counts).sum())


def _interval(value: float | None, draws: Array, rows: float) -> list[float] | None:
    if value is None:
        return None
    low, high = central(np.append(draws[np.isfinite(draws)], value), around=value)
    if min(value, 1 - value) * rows < FEW:  # Wilson's interval, which is never a single point.
        pull = NormalDist().inv_cdf(0.975) ** 2 / rows
        middle, half = value + pull / 2, (pull * value * (1 - value) + pull**2 / 4) ** 0.5
        low, high = min(low, (middle - half) / (1 + pull)), max(high, (middle + half) / (1 + pull))
    return [max(0.0, low), min(1.0, high)]
