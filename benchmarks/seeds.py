"""How often a concept depth's interval holds the layer that another seed's split gives.

From the repository's root: python -m benchmarks.seeds [DATASET ...]
"""

import sys
from itertools import permutations

import cd_lightning

SEEDS = 10
DATASETS = ("cities", "agreement", "geography", "counterfact")


def main() -> None:
    for dataset in sys.argv[1:] or DATASETS:
        runs = (cd_lightning.probe(dataset, seed=seed, progress=False) for seed in range(SEEDS))
        points = [run.concept_depth for run in runs if run.concept_depth]
        pairs = list(permutations(points, 2))
        held = sum(own.interval[0] <= other.layer <= own.interval[1] for own, other in pairs)
        layers = sorted(point.layer for point in points)
        print(f"{dataset}: layers {layers}, held in {held} of {len(pairs)} pairs", flush=True)


if __name__ == "__main__":
    main()
