"""Divides prompts among the ranks, both for computing their states and for reading them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from cd_lightning.llm.token_ids import TokenIds, unshared_lengths


def shares_to_compute(prompts: Sequence[TokenIds], ranks: int) -> list[list[TokenIds]]:
    """Each rank's prompts to compute, at about equal cost.

    A rank gets a consecutive stretch of the sorted prompts, so that prefixes stay shared.
    """
    ordered = sorted(prompts)
    if ranks == 1 or not ordered:
        return [ordered] + [[] for _ in range(ranks - 1)]
    costs = np.array(unshared_lengths(ordered))
    midpoints = np.cumsum(costs) - costs / 2
    owners = midpoints * ranks // costs.sum()
    starts = np.searchsorted(owners, range(ranks + 1)).tolist()
    return [ordered[start:stop] for start, stop in pairwise(starts)]


def readers(held: NDArray[np.bool_]) -> list[int]:
    """The one rank that reads each row. held: [ranks, rows], whether the rank's cache has the row.

    Ranks get equal stretches of rows as far as their caches allow. Machines need not share a cache.
    """
    ranks, rows = held.shape
    chosen = np.arange(rows) * ranks // max(rows, 1)
    for row in np.flatnonzero(~held[chosen, np.arange(rows)]):
        holders = np.flatnonzero(held[:, row])
        chosen[row] = holders[row % len(holders)]
    return [int(rank) for rank in chosen]
