"""Test rows whose true curve is known, and how often the statistics find it."""

from collections import Counter
from itertools import permutations

import numpy as np
from scipy.stats import norm
from sklearn.isotonic import isotonic_regression

from cd_lightning.experiments.trace.route import TwinRows
from cd_lightning.stats.depth import concept_depth
from cd_lightning.stats.metrics import measure_and_resample
from cd_lightning.stats.points import depth_points
from cd_lightning.stats.scores import Scores
from cd_lightning.stats.tested_points import points_with_tests, with_intervals
from cd_lightning.stats.verdict import verdict

STEP = np.array([0.55] * 10 + [0.8] * 20)
RAMP = np.concatenate([[0.55] * 9, np.linspace(0.55, 0.9, 13), [0.9] * 8])
CREEP = np.concatenate([np.linspace(0.5, 0.59, 9), np.linspace(0.86, 0.97, 21)])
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
    return (norm.ppf(truth)[:, None] + noise) * (2 * labels - 1), labels, units


def curves_of(logits, labels, units, seed=0, names=("accuracy", "auc")):
    """logits: [layers, rows], of two labels."""
    scores = Scores(list(range(len(labels))), labels, units, logits[:, None])
    return measure_and_resample(scores, names, seed)


def points_of(accuracy, **options):
    """The points of an accuracy curve on the rows as they are."""
    return points_with_tests(accuracy, accuracy.array[None], **options)[0]


def points_with_intervals(accuracy):
    resampled = points_with_tests(accuracy, accuracy.bootstrap.draws)
    return with_intervals(points_of(accuracy), resampled)


def found_points(truth, dependence, runs, rows=300):
    """For each point's name, how many runs put it at each layer, or at None."""
    counts = {}
    for curve in headlines(truth, dependence, runs, rows=rows):
        for name, point in points_of(curve).named():
            counts.setdefault(name, Counter())[point and point.layer] += 1
    return counts


def share_found(counts):
    return 1 - counts[None] / counts.total()


def band_coverage(truth, dependence, runs, rows=300):
    """By metric, the share of runs and layers whose interval holds the truth."""
    generator = np.random.default_rng(0)
    covered = Counter()
    true = dict.fromkeys(("accuracy", "balanced_accuracy", "f1"), truth)
    true["auc"] = norm.cdf(2**0.5 * norm.ppf(truth))
    for seed in range(runs):
        logits, labels, units = draw(truth, rows, dependence, generator)
        for name, curve in curves_of(logits, labels, units, seed, true).items():
            low, high = np.transpose(curve.interval)
            covered[name] += np.mean((low <= true[name]) & (true[name] <= high)) / runs
    return covered


def point_coverage(truth, dependence, runs):
    """By point, the share of the runs that have it whose interval holds its true layer."""
    layers = {name: point.layer for name, point in depth_points(truth.tolist()).named() if point}
    layers["significant_jump"] = layers["jump"]
    covered = {name: [] for name in layers}
    for curve in headlines(truth, dependence, runs):
        for name, point in points_with_intervals(curve)[0].named():
            if point and name in layers:
                covered[name].append(point.interval[0] <= layers[name] <= point.interval[1])
    return {name: np.mean(each) for name, each in covered.items()}


def headlines(truth, dependence, runs, metric="accuracy", one_in=2, lean=0.0, rows=300):
    """The metric's curve in each run. One row in `one_in` is positive, and answers `lean` to no."""
    generator = np.random.default_rng(0)
    for seed in range(runs):
        logits, labels, units = draw(truth, rows, dependence, generator, one_in)
        yield curves_of(logits - lean, labels, units, seed, [metric])[metric]


def flat_regressions(dependence, runs, metric="r2", rows=300):
    """Curves of predictions that say nothing, and are shrunk as ridge's then are."""
    generator = np.random.default_rng(0)
    for seed in range(runs):
        noise, _, units = draw(flat(0.5), rows, dependence, generator)
        targets = draw([0.5], rows, dependence, generator)[0]
        scores = Scores(list(range(rows)), targets.T, units, 0.05 * noise[:, None])
        yield measure_and_resample(scores, [metric], seed)[metric]


def cross_validated(signal, dependence, runs, metric="accuracy", rows=300, width=32, one_in=2):
    """The metric's curve in each run, from ridge classifiers that are really fitted in five folds.

    `signal` is each layer's distance between the labels' mean states, in standard deviations.
    """
    generator = np.random.default_rng(0)
    carried, size = DEPENDENCE[dependence]
    units = np.arange(rows) // size
    labels = 1 * (units % one_in == 1)
    folds = units // one_in % 5
    targets = labels - labels.mean()
    for seed in range(runs):
        shape = (len(signal), rows, width)
        states = generator.normal(size=shape)
        if size > 1:
            states = 0.3**0.5 * states + 0.7**0.5 * generator.normal(size=shape)[:, units]
        for layer in range(1, len(signal)):
            states[layer] = carried * states[layer - 1] + (1 - carried**2) ** 0.5 * states[layer]
        states[..., 0] += np.outer(signal, labels - 0.5)
        logits = np.empty(shape[:2])
        for fold in range(5):
            known = states[:, folds != fold]
            gram = known.mT @ known + len(known[0]) * np.eye(width)
            weights = np.linalg.solve(gram, known.mT @ targets[folds != fold, None])
            logits[:, folds == fold] = (states[:, folds == fold] @ weights)[..., 0]
        scores = Scores(list(range(rows)), labels, units, logits[:, None], in_folds=True)
        yield measure_and_resample(scores, [metric], seed)[metric]


def true_depth(truth):
    steady = isotonic_regression(truth[: truth.argmax() + 1])
    return np.argmax(steady - 0.5 >= (truth.max() - 0.5) / 2 - 1e-9)


def depth_coverage(truth, curves):
    """The share of the runs whose concept depth's interval holds the true layer."""
    layer = true_depth(truth)
    found = map(concept_depth, curves)
    return np.mean([bool(p) and p.interval[0] <= layer <= p.interval[1] for p in found])


def types(curves):
    return Counter(verdict(curve).type for curve in curves)


def share_with_a_false_effect(groups, runs, heads=12, layers=12):
    """The share of traces with a cell outside the band, where all shifts are large but noise."""
    generator = np.random.default_rng(0)
    units = np.arange(2 * groups) // 2
    named = 0
    for seed in range(runs):
        rows = TwinRows(generator.normal(5, 1, size=groups)[units], units, seed)
        shifts = generator.normal(0, 5, size=(groups, 1 + heads, layers))[units]
        shifts += generator.normal(0, 2, size=shifts.shape)
        route = rows.route(np.zeros((len(units), layers)))
        route = rows.with_effects(route, shifts[:, :1], shifts[:, 1:])
        of_span = route.spans[0].notable & ~route.spans[0].used
        named += any(of_span) or any(any(each.notable) for each in route.heads)
    return named / runs


def coverage_with_recurring_prompts(design, prompts, runs):
    """The share of traces whose gap's interval holds the mean over all prompts that there are."""
    generator = np.random.default_rng(0)
    pairs = np.array(list(permutations(range(prompts), 2)))
    if design == "one corrupted":
        pairs = pairs[(pairs == 0).any(axis=1)]
    covered = 0
    for seed in range(runs):
        strengths = generator.normal(4, 1.5, prompts)
        if design == "one corrupted":
            strengths[0] = 4  # That prompt stays the same in new pairs.
        luck = generator.normal(0, 0.5, (prompts, prompts))
        gaps = strengths[pairs].sum(axis=1) + (luck + luck.T)[*pairs.T]
        route = TwinRows(gaps, pairs[:, 0], seed, pairs[:, 1]).route(gaps[:, None])
        low, high = route.gap.interval_at(0)
        covered += low <= 8 <= high
    return covered / runs
