"""Every metric by its name, and the curves that they make of the probes' scores."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from statistics import NormalDist

import numpy as np

from cd_lightning.stats.arrays import Array, as_list
from cd_lightning.stats.bootstrap import FOLDS_VARIANCE, Resamples, Units, observed, resampled
from cd_lightning.stats.curve import Band, Curve
from cd_lightning.stats.metrics.metric import Metric
from cd_lightning.stats.metrics.of_classes import CLASS_METRICS
from cd_lightning.stats.metrics.of_numbers import NUMBER_METRICS
from cd_lightning.stats.scores import Scores

METRICS: dict[str, Metric] = {each.name: each for each in (*CLASS_METRICS, *NUMBER_METRICS)}
FEW_ROWS = 10  # With fewer errors or hits than this, resamples understate the doubt.


def measure(scores: Scores, names: Iterable[str]) -> dict[str, Curve]:
    """The curves of some metrics of one task, without resamples."""
    values = observed(partial(_by_layer, scores, list(names)), len(scores.labels))
    return {name: curve_of(name, as_list(own), scores) for name, own in values.items()}


def curve_of(metric: str, values: list[float | None], scores: Scores) -> Curve:
    """A metric's values as a curve, with its chance level on the rows of `scores`."""
    chance = METRICS[metric].chance
    return Curve(metric, values, chance(scores.labels) if chance else None)


def measure_and_resample(scores: Scores, names: Iterable[str], seed: int) -> dict[str, Curve]:
    """The curves of some metrics of one task, with their resamples and intervals."""
    return with_resamples(measure(scores, names).values(), scores, seed)


def with_resamples(measured: Iterable[Curve], scores: Scores, seed: int) -> dict[str, Curve]:
    """Some metrics' curves of these scores by name, with resamples and intervals added."""
    curves = {each.name: each for each in measured}
    units = Units(scores.units)
    draws = resampled(partial(_by_layer, scores, list(curves)), units, seed)
    variance_factor = FOLDS_VARIANCE if scores.in_folds else 1.0
    for name, plain in curves.items():
        metric = METRICS[name]
        least_error = metric.least_error(scores, units) if metric.least_error else 0.0
        step = 1 / units.n_rows if metric.counts_rows else 0.0
        resamples = Resamples(draws[name], units, least_error, step, variance_factor)
        curve = Curve.from_resamples(name, plain.array, plain.chance, resamples)
        if metric.effective_rows:
            curve = replace(curve, interval=_of_shares(curve, metric.effective_rows(scores.labels)))
        curves[name] = replace(curve, interval=_within_range(curve, metric))
    return curves


def _by_layer(scores: Scores, names: list[str], weights: Array) -> dict[str, Array]:
    """Each metric's scores, [draws, layers]. weights: [rows, draws]."""
    weighted_rows = type(METRICS[names[0]]).weighted_rows
    found = {name: np.empty((weights.shape[1], len(scores.outputs))) for name in names}
    for layer, outputs in enumerate(scores.outputs):
        rows = to_rank = weighted_rows(outputs, scores.labels, weights)
        if scores.offsets is not None:
            to_rank = weighted_rows(scores.to_rank(layer), scores.labels, weights)
        for name in names:
            metric = METRICS[name]
            found[name][:, layer] = metric.compute(to_rank if metric.ranking else rows)
    return found


def _within_range(curve: Curve, metric: Metric) -> Band:
    """The curve's intervals, cut to the values that its metric can take."""
    highest = np.inf if metric.has_unit else 1.0
    return [
        ends and np.clip(ends, metric.lowest, highest).tolist() for ends in curve.interval or []
    ]


def _of_shares(curve: Curve, rows: float) -> Band:
    """The intervals of a share. Near 0 and 1 they take in Wilson's, which is never a point."""
    band: Band = []
    for value, ends in zip(curve.values, curve.interval or [], strict=True):
        if value is None or ends is None:
            band.append(None)
            continue
        if min(value, 1 - value) * rows < FEW_ROWS:
            ends = [*ends, *_wilson(value, rows)]
        band.append([min(ends), max(ends)])
    return band


def _wilson(share: float, rows: float) -> tuple[float, float]:
    pull = NormalDist().inv_cdf(0.975) ** 2 / rows
    middle = share + pull / 2
    half = (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return (middle - half) / (1 + pull), (middle + half) / (1 + pull)
