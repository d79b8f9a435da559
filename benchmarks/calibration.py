"""How often the statistics are right, on simulated test rows whose true curve is known.

From the repository's root: python -m benchmarks.calibration
"""

import numpy as np

from tests.simulations import (
    DEPENDENCE,
    HILL,
    RAMP,
    STEP,
    band_coverage,
    depth_coverage,
    flat,
    found_points,
    headlines,
    point_coverage,
    share_found,
    types,
)

RUNS, BAND_RUNS, POINT_RUNS = 5000, 200, 500


def shares(dependence: str) -> dict[str, float]:
    found = {}
    for level, rows in ((0.5, 300), (0.5, 72), (0.7, 300)):
        points = found_points(flat(level), dependence, RUNS, rows)
        for name in ("jump", "significant_jump", *["onset"] * (level == 0.5)):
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
        "": {},
        ", 90:10": rare,
        ", 90:10, leaning": rare | {"lean": 2},
        ", AUC": {"metric": "auc"},
        ", AUC, 90:10": rare | {"metric": "auc"},
    }
    for name, case in cases.items():
        curves = headlines(
            flat(0.5), dependence, BAND_RUNS if "AUC" in name else POINT_RUNS, **case
        )
        found[f"flat at chance{name}: has concept_depth"] = np.mean(
            [bool(each.concept_depth()) for each in curves]
        )
    for name, truth, kind in (("step", STEP, "sudden"), ("ramp", RAMP, "gradual")):
        curves = list(headlines(truth, dependence, POINT_RUNS))
        found[f"{name}: concept_depth covered"] = depth_coverage(truth, curves)
        found[f"{name}: called {kind}"] = types(curves)[kind] / POINT_RUNS
    covered = point_coverage(HILL, dependence, POINT_RUNS)
    return found | {f"covered: {name}": share for name, share in covered.items()}


def main() -> None:
    columns = {dependence: shares(dependence) for dependence in DEPENDENCE}
    print(f"{'':48}", *(f"{name:>12}" for name in columns))
    for row in columns["independent"]:
        print(f"{row:48}", *(f"{column[row]:12.1%}" for column in columns.values()))


if __name__ == "__main__":
    main()
