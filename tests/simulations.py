"""Test rows whose true curve is known, and how often the statistics find it."""

from collections import Counter

import numpy as np
import torch
from scipy.stats import norm
from sklearn.isotonic import isotonic_regression

from cd_lightning.analysis.bands import band, class_curves, number_curves, resampled
from cd_lightning.analysis.depths import PointFinder, with_intervals
from cd_lightning.analysis.points import depth_points
from cd_lightning.analysis.significance import Units
from cd_lightning.analysis.verdict import verdict
from cd_lightning.base.records import Curves
from cd_lightning.probes.metrics import layer_curves, regression_curves

STEP = np.array([0.55] * 10 + [0.8] * 20)
RAMP = np.concatenate([[0.55] * 9, np.linspace(0.55, 0.9, 13), [0.9] * 8])
# Bumps that pass halfway: one that falls back to chance, and one like agreement's, which sags.
BUMP = np.array([0.55] * 3 + [0.78] * 2 + [0.55] * 7 + [0.9] * 18)
SAG = np.array([0.6, 0.7, 0.7, 0.78, 0.77, 0.72, 0.7, 0.66, 0.72, 0.82, 0.85, 0.84] + [0.98] * 18)
# Every point but `converge` has one clear layer here.
HILL = np.array([0.55] * 6 + [0.74, 0.76, 0.79, 0.82, 0.89, 0.91, 0.86] + [0.85] * 3)
# The correlation of a row's margin from one layer to the next, and the rows to a group.
DEPENDENCE = {"independent": (0.0, 1), "like layers": (0.8, 1), "groups of 4": (0.5, 4)}


def flat(level):
    return np.full(30, level)


def draw(truth, rows, dependence, generator, one_in=2):
    """Logits [layers, rows], labels and units. A group's rows share a label and much luck."""
    carried, size = DEPENDENCE[dependence]
    units = np.arange(rows) // size
    noise = 0.7**0.5 * generator.normal(size=(len(truth), rows))[:, units]
    noise += 0.3**0.5 * generator.normal(size=noise.shape)
    for layer in range(1, len(truth)):
        noise[layer] = carried * noise[layer - 1] + (1 - carried**2) ** 0.5 * noise[layer]
    labels = 1 * (units % one_in == 1)
    return (norm.ppf(truth)[:, None] + noise) * (2 * labels - 1), labels, Units(units)


def found_points(truth, dependence, runs, rows=300):
    """For each point's name, how many runs put it at each layer, or at None."""
    generator, counts = np.random.default_rng(0), {}
    for _ in range(runs):
        logits, labels, units = draw(truth, rows, dependence, generator)
        for name, point in PointFinder((logits > 0) == labels, 0.5, units).observed.named():
            counts.setdefault(name, Counter())[point and point.layer] += 1
    return counts


def share_found(counts):
    return 1 - counts[None] / counts.total()


def band_coverage(truth, dependence, runs, rows=300):
    """By metric, the share of runs and layers whose interval holds the truth."""
    generator, covered = np.random.default_rng(0), Counter()
    true = dict.fromkeys(("accuracy", "balanced_accuracy", "f1"), truth)
    true["auc"] = norm.cdf(2**0.5 * norm.ppf(truth))
    for seed in range(runs):
        logits, labels, units = draw(truth, rows, dependence, generator)
        for name, curve in curves_of(logits, labels, units, seed).items():
            low, high = np.transpose(band(curve, labels))
            covered[name] += np.mean((low <= true[name]) & (true[name] <= high)) / runs
    return covered


def point_coverage(truth, dependence, runs, rows=300):
    """By point, the share of the runs that have it whose interval holds its true layer."""
    generator, true = np.random.default_rng(0), depth_points(truth.tolist())
    layers = {name: point.layer for name, point in true.named() if point}
    layers["significant_jump"] = layers["jump"]
    covered = {name: [] for name in layers}
    for seed in range(runs):
        logits, labels, units = draw(truth, rows, dependence, generator)
        depths = PointFinder((logits > 0) == labels, 0.5, units)
        for name, point in with_intervals(depths.observed, depths.resampled(seed))[0].named():
            if point and name in layers:
                covered[name].append(point.interval[0] <= layers[name] <= point.interval[1])
    return {name: np.mean(each) for name, each in covered.items()}


def curves_of(logits, labels, units, seed=0):
    curves = layer_curves(torch.tensor(logits[:, None]), torch.tensor(labels))
    return class_curves(curves, 1 * (logits > 0), logits[:, None], labels, units, seed)


def headlines(truth, dependence, runs, metric="accuracy", one_in=2, lean=0.0):
    """The metric's curve in each run. One row in `one_in` is positive, and answers `lean` to no."""
    generator = np.random.default_rng(0)
    for seed in range(runs):
        logits, labels, units = draw(truth, 300, dependence, generator, one_in)
        logits -= lean
        shape = (1 * (logits > 0), logits[:, None], labels, units)
        whole = resampled(*shape, units.unit_weights, [metric])
        yield class_curves(Curves({metric: whole[metric][0]}), *shape, seed)[metric]


def flat_regressions(dependence, runs, rows=300):
    """R² curves of predictions that say nothing, and are shrunk as ridge's then are."""
    generator = np.random.default_rng(0)
    for seed in range(runs):
        noise, _, units = draw(flat(0.5), rows, dependence, generator)
        predicted = 0.05 * noise[:, None]
        targets = draw([0.5], rows, dependence, generator)[0]
        scores = regression_curves(torch.tensor(predicted), torch.tensor(targets.T))
        yield number_curves(Curves(r2=scores.r2), predicted, targets, units, seed)["r2"]


def true_depth(truth):
    steady = isotonic_regression(truth[: truth.argmax() + 1])
    return np.argmax(steady - 0.5 >= (truth.max() - 0.5) / 2 - 1e-9)


def depth_coverage(truth, curves):
    """The share of the runs whose concept depth's interval holds the true layer."""
    layer = true_depth(truth)
    found = (curve.concept_depth() for curve in curves)
    return np.mean([bool(p) and p.interval[0] <= layer <= p.interval[1] for p in found])


def types(curves):
    return Counter(verdict(curve, 1, None).type for curve in curves)
