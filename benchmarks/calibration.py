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
    flat,
    found_points,
    point_coverage,
    share_found,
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
    covered = point_coverage(HILL, dependence, POINT_RUNS)
    return found | {f"covered: {name}": share for name, share in covered.items()}


def main() -> None:
    columns = {dependence: shares(dependence) for dependence in DEPENDENCE}
    print(f"{'':48}", *(f"{name:>12}" for name in columns))
    for row in columns["independent"]:
        print(f"{row:48}", *(f"{column[row]:12.1%}" for column in columns.values()))


if __name__ == "__main__":
    main()
