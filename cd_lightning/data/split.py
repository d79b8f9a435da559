"""Seeded, stratified samples and splits."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cd_lightning.base.errors import InputError
from cd_lightning.data.examples import Example


@dataclass(frozen=True)
class Split:
    train: list[Example]
    test: list[Example]


def check_seed(flag: str, seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"{flag} is {seed}. Pass a seed from 0 to {2**32 - 1}.")


def sample(rows: Sequence[Example], size: int, seed: int) -> list[Example]:
    """`size` rows with the labels' shares kept, in their first order."""
    if size >= len(rows):
        return list(rows)
    chosen = _draw([[row] for row in rows], _quotas(rows, size), seed)
    return [row for row in rows if row.id in chosen]


def split(rows: Sequence[Example], test_size: float, seed: int) -> Split:
    """Stratified as far as whole groups allow. Rows with the same text count as a group too."""
    # Rounded first, since 0.07 * 100 is a little over 7.
    quotas = _quotas(rows, math.ceil(round(test_size * len(rows), 6)))
    units = _inseparable(rows)
    chosen = _draw(units, quotas, seed)
    result = Split(
        train=[row for row in rows if row.id not in chosen],
        test=[row for row in rows if row.id in chosen],
    )
    for side, part in (("training", result.train), ("test", result.test)):
        if len({row.label for row in part}) < 2:
            raise InputError(
                f"{len(rows)} rows in {len(units)} groups leave the {side} set without both "
                "labels. Raise --data.limit, or change --data.test_size or --data.group_column."
            )
    return result


def _quotas(rows: Sequence[Example], size: int) -> Counter[int]:
    """Each label's part of `size`, by largest remainder."""
    counts = Counter(row.label for row in rows)
    quotas = Counter({label: count * size // len(rows) for label, count in counts.items()})
    by_remainder = sorted(counts, key=lambda label: (-(counts[label] * size % len(rows)), label))
    quotas.update(by_remainder[: size - quotas.total()])
    return quotas


def _inseparable(rows: Sequence[Example]) -> list[list[Example]]:
    linked = DisjointSet(range(len(rows)))
    first_with: dict[tuple[str, str], int] = {}
    for index, row in enumerate(rows):
        linked.merge(index, first_with.setdefault(("text", row.text), index))
        if row.group is not None:
            linked.merge(index, first_with.setdefault(("group", row.group), index))
    units: dict[int, list[Example]] = {}
    for index, row in enumerate(rows):
        units.setdefault(linked[index], []).append(row)
    return list(units.values())


def _draw(units: Sequence[Sequence[Example]], quotas: Counter[int], seed: int) -> set[int]:
    """The ids in units drawn at random: first those that fit, then any that get nearer."""
    # RandomState, since its stream alone is promised to stay the same in every numpy.
    order = np.random.RandomState(seed).permutation(len(units))
    room = Counter(quotas)
    chosen: set[int] = set()
    for must_fit in (True, False):
        for unit in (units[index] for index in order):
            labels = Counter(row.label for row in unit)
            fits = all(count <= room[label] for label, count in labels.items())
            gain = sum(abs(room[label]) - abs(room[label] - n) for label, n in labels.items())
            if unit[0].id not in chosen and (fits if must_fit else gain > 0):
                room.subtract(labels)
                chosen.update(row.id for row in unit)
    return chosen
