"""How far the concept depth moves with the seed, and how often its interval allows for that.

From the repository's root: python -m benchmarks.seeds [DATASET ...]
"""

import sys
from collections import Counter
from itertools import permutations

import cd_lightning

SEEDS = 10
DATASETS = ("cities", "agreement", "geography", "counterfact")


def main() -> None:
    for dataset in sys.argv[1:] or DATASETS:
        runs = [cd_lightning.probe(dataset, seed=seed, progress=False) for seed in range(SEEDS)]
        points = [run.concept_depth for run in runs if run.concept_depth]
        pairs = list(permutations(points, 2))
        held = sum(own.interval[0] <= other.layer <= own.interval[1] for own, other in pairs)
        layers = sorted(point.layer for point in points)
        close = max((layers.count(each) + layers.count(each + 1) for each in layers), default=0)
        types = dict(Counter(run.verdict.type for run in runs))
        print(
            f"{dataset}, {runs[0].n_test:,} test rows: layers {layers}, within one layer on "
            f"{close} of {SEEDS} seeds, held in {held} of {len(pairs)} pairs, types {types}",
            flush=True,
        )


if __name__ == "__main__":
    main()
