"""How often the statistics are right, on simulated test rows whose true curve is known.

From the repository's root: python -m benchmarks.calibration [DEPENDENCE ...]
"""

import sys
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from cd_lightning.stats.curve import Curve
from cd_lightning.stats.depth import concept_depth, rise, rise_of, steady_curve
from tests.simulations import (
    BUMP,
    CREEP,
    DEPENDENCE,
    HILL,
    RAMP,
    SAG,
    STEP,
    band_coverage,
    cross_validated,
    depth_coverage,
    flat,
    flat_regressions,
    found_points,
    headlines,
    point_coverage,
    share_found,
    true_depth,
    types,
)

RUNS, FLAT_RUNS, BAND_RUNS, POINT_RUNS = 2000, 1000, 200, 500
SHAPES = {"step": STEP, "creep": CREEP, "ramp": RAMP, "bump": BUMP, "sag": SAG}
# The distance between the labels' states, by layer, for probes that are really fitted.
SIGNALS = {"ramp": (RAMP - RAMP[0]) * 3 / np.ptp(RAMP), "slow rise": np.linspace(0, 2, 30)}


def shares(dependence: str) -> dict[str, float]:
    found = {}
    for level, rows in ((0.5, 300), (0.5, 72), (0.7, 300)):
        points = found_points(flat(level), dependence, RUNS, rows)
        names = ["jump", "significant_jump"]
        if level == 0.5:
            names.append("onset")
        for name in names:
            found[f"flat at {level}, {rows} rows: has {name}"] = share_found(points[name])
    points = found_points(STEP, dependence, RUNS)
    for name in ("jump", "significant_jump"):
        found[f"step: {name} at its layer"] = points[name][10] / RUNS
    found["ramp: has onset"] = share_found(found_points(RAMP, dependence, RUNS)["onset"])
    for rows in (300, 72):
        covered = band_coverage(np.array([0.5, 0.7, 0.9, 0.99]), dependence, BAND_RUNS, rows)
        found |= {f"covered, {rows} rows: {name}": share for name, share in covered.items()}
    rare = {"metric": "balanced_accuracy", "one_in": 10}
    cases = {
        "accuracy": {},
        "balanced, 90:10": rare,
        "balanced, 90:10, leaning": rare | {"lean": 2},
        "AUC": {"metric": "auc"},
        "AUC, 90:10": rare | {"metric": "auc"},
    }
    flats = {name: headlines(flat(0.5), dependence, FLAT_RUNS, **c) for name, c in cases.items()}
    flats["R²"] = flat_regressions(dependence, FLAT_RUNS)
    flats["Spearman"] = flat_regressions(dependence, FLAT_RUNS, "spearman")
    for name, curves in flats.items():
        found[f"at chance, {name}: has concept_depth"] = _share_with_depth(curves)
    for name, truth in SHAPES.items():
        curves = list(headlines(truth, dependence, POINT_RUNS))
        found[f"{name}: concept_depth covered"] = depth_coverage(truth, curves)
        layers = [getattr(concept_depth(each), "layer", None) for each in curves]
        found[f"{name}: concept_depth at its layer"] = layers.count(true_depth(truth)) / POINT_RUNS
        found[f"{name}: called sudden"] = types(curves)["sudden"] / POINT_RUNS
        ends = np.array([rise(each).end for each in curves]) - rise_of(steady_curve(truth)).end
        found[f"{name}: rise ends within 2 layers"] = np.mean(abs(ends) <= 2)
    covered = point_coverage(HILL, dependence, POINT_RUNS)
    return found | {f"covered: {name}": share for name, share in covered.items()}


def shares_in_folds(dependence: str) -> dict[str, float]:
    found = {}
    for metric, one_in in (("accuracy", 2), ("auc", 2), ("balanced_accuracy", 10)):
        curves = list(cross_validated(np.zeros(30), dependence, FLAT_RUNS, metric, one_in=one_in))
        name = f"folds at chance, {metric}"
        found[f"{name}: has concept_depth"] = _share_with_depth(curves)
        found[f"{name}: the same, undoubled"] = _share_with_depth(map(_undoubled, curves))
        found[f"{name}: covered"] = _band_coverage(curves, 0.5)
    for name, signal in SIGNALS.items():
        curves = list(cross_validated(signal, dependence, POINT_RUNS))
        truth = np.mean([curve.array for curve in curves], axis=0)
        found[f"folds, {name}: covered"] = _band_coverage(curves, truth)
        found[f"folds, {name}: concept_depth covered"] = depth_coverage(truth, curves)
    return found


def _share_with_depth(curves: Iterable[Curve]) -> float:
    return np.mean([concept_depth(each) is not None for each in curves])


def _undoubled(curve: Curve) -> Curve:
    """The curve as if its rows were independent."""
    return replace(curve, resamples=replace(curve.bootstrap, variance_factor=1.0))


def _band_coverage(curves: list[Curve], truth: float | np.ndarray) -> float:
    low, high = np.moveaxis([curve.interval for curve in curves], -1, 0)
    return np.mean((low <= truth) & (truth <= high))


def main() -> None:
    columns = {each: shares(each) | shares_in_folds(each) for each in sys.argv[1:] or DEPENDENCE}
    print(f"{'':56}", *(f"{name:>12}" for name in columns))
    for row in next(iter(columns.values())):
        print(f"{row:56}", *(f"{column[row]:12.1%}" for column in columns.values()))


if __name__ == "__main__":
    main()
