"""Turns a column of labels, as people type them, into numbered classes."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import counted, listed, shown
from cd_lightning.data.spellings import (
    POLAR,
    SENTIMENT,
    are_numbers,
    as_number,
    label_key,
    match_classes,
    match_labels,
    positive_of,
)

MOST_CLASSES = 1000
MISSING = (
    *("", "n/a", "<na>", "nan", "null", "?", "-", "--", "\\n"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!"),  # A spreadsheet's errors.
)
# These mean no label only among numbers or words for yes and no. Elsewhere "NA" may be North
# America, and "none" a class of its own.
MAYBE_MISSING = ("na", "none")
_UNLABELLED = ("-1", "-100")
_YES_NO_WORDS = ("1", "0", "true", "false", "yes", "no", "positive", "negative", "pos", "neg")
_YES_NO_LETTERS = {"t": "true", "f": "false", "y": "yes", "n": "no"}


@dataclass(frozen=True)
class Classes:
    """A column's classes. If there are two `names`, the second is the positive class.

    Attributes:
        numbers: Each spelling's index in `names`.
        unwanted: The spellings of labels that --data.classes leaves out. A spelling that is neither
            here nor in `numbers` means that the row has no label.
    """

    names: list[str]
    numbers: dict[str, int]
    unwanted: set[str]
    notes: list[str]


def find_classes(
    spellings: Sequence[str],
    where: str,
    wanted: Sequence[str] | None,
    order: Sequence[str],
    known: Sequence[str],
) -> Classes:
    """The classes that a column's spellings stand for.

    Args:
        spellings: Each row's label as it is typed.
        where: The column's name in messages.
        wanted: The labels to keep, from --data.classes.
        order: The labels in the order in which the source numbers them, if it does.
        known: The classes of trained probes, which count as labels even if they look like -1.
    """
    counts = Counter(spellings)
    groups = _group_spellings(counts, where, wanted or ())
    notes = []
    for name, group in groups.items():
        variants = sorted({each.strip() for each in group})
        if len(variants) > 1:
            notes.append(f'{listed(variants)} were read as the label "{shown(name)}".')
    merged = [group for group in groups.values() if len(set(map(label_key, group))) > 1]
    if merged and not wanted and not known:
        pair = ",".join(groups)
        typed = dict.fromkeys(each.strip() for each in chain(*groups.values()))
        raise InputError(
            f"{where} has {listed(typed)}, which may be two labels or more. Pass --data.classes "
            f"[{shown(pair)}] to read them as two, or list them all there to keep them apart."
        )
    for mark in _unlabelled_marks(groups, [*(wanted or ()), *order, *known]):
        count = sum(counts[each] for each in groups.pop(mark))
        if mark == "-1" and are_numbers(groups) and not (wanted or order):
            others = listed(_in_class_order([name for name in groups if name != "-100"], ()))
            others = others.replace(", ", ",")
            raise InputError(
                f"{where} has -1 in {counted(count, 'row')}, which may be a label, or mark rows "
                f"without one, as in SNLI. Pass --data.classes [-1,{others}] to keep those rows, "
                f"or [{others}] to leave them out."
            )
    named = set(chain(*groups.values()))
    if marks := sorted({each.strip() for each in counts if each not in named} - {""}):
        notes.append(f"Read as no label, unless --data.classes lists it: {listed(marks)}")
    if wanted is None:
        names = _in_class_order(list(groups), order)
    else:
        names = _wanted_names(groups, wanted, where)
    if positive_of(names) == 0:
        names.reverse()
    numbers = {each: number for number, name in enumerate(names) for each in groups[name]}
    unwanted = {each for name in groups if name not in names for each in groups[name]}
    return Classes(names, numbers, unwanted, notes)


def with_positive(classes: Classes, label: str | None) -> Classes:
    """The two classes, ordered so that `label` is the positive one. None changes nothing."""
    if label is None:
        return classes
    if len(classes.names) != 2:
        raise InputError(
            f"--data.positive_label is for two labels, but there are {len(classes.names)}, whose "
            "F1 is averaged. Leave it out, or pick two with --data.classes."
        )
    place = classes.numbers.get(label, match_labels([label], classes.names).get(label))
    if place is None:
        raise InputError(
            f'--data.positive_label is "{shown(label)}". Pass one of: {listed(classes.names)}.'
        )
    return classes if place == 1 else _renumbered(classes, classes.names[::-1], [1, 0])


def numbered_as_trained(classes: Classes, names: Sequence[str], where: str) -> Classes:
    """The classes, renumbered as those of trained probes, `names`. Some of those may be absent."""
    places = match_classes(classes.names, names)
    if not classes.names or len(set(places.values())) < len(classes.names):
        raise InputError(
            f"{where} has the labels {listed(classes.names) or '(none)'}, but the probes know "
            f"{listed(names)}. Use the run's labels, or pick those that are with --data.classes."
        )
    return _renumbered(classes, list(names), [places[name] for name in classes.names])


def _renumbered(classes: Classes, names: list[str], places: Sequence[int]) -> Classes:
    notes = [
        f'The label "{shown(old)}" was read as "{shown(names[place])}".'
        for old, place in zip(classes.names, places, strict=True)
        if label_key(old) != label_key(names[place])
    ]
    numbers = {spelling: places[number] for spelling, number in classes.numbers.items()}
    return Classes(names, numbers, classes.unwanted, classes.notes + notes)


def _group_spellings(
    counts: Counter[str], where: str, wanted: Sequence[str]
) -> dict[str, list[str]]:
    """Each label's spellings, under the most frequent one. Those that mean no label are dropped."""
    asked = Counter(map(label_key, wanted))
    has_plus = "+" in map(label_key, counts)
    by_key: dict[str, list[str]] = {}
    for spelling in sorted(counts, key=lambda each: (-counts[each], each)):
        key = label_key(spelling)
        is_label = key in asked or key not in MISSING or (key == "-" and has_plus)
        if not is_label:
            continue
        if asked[key] > 1:  # The user has listed "a" and "A", so they stay apart.
            key = spelling.strip()
        by_key.setdefault(key, []).append(spelling)
    sure = [key for key in by_key if key not in MAYBE_MISSING]
    if are_numbers_or_polar(sure):
        kept = {*sure, *asked}
        by_key = {key: group for key, group in by_key.items() if key in kept}
    elif "na" in by_key and not wanted:
        raise InputError(
            f'{where} has "{by_key["na"][0].strip()}", which may be a label or a missing one. '
            f"List the labels in --data.classes, with it or not. The others are: {listed(sure)}."
        )
    groups = list(by_key.values())
    # Labels that the user has listed are kept apart, even if they mean the same.
    keep_apart = len(wanted) > 1 and positive_of(wanted) is None
    if len(by_key) > 2 and not keep_apart and _all_mean_yes_or_no(list(by_key), where, wanted):
        groups = [[], []]
        for key, group in by_key.items():
            _, pole = POLAR[key]
            groups[pole] += group
    return {_class_name(group[0]): group for group in groups}


def are_numbers_or_polar(keys: Collection[str]) -> bool:
    """Whether there are several values, and all are numbers or words such as yes and no."""
    return len(keys) > 1 and all(key in POLAR or as_number(key) is not None for key in keys)


def _unlabelled_marks(groups: dict[str, list[str]], meant: Sequence[str]) -> list[str]:
    """The labels among -1 and -100 that mark rows without a label.

    They are real labels if they are among the `meant` ones, or on a scale with signs or decimals.
    """
    marks = [name for name in _UNLABELLED if name in groups and name not in map(label_key, meant)]
    others = [each.strip() for name in groups if name not in marks for each in groups[name]]
    is_signed = any(each.startswith(("+", "-", "−")) or "." in label_key(each) for each in others)
    return marks if len(groups) - len(marks) > 1 and not is_signed else []


def _all_mean_yes_or_no(keys: list[str], where: str, wanted: Sequence[str]) -> bool:
    """Whether the labels are several spellings of yes and no, as 1, TRUE, yes and 0 are.

    A mix such as positive, negative and 0 is unclear. It is refused, unless --data.classes lists
    the `wanted` labels.
    """
    if not all(key in _YES_NO_WORDS or _YES_NO_LETTERS.get(key) in keys for key in keys):
        return False
    kinds = {POLAR[key] for key in keys}
    families = {family for family, _ in kinds}
    if SENTIMENT not in families or len(kinds) == 2 * len(families):
        return len({pole for _, pole in kinds}) == 2
    if wanted:
        return False
    raise InputError(
        f"{where} has {listed(keys)}, which may be two labels or {len(keys)}. Spell each one way, "
        "or list the labels in --data.classes."
    )


def _class_name(spelling: str) -> str:
    key = label_key(spelling)
    return key if as_number(key) is not None else spelling.strip()


def _in_class_order(names: list[str], order: Sequence[str]) -> list[str]:
    """The labels in the source's own `order`, then numbers by value, then words alphabetically."""
    places = {label_key(name): place for place, name in enumerate(order)}

    def rank(name: str) -> tuple[int, bool, float, str]:
        key = label_key(name)
        number = as_number(key)
        return places.get(key, len(places)), number is None, number or 0, key

    return sorted(names, key=rank)


def _wanted_names(groups: dict[str, list[str]], wanted: Sequence[str], where: str) -> list[str]:
    """The column's own names for the `wanted` labels, in the order in which they were listed."""
    found = {place: name for name, place in match_labels(groups, wanted).items()}
    if absent := [label for place, label in enumerate(wanted) if place not in found]:
        raise InputError(
            f"{where} has no label {listed(absent)}. List in --data.classes some of: "
            f"{listed(groups)}."
        )
    return [found[place] for place in range(len(wanted))]
