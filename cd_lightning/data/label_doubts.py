"""Refuses labels that may not be classes: sets of labels, quantities, or typing mistakes.

Each check takes the number of rows of each label, and `where`, which names the column in messages.
`--data.task classification` turns all of them off.
"""

import re
from collections import Counter
from collections.abc import Mapping
from difflib import get_close_matches
from statistics import correlation

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import counted, listed, shown
from cd_lightning.data.spellings import as_number, label_key

RARE_ROWS = 5
MANY_NUMBERS = 10
FEW_LABELS = 10
_AS_CLASSES = "--data.task classification"


def check_no_sets(counts: Mapping[str, int], where: str) -> None:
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


def check_no_quantities(counts: Mapping[str, int], where: str) -> None:
    """Refuses many different numbers, unless they are the codes of well-filled classes."""
    by_number = {as_number(label_key(name)): count for name, count in counts.items()}
    numbers = sorted(number for number in by_number if number is not None)
    if len(numbers) <= MANY_NUMBERS or len(numbers) < len(by_number):
        return
    sizes = [by_number[number] for number in numbers]
    from_zero = list(range(len(numbers)))
    from_one = list(range(1, len(numbers) + 1))
    are_codes = numbers in (from_zero, from_one)
    # Neighbouring values of a quantity are about as common as each other, and its tails are thin.
    has_tails = max(sizes) > 5 * min(sizes) and len(set(sizes[1:-1])) > 1
    is_smooth = has_tails and correlation(sizes[:-1], sizes[1:]) > 0.8
    if not are_codes or min(sizes) < RARE_ROWS or is_smooth:
        raise InputError(
            f"{where} has {len(numbers):,} different numbers, such as {listed([*counts][:3])}, "
            "which may be quantities or the codes of classes. Pass --data.task regression to "
            f"predict the numbers, or {_AS_CLASSES} to make each a class of its own."
        )


def check_no_typos(counts: Mapping[str, int], where: str) -> None:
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
                f'{where} has "{shown(name)}" in {counted(count, "row")}, which may be a slip for '
                f'"{shown(common[near[0]])}". Mend it, list the labels to keep in --data.classes, '
                f"or pass {_AS_CLASSES} to keep it as a class."
            )


def _parts(label: str) -> set[str]:
    """The labels that a cell would hold, if it were a set of labels."""
    separators = r"[,;|+]|(?<=[0-9'])\s+(?=[0-9'])"
    parts = (part.strip(" []{}()'\"") for part in re.split(separators, label))
    return {label_key(part) for part in parts if part}
