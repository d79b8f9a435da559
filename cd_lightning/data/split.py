"""Seeded, stratified samples, splits and folds, the user's own split, and shuffled labels."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.examples import Example
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import SIDES, TEST, TRAIN, VALIDATION, label_key

PromptsById = Mapping[int, Hashable]
"""By a row's id, what the LLM is given. Texts that differ may still have the same tokens."""


@dataclass(frozen=True)
class Split:
    """The training and the test rows.

    In cross-validation both sides have all rows, and `folds` has each one's fold by its id.
    `repeats` has the test rows of further splits of the same rows.
    """

    train: list[Example]
    test: list[Example]
    folds: dict[int, int] = field(default_factory=dict)
    repeats: list[list[Example]] = field(default_factory=list)

    @property
    def fitted(self) -> list[Example]:
        """The rows that any probe trains on."""
        return [*self.train, *self.test] if self.repeats else self.train

    def test_parts(self) -> list[list[Example]]:
        """The test rows by fold, or all as one."""
        folds = sorted(set(self.folds.values())) or [0]
        return [[row for row in self.test if self.folds.get(row.id, 0) == k] for k in folds]


def sample(rows: Sequence[Example], size: int, seed: int) -> list[Example]:
    """`size` rows with the labels' shares kept, in their first order."""
    if size >= len(rows):
        return list(rows)
    chosen = draw([[row] for row in rows], stratum_quotas(rows, size), seed)
    return [row for row in rows if row.id in chosen]


def split(
    rows: Sequence[Example],
    test_size: float,
    seed: int,
    prompts: PromptsById | None = None,
    classes: Sequence[str] = (),
) -> Split:
    """A random split, stratified as far as whole groups allow. One prompt is one group too."""
    # Rounded first, since 0.07 * 100 is a little over 7.
    wanted = stratum_quotas(rows, math.ceil(round(test_size * len(rows), 6)))
    units = linked_rows(rows, prompts)
    chosen = draw(units, wanted, seed)
    result = Split(
        train=[row for row in rows if row.id not in chosen],
        test=[row for row in rows if row.id in chosen],
    )
    if side := _side_without_labels(result, classes):
        raise InputError(
            f"{len(rows)} rows in {len(units)} groups leave the {side}. Add rows or raise "
            "--data.limit, or change --data.test_size or --data.group_column."
        )
    return result


def user_sides(row_log: RowLog, rows: Sequence[Example], column: str) -> list[Example]:
    """The rows with the sides that a column gives them.

    Validation rows are the test rows if there are no others, and else are left out.
    """
    table = row_log.table
    cells = table.texts(column)
    sides = {row.id: SIDES.get(label_key(cells[row.id])) for row in rows if cells[row.id].strip()}
    if (odd := next((row for row, side in sides.items() if side is None), None)) is not None:
        raise InputError(
            f'"{shown(column)}" is "{shown(cells[odd])}" in {table.place(odd)} of {table.name}. '
            "--data.split_column takes a column of train, test and validation."
        )
    if TEST not in sides.values() and VALIDATION in sides.values():
        sides = {row: TRAIN if side == TRAIN else TEST for row, side in sides.items()}
        row_log.notes.append("The validation rows are the test rows, since there are no others.")
    row_log.leave_out("in neither train nor test", (row.id for row in rows if row.id not in sides))
    row_log.leave_out("for validation", (at for at in sides if sides[at] == VALIDATION), True)
    return [replace(row, side=sides[row.id]) for row in rows if sides.get(row.id) in (TRAIN, TEST)]


def user_split(
    row_log: RowLog, rows: Sequence[Example], prompts: PromptsById, classes: Sequence[str]
) -> Split:
    """By the rows' own sides, less the test rows whose prompt is among the training rows."""
    train, test = ([row for row in rows if row.side == side] for side in (TRAIN, TEST))
    groups = {label_key(row.group) for row in train if row.group}
    if torn := next((row for row in test if row.group and label_key(row.group) in groups), None):
        raise InputError(
            f"The group of {row_log.table.place(torn.id)} of {row_log.table.name} is on both sides "
            "of --data.split_column. Mend the split, or leave out --data.group_column."
        )
    seen = {prompts[row.id] for row in train}
    repeats = (row.id for row in test if prompts[row.id] in seen)
    row_log.leave_out("in the test split with a training row's prompt", repeats)
    result = Split(train, [row for row in test if prompts[row.id] not in seen])
    if side := _side_without_labels(result, classes):
        raise InputError(f"--data.split_column leaves the {side}. Mend it, or leave it out.")
    return result


def only_test_rows(row_log: RowLog, rows: Sequence[Example]) -> list[Example]:
    """Of rows with their sides, those that trained probes are to be scored on."""
    row_log.leave_out("for training", (row.id for row in rows if row.side == TRAIN), True)
    if not (test := [row for row in rows if row.side == TEST]):
        raise InputError(
            f"{row_log.table.name} has no test rows by --data.split_column. Leave that out to "
            "score all rows."
        )
    return test


def _side_without_labels(parts: Split, classes: Sequence[str]) -> str | None:
    if any(isinstance(row.label, tuple) for row in parts.train[:1] + parts.test[:1]):
        sides = {"training": parts.train, "test": parts.test}
        flat = (name for name, rows in sides.items() if len({row.label for row in rows}) < 2)
        return next((f"{name} set without two different numbers" for name in flat), None)
    train, test = ({row.stratum for row in part} for part in (parts.train, parts.test))
    if len(train) < 2 or len(test) < 2:
        both = "both labels" if len(train | test) <= 2 else "two labels"
        side, lost = ("training", test - train) if len(train) < 2 else ("test", train - test)
        return f"{side} set without {both}{_named(lost, classes)}"
    lost = test - train
    return f"training set without one of the labels{_named(lost, classes)}" if lost else None


def _named(strata: set[int], classes: Sequence[str]) -> str:
    names = [f'"{classes[number]}"' for number in sorted(strata) if classes]
    return f" (it lacks {listed(names, 5)})" if names else ""


def stratum_quotas(rows: Sequence[Example], size: int) -> Counter[int]:
    """Each stratum's part of `size`, by largest remainder."""
    counts = Counter(row.stratum for row in rows)
    shares = Counter({label: count * size // len(rows) for label, count in counts.items()})
    by_remainder = sorted(counts, key=lambda label: (-(counts[label] * size % len(rows)), label))
    shares.update(by_remainder[: size - shares.total()])
    return shares


def linked_rows(rows: Sequence[Example], prompts: PromptsById | None = None) -> list[list[Example]]:
    """The smallest sets of rows that share no prompt and no group with another."""
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import.

    linked = DisjointSet(range(len(rows)))
    first_with: dict[tuple[str, Hashable], int] = {}
    for index, row in enumerate(rows):
        prompt = row.texts if prompts is None else prompts[row.id]
        linked.merge(index, first_with.setdefault(("prompt", prompt), index))
        if row.group is not None:
            linked.merge(index, first_with.setdefault(("group", label_key(row.group)), index))
    units: dict[int, list[Example]] = {}
    for index, row in enumerate(rows):
        units.setdefault(linked[index], []).append(row)
    return list(units.values())


def unit_numbers(rows: Sequence[Example], prompts: PromptsById) -> dict[int, int]:
    """By each row's id, the number of its set of `linked_rows`."""
    return {row.id: at for at, unit in enumerate(linked_rows(rows, prompts)) for row in unit}


def group_numbers(rows: Sequence[Example]) -> list[int]:
    """Each row's group, numbered from 0. A row without a group is one of its own."""
    numbers: dict[Hashable, int] = {}
    names = (row.id if row.group is None else label_key(row.group) for row in rows)
    return [numbers.setdefault(name, len(numbers)) for name in names]


def draw(units: Sequence[Sequence[Example]], wanted: Counter[int], seed: int) -> set[int]:
    """The ids in units drawn at random: first those that fit, then any that get nearer."""
    # RandomState, since its stream alone is promised to stay the same in every numpy.
    order = np.random.RandomState(seed).permutation(len(units))
    room = Counter(wanted)
    chosen: set[int] = set()
    for must_fit in (True, False):
        for unit in (units[index] for index in order):
            labels = Counter(row.stratum for row in unit)
            fits = all(count <= room[label] for label, count in labels.items())
            gain = sum(abs(room[label]) - abs(room[label] - n) for label, n in labels.items())
            if unit[0].id not in chosen and (fits if must_fit else gain > 0):
                room.subtract(labels)
                chosen.update(row.id for row in unit)
    return chosen


def fold_numbers(
    rows: Sequence[Example],
    count: int,
    seed: int,
    prompts: PromptsById,
    flag: str,
    classes: Sequence[str] = (),
) -> dict[int, int]:
    """Each row's fold by its id, stratified as far as groups allow. `flag` asked for the folds."""
    units = left = linked_rows(rows, prompts)
    folds: dict[int, int] = {}
    if count > len(units):
        left = []  # The first fold then fails, and not the last.
    for fold in range(count):
        rest = [row for unit in left for row in unit]
        chosen = (
            draw(left, stratum_quotas(rest, len(rest) // (count - fold)), seed) if rest else set()
        )
        chosen = chosen or {row.id for unit in sorted(left, key=len)[:1] for row in unit}
        trained_on = {row.stratum for row in rows if row.id not in chosen}
        if not chosen or trained_on != {row.stratum for row in rows}:
            lost = _named({row.stratum for row in rows} - trained_on, classes)
            raise InputError(
                f"{len(rows)} rows in {len(units)} groups cannot make {count} folds that each "
                f"leave every label to train on{lost}. Add rows, or change {flag} or "
                "--data.group_column."
            )
        folds |= dict.fromkeys(chosen, fold)
        left = [unit for unit in left if unit[0].id not in chosen]
    return folds


def with_word_controls(rows: Sequence[Example], seed: int) -> list[Example]:
    """Hewitt and Liang's control task: a label for each word type, drawn from the real ones."""
    labels = sorted(row.label for row in rows)
    hashes = (xxhash.xxh3_64_intdigest(str(row.word).encode(), seed) for row in rows)
    return [replace(r, control=labels[h % len(labels)]) for r, h in zip(rows, hashes, strict=True)]


def shuffled_labels(parts: Iterable[Sequence[Example]], seed: int) -> dict[int, Any]:
    """The control's labels by id. They move only within a part, and so say nothing of another's."""
    labels: dict[int, Any] = {}
    for rows in parts:
        if rows[0].word is not None:
            labels.update((row.id, row.control) for row in rows)
            continue
        generator = np.random.RandomState([seed, rows[0].id])
        moved = [rows[at].label for at in generator.permutation(len(rows))]
        labels.update(zip((row.id for row in rows), moved, strict=True))
    return labels
