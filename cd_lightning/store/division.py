"""Divides prompts among ranks: those to compute, and those to train and test on."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from cd_lightning.llm.token_ids import TokenIds, shared_length


def shares_to_compute(prompts: Sequence[TokenIds], ranks: int) -> list[list[TokenIds]]:
    """Stretches of the sorted prompts, so that prefixes stay shared, of about equal cost."""
    ordered = sorted(prompts)
    if ranks == 1 or not ordered:
        return [ordered] + [[] for _ in range(ranks - 1)]
    costs = np.array(
        [len(now) - shared_length(last, now) for last, now in pairwise([(), *ordered])]
    )
    owners = (np.cumsum(costs) - costs / 2) * ranks // costs.sum()
    starts = np.searchsorted(owners, range(ranks + 1)).tolist()
    return [ordered[start:stop] for start, stop in pairwise(starts)]


def readers(held: NDArray[np.bool_]) -> list[int]:
    """The one rank that reads each row. held: [ranks, rows], whether the rank's cache has the row.

    Even stretches, as far as the caches allow: machines need not share one.
    """
    ranks, rows = held.shape
    chosen = np.arange(rows) * ranks // max(rows, 1)
    for row in np.flatnonzero(~held[chosen, np.arange(rows)]):
        holders = np.flatnonzero(held[:, row])
        chosen[row] = holders[row % len(holders)]
    return [int(rank) for rank in chosen]
