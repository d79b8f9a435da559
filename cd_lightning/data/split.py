"""Seeded, stratified samples, splits and folds, the user's own split, and shuffled labels."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import counted, listed
from cd_lightning.data.examples import Example
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import SIDES, TEST, TRAIN, VALIDATION, label_key

USUAL_FOLDS = 5
# From so many rows, or so many independent ones, one split tests enough of them.
MANY_ROWS = 5000
MANY_UNITS = 2000

PromptsById = Mapping[int, Hashable]
"""What the LLM is given for each row, by its id. Different texts may have the same tokens."""


@dataclass(frozen=True)
class Split:
    """The training and the test rows.

    Attributes:
        folds: In cross-validation, each row's fold by its id. Both sides then have all rows. Of
            another dataset's rows, only those have one that a fold of the run held out.
        repeats: The test rows of each further split of the same rows.
    """

    train: list[Example]
    test: list[Example]
    folds: dict[int, int] = field(default_factory=dict)
    repeats: list[list[Example]] = field(default_factory=list)

    @property
    def fitted(self) -> list[Example]:
        """The rows that any probe trains on."""
        return [*self.train, *self.test] if self.repeats else self.train

    @property
    def n_folds(self) -> int:
        return max(self.folds.values(), default=-1) + 1

    def test_parts(self) -> list[list[Example]]:
        """The test rows of each fold. Without folds, all test rows are one part."""
        folds = sorted({self.folds.get(row.id, -1) for row in self.test})
        return [[row for row in self.test if self.folds.get(row.id, -1) == k] for k in folds]


def sample(
    rows: Sequence[Example], size: int, seed: int, whole_groups: bool = False
) -> list[Example]:
    """A stratified sample of `size` rows, in their original order.

    With `whole_groups` it has about that many, unless no group is small enough to be taken.
    """
    if size >= len(rows):
        return list(rows)
    quotas = stratum_quotas(rows, size)
    chosen: set[int] = set()
    if whole_groups:
        all_unlike = {row.id: row.id for row in rows}  # So that only groups link rows.
        chosen = draw_units(linked_rows(rows, all_unlike), quotas, seed)
    chosen = chosen or draw_units([[row] for row in rows], quotas, seed)
    return [row for row in rows if row.id in chosen]


def split(
    rows: Sequence[Example],
    test_size: float,
    seed: int,
    prompts: PromptsById | None = None,
    classes: Sequence[str] = (),
) -> Split:
    """A random split, stratified as far as groups allow.

    Rows that share a group or a prompt stay on one side.
    """
    # Rounded first, since 0.07 * 100 is a little over 7.
    wanted = stratum_quotas(rows, math.ceil(round(test_size * len(rows), 6)))
    units = linked_rows(rows, prompts)
    chosen = draw_units(units, wanted, seed)
    result = Split(
        train=[row for row in rows if row.id not in chosen],
        test=[row for row in rows if row.id in chosen],
    )
    if side := _side_without_labels(result, classes):
        cure = "Add rows or raise --data.limit, or change --data.test_size"
        raise _too_few(rows, units, f"leave the {side}", cure)
    return result


def _too_few(rows: Sequence[Example], units: Sized, fault: str, cure: str) -> InputError:
    why = ""
    if 2 * len(units) <= len(set(group_numbers(rows))):
        why = "Rows with the same prompt count as one group, and here the prompts recur. "
    return InputError(
        f"{counted(len(rows), 'row')} in {counted(len(units), 'group')} {fault}. {why}{cure} or "
        "--data.group_column."
    )


def with_user_sides(row_log: RowLog, rows: Sequence[Example], column: str) -> list[Example]:
    """The rows, each with the side that the user's split column gives it.

    Validation rows become the test rows if there are no test rows, and are left out otherwise.
    """
    table = row_log.table
    cells = table.texts(column)
    sides = {row.id: SIDES.get(label_key(cells[row.id])) for row in rows if cells[row.id].strip()}
    for row, side in sides.items():
        if side is None:
            raise InputError(
                f"{table.cited(column, row)}. --data.split_column takes a column of train, test "
                "and validation."
            )
    if TEST not in sides.values() and VALIDATION in sides.values():
        sides = {row: TRAIN if side == TRAIN else TEST for row, side in sides.items()}
        row_log.notes.append("The validation rows are the test rows, since there are no others.")
    row_log.leave_out("in neither train nor test", (row.id for row in rows if row.id not in sides))
    validation = [row for row, side in sides.items() if side == VALIDATION]
    row_log.leave_out("for validation", validation, by_choice=True)
    return [replace(row, side=sides[row.id]) for row in rows if sides.get(row.id) in (TRAIN, TEST)]


def user_split(
    row_log: RowLog, rows: Sequence[Example], prompts: PromptsById, classes: Sequence[str]
) -> Split:
    """The split that the rows' sides give. Test rows with a training row's prompt are left out."""
    train = [row for row in rows if row.side == TRAIN]
    test = [row for row in rows if row.side == TEST]
    groups = {label_key(row.group) for row in train if row.group}
    for row in test:
        if row.group and label_key(row.group) in groups:
            raise InputError(
                f"The group of {row_log.table.where(row.id)} is on both sides of "
                "--data.split_column. Fix the split, or leave out --data.group_column."
            )
    seen = {prompts[row.id] for row in train}
    repeats = (row.id for row in test if prompts[row.id] in seen)
    row_log.leave_out("in the test split with a training row's prompt", repeats)
    result = Split(train, [row for row in test if prompts[row.id] not in seen])
    if side := _side_without_labels(result, classes):
        raise InputError(f"--data.split_column leaves the {side}. Fix it, or leave it out.")
    return result


def only_test_rows(row_log: RowLog, rows: Sequence[Example]) -> list[Example]:
    """The rows on the test side of the user's split, on which trained probes are scored."""
    training = [row.id for row in rows if row.side == TRAIN]
    row_log.leave_out("for training", training, by_choice=True)
    test = [row for row in rows if row.side == TEST]
    if not test:
        raise InputError(
            f"{row_log.table.name} has no test rows by --data.split_column. Leave that out to "
            "score all rows."
        )
    return test


def _side_without_labels(parts: Split, classes: Sequence[str]) -> str | None:
    """A phrase such as "test set without both labels" if a side lacks labels that it needs."""
    if any(isinstance(row.label, tuple) for row in parts.train[:1] + parts.test[:1]):
        for side, rows in (("training", parts.train), ("test", parts.test)):
            if len({row.label for row in rows}) < 2:
                return f"{side} set without two different numbers"
        return None
    train = {row.stratum for row in parts.train}
    test = {row.stratum for row in parts.test}
    both = "both labels" if len(train | test) <= 2 else "two labels"
    if len(train) < 2:
        return f"training set without {both}{_lacking_classes(test - train, classes)}"
    if len(test) < 2:
        return f"test set without {both}{_lacking_classes(train - test, classes)}"
    if test - train:
        return f"training set without one of the labels{_lacking_classes(test - train, classes)}"
    return None


def _lacking_classes(strata: set[int], classes: Sequence[str]) -> str:
    """A parenthesis for a message, which names the missing classes. Empty if there are none."""
    if not strata or not classes:
        return ""
    names = [f'"{classes[number]}"' for number in sorted(strata)]
    return f" (it lacks {listed(names, 5)})"


def stratum_quotas(rows: Sequence[Example], size: int) -> Counter[int]:
    """How many of `size` rows each stratum gets, rounded by the largest remainder method."""
    counts = Counter(row.stratum for row in rows)
    shares = Counter({label: count * size // len(rows) for label, count in counts.items()})
    by_remainder = sorted(counts, key=lambda label: (-(counts[label] * size % len(rows)), label))
    shares.update(by_remainder[: size - shares.total()])
    return shares


def linked_rows(rows: Sequence[Example], prompts: PromptsById | None = None) -> list[list[Example]]:
    """Partitions the rows into units: the smallest sets that share no prompt and no group."""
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
    """The number of each row's unit of `linked_rows`, by the row's id."""
    return {row.id: at for at, unit in enumerate(linked_rows(rows, prompts)) for row in unit}


def group_numbers(rows: Sequence[Example]) -> list[int]:
    """Each row's group, numbered from 0. A row without a group is one of its own."""
    numbers: dict[Hashable, int] = {}
    names = (row.id if row.group is None else label_key(row.group) for row in rows)
    return [numbers.setdefault(name, len(numbers)) for name in names]


def draw_units(units: Sequence[Sequence[Example]], wanted: Counter[int], seed: int) -> set[int]:
    """Draws whole units at random to fill each stratum's quota, and returns their rows' ids.

    A first pass takes the units that fit into the quotas. A second takes any unit that brings the
    counts nearer to them.
    """
    # Only RandomState promises the same stream in every version of NumPy.
    order = np.random.RandomState(seed).permutation(len(units))
    room = Counter(wanted)
    chosen: set[int] = set()
    for must_fit in (True, False):
        for unit in (units[index] for index in order):
            labels = Counter(row.stratum for row in unit)
            fits = all(count <= room[label] for label, count in labels.items())
            gain = sum(abs(room[label]) - abs(room[label] - n) for label, n in labels.items())
            is_useful = fits if must_fit else gain > 0
            if is_useful and unit[0].id not in chosen:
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
    """Each row's fold by its id, stratified as far as groups allow.

    `flag` is the setting that asked for the folds, which an error names.
    """
    units = linked_rows(rows, prompts)
    strata = {row.stratum for row in rows}
    # With more folds than units, the first fold is made to fail, and not only the last.
    left = units if count <= len(units) else []
    folds: dict[int, int] = {}
    for fold in range(count):
        chosen = _draw_fold(left, count - fold, seed)
        trained_on = {row.stratum for row in rows if row.id not in chosen}
        if not chosen or trained_on != strata:
            lost = _lacking_classes(strata - trained_on, classes)
            fault = f"cannot make {count} folds that each leave every label to train on{lost}"
            raise _too_few(rows, units, fault, f"Add rows, or change {flag}")
        folds |= dict.fromkeys(chosen, fold)
        left = [unit for unit in left if unit[0].id not in chosen]
    return folds


def folds_if_few(rows: Sequence[Example], seed: int, prompts: PromptsById) -> dict[int, int]:
    """The folds of `--data.folds auto`. Empty if the rows are many, or too few for five folds."""
    if len(rows) < MANY_ROWS and len(linked_rows(rows, prompts)) < MANY_UNITS:
        with suppress(InputError):
            return fold_numbers(rows, USUAL_FOLDS, seed, prompts, "")
    return {}


def _draw_fold(units: Sequence[Sequence[Example]], folds_left: int, seed: int) -> set[int]:
    """The ids of one fold's share of the units, or of the smallest unit if none fits that share."""
    if not units:
        return set()
    rows = [row for unit in units for row in unit]
    quotas = stratum_quotas(rows, len(rows) // folds_left)
    return draw_units(units, quotas, seed) or {row.id for row in min(units, key=len)}


def with_word_controls(rows: Sequence[Example], seed: int) -> list[Example]:
    """The rows with Hewitt and Liang's control labels: a random real label for each word type."""
    labels = sorted(row.label for row in rows)

    def control_of(row: Example) -> Any:
        word_hash = xxhash.xxh3_64_intdigest(str(row.word).encode(), seed)
        return labels[word_hash % len(labels)]

    return [replace(row, control=control_of(row)) for row in rows]


def shuffled_labels(parts: Iterable[Sequence[Example]], seed: int) -> dict[int, Any]:
    """The control task's label for each row, by its id.

    Labels are shuffled only within each part, so they reveal nothing of another part's. Rows that
    are words get their word type's `control` label instead.
    """
    labels: dict[int, Any] = {}
    for rows in parts:
        if rows[0].word is not None:
            labels.update((row.id, row.control) for row in rows)
            continue
        generator = np.random.RandomState([seed, rows[0].id])
        moved = [rows[at].label for at in generator.permutation(len(rows))]
        labels.update(zip((row.id for row in rows), moved, strict=True))
    return labels
