"""Reads a column of labels as classes, and refuses labels that may be no classes.

Those are sets of labels, quantities and typing mistakes. `--data.task classification` allows them.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import pairwise
from statistics import correlation, median

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import counted, listed, shown
from cd_lightning.data import labels
from cd_lightning.data.examples import Example
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import are_numbers, label_key, label_number
from cd_lightning.data.table import Table

FEWEST_ROWS = 10
MANY_LABELS = 20
RARE_ROWS = 5
MANY_NUMBERS = 10
FEW_LABELS = 10
_AS_CLASSES = "--data.task classification"


def read_classes(
    row_log: RowLog, rows: list[Example], settings: DataSettings, trained_on: Sequence[str] | None
) -> tuple[list[Example], list[str]]:
    """The rows that have a label, each with its class's number, and the names of the classes.

    `trained_on` are the classes of trained probes, if any. The labels are then numbered like them.
    """
    if len(settings.label_columns) > 1:
        other_way = "" if settings.answers else ", or for columns of numbers --data.task regression"
        raise InputError(
            f"A probe learns one column of classes. Pass one --data.label_column{other_way}."
        )
    table = row_log.table
    column = str(settings.label_column)
    ids = [row.id for row in rows]
    found, cells, where = classes_in(table, column, ids, settings.classes, trained_on or ())
    if trained_on is None:
        sizes = Counter(found.numbers.get(cells[row]) for row in ids)
        counts = {name: sizes[number] for number, name in enumerate(found.names)}
        is_settled = settings.task or settings.classes or table.orders.get(column)
        if not is_settled and table.words is None:
            _check_no_sets(counts, where)
        _check_number_of_classes(counts, where, settings)
        if not is_settled:
            _check_no_typos(counts, where)
        if not is_settled and not settings.answers:  # Quantities have no answers.
            _check_no_quantities(counts, where)
        found = labels.with_positive(found, settings.positive_label)
    else:
        found = labels.numbered_as_trained(found, trained_on, where)
    row_log.notes += found.notes
    unwanted = [row for row in ids if cells[row] in found.unwanted]
    numbers = {row: found.numbers[cells[row]] for row in ids if cells[row] in found.numbers}
    row_log.leave_out("without a label", set(ids).difference(numbers, unwanted))
    row_log.leave_out("not in --data.classes", unwanted, by_choice=True)
    return [replace(row, label=numbers[row.id]) for row in rows if row.id in numbers], found.names


def classes_in(
    table: Table, column: str, ids: list[int], wanted: Sequence[str] | None, known: Sequence[str]
) -> tuple[labels.Classes, list[str], str]:
    """The classes of some rows, the column's cells, and the column's name in messages."""
    cells = table.texts(column)
    where = f'The column "{shown(column)}" of {table.name}'
    spellings = [cells[row] for row in ids]
    order = table.orders.get(column, ())
    return labels.find_classes(spellings, where, wanted, order, known), cells, where


def check_enough(
    row_log: RowLog,
    rows: Sequence[Example],
    chosen: Sequence[Example],
    classes: Sequence[str],
    has_answers: bool,
) -> None:
    """Refuses too few rows, in all or in any class, and warns of rare classes.

    `chosen` are the rows that remain under --data.limit.
    """
    table = row_log.table
    counts = Counter(row.label for row in rows)
    if len(rows) < FEWEST_ROWS:
        raise InputError(
            f"{table.name} has {counted(len(rows), 'usable row')}, which is too few. A run needs "
            f"{FEWEST_ROWS}, and a curve that can be trusted needs hundreds."
        )
    if not classes:
        return
    rarest = min(rows, key=lambda row: counts[row.label])
    name = shown(classes[rarest.label])
    count = counts[rarest.label]
    cure = "Fix it, add rows, or list the labels to keep in --data.classes."
    if len(classes) > MANY_NUMBERS and are_numbers(classes) and not has_answers:
        cure += " For quantities, pass --data.task regression."
    if count == 1:
        raise InputError(
            f'Only {table.where(rarest.id)} has the label "{name}", which is too '
            f"few to train and test on. {cure}"
        )
    usual = median(counts.values())
    if len(classes) > MANY_LABELS and usual < RARE_ROWS:
        message = (
            f"There are {len(classes):,} labels, most with {counted(int(usual), 'row')} or fewer. "
            "Probes cannot learn from so few, and training takes longer with every label. "
            "Check --data.label_column, or list the labels to keep in --data.classes."
        )
        row_log.notices.append(Notice("many_labels", message))
    elif count < RARE_ROWS:
        message = f'Only {count} rows have the label "{name}", such as {table.place(rarest.id)}.'
        row_log.notices.append(Notice("rare_label", f"{message} If it is a typo: {cure.lower()}"))
    if lost := set(range(len(classes))) - {row.label for row in chosen}:
        raise InputError(
            f'No row with the label "{shown(classes[min(lost)])}" is left for the run. Raise '
            "--data.limit, or list the labels to keep in --data.classes."
        )


def _check_number_of_classes(counts: Mapping[str, int], where: str, settings: DataSettings) -> None:
    """Refuses fewer than two classes, or so many that the column seems to hold no labels.

    Classes that the user has chosen in --data.classes may be as many as they like.
    """
    names = list(counts)
    rows = sum(counts.values())
    if len(names) < 2:
        has = f'only the label "{shown(names[0])}"' if names else "no labels"
        raise InputError(
            f"{where} has {has}, and a probe needs two or more. Add rows of another label, or "
            "pass another --data.label_column."
        )
    if settings.classes is None and len(names) > min(labels.MOST_CLASSES, max(2, rows / 2)):
        may_regress = are_numbers(names) and not settings.answers
        regression = "--data.task regression to predict the numbers, " if may_regress else ""
        raise InputError(
            f"{where} has {len(names):,} different values in {rows:,} rows, such as "
            f"{listed(names[:3])}. That looks like free text, scores or ids, and not like labels. "
            f"Pass {regression}another --data.label_column, or list the labels in --data.classes."
        )


def _check_no_sets(counts: Mapping[str, int], where: str) -> None:
    """Refuses cells such as "2,14", all of whose parts stand in other cells too."""
    parts = {name: _parts(name) for name in counts}
    uses = Counter(part for own in parts.values() for part in own)
    for name, own in parts.items():
        if len(own) > 1 and all(uses[part] > 1 for part in own):
            raise InputError(
                f'{where} has "{shown(name)}", which looks like a set of labels. A probe learns '
                "one label a row. Make a column of 0 and 1 for the label that you want, or pass "
                f"{_AS_CLASSES} to make each set a class of its own."
            )


def _check_no_quantities(counts: Mapping[str, int], where: str) -> None:
    """Refuses many different numbers, unless they are the codes of well-filled classes."""
    by_number = {label_number(name): count for name, count in counts.items()}
    numbers = sorted(number for number in by_number if number is not None)
    if len(numbers) <= MANY_NUMBERS or len(numbers) < len(by_number):
        return
    sizes = [by_number[number] for number in numbers]
    are_codes = numbers[0] in (0, 1) and all(b - a == 1 for a, b in pairwise(numbers))
    # Neighbouring values of a quantity are about as common as each other, and its tails are thin.
    has_tails = max(sizes) > 5 * min(sizes) and len(set(sizes[1:-1])) > 1
    is_smooth = has_tails and correlation(sizes[:-1], sizes[1:]) > 0.8
    if not are_codes or min(sizes) < RARE_ROWS or is_smooth:
        raise InputError(
            f"{where} has {len(numbers):,} different numbers, such as {listed([*counts][:3])}, "
            "which may be quantities or the codes of classes. Pass --data.task regression to "
            f"predict the numbers, or {_AS_CLASSES} to make each a class of its own."
        )


def _check_no_typos(counts: Mapping[str, int], where: str) -> None:
    """Refuses a rare label that is spelled almost like a common one.

    As a class of its own, it would count as much as the common one.
    """
    if not 2 < len(counts) <= FEW_LABELS:
        return
    for name, count in counts.items():
        if count >= RARE_ROWS or not name.isalpha():
            continue
        common = {label_key(other): other for other in counts if counts[other] >= 10 * count}
        if near := get_close_matches(label_key(name), common, n=1, cutoff=0.85):
            raise InputError(
                f'{where} has "{shown(name)}" in {counted(count, "row")}, which may be a typo for '
                f'"{shown(common[near[0]])}". Fix it, list the labels to keep in --data.classes, '
                f"or pass {_AS_CLASSES} to keep it as a class."
            )


def _parts(label: str) -> set[str]:
    """The labels that a cell would hold, if it were a set of labels."""
    separators = r"[,;|+]|(?<=[0-9'])\s+(?=[0-9'])"
    parts = (part.strip(" []{}()'\"") for part in re.split(separators, label))
    return {label_key(part) for part in parts if part}
