"""From a column of labels as people type them to numbered classes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import counted, listed, shown
from cd_lightning.data.spellings import (
    POLAR,
    SENTIMENT,
    as_number,
    correspond,
    label_key,
    positive_of,
)

MOST_CLASSES = 1000
MISSING = (
    *("", "n/a", "<na>", "nan", "null", "?", "-", "--", "\\n"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!"),  # A spreadsheet's errors.
)
_MISSING_AMONG_PAIRS = ("na", "none")  # Elsewhere North America, or a class of its own.
_UNLABELLED = ("-1", "-100")
_WORDS = ("1", "0", "true", "false", "yes", "no", "positive", "negative", "pos", "neg")
_LETTERS = {"t": "true", "f": "false", "y": "yes", "n": "no"}


@dataclass(frozen=True)
class Classes:
    """A column's classes. Of two `names`, the second is the positive one.

    Attributes:
        numbers: Each spelling's place in `names`.
        unwanted: The spellings of labels that were not asked for. Any other means no label.
    """

    names: list[str]
    numbers: dict[str, int]
    unwanted: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def find_classes(
    spellings: Sequence[str],
    where: str,
    wanted: Sequence[str] | None,
    order: Sequence[str] = (),
    known: Sequence[str] = (),
) -> Classes:
    """The classes that the spellings stand for.

    `where` names the column. `wanted` picks labels, and `order` is the source's own. `known`
    ones are labels in any case, since probes were trained on them.
    """
    counts = Counter(spellings)
    groups = _alike(counts, where, wanted or ())
    notes = [
        f'{listed(sorted(set(map(str.strip, group))))} were read as the label "{shown(name)}".'
        for name, group in groups.items()
        if len(set(map(str.strip, group))) > 1
    ]
    merged = [group for group in groups.values() if len(set(map(label_key, group))) > 1]
    if merged and not wanted and not known:
        pair = ",".join(groups)
        raise InputError(
            f"{where} has {listed(dict.fromkeys(map(str.strip, chain(*groups.values()))))}, which "
            f"may be two labels or more. Pass --data.classes [{shown(pair)}] to read them as two, "
            "or list them all there to keep them apart."
        )
    for mark in _unlabelled(groups, [*(wanted or ()), *order, *known]):
        count = sum(counts[each] for each in groups.pop(mark))
        is_among_numbers = all(as_number(label_key(name)) is not None for name in groups)
        if mark == "-1" and is_among_numbers and not (wanted or order):
            others = listed(_sorted([name for name in groups if name != "-100"], ()))
            others = others.replace(", ", ",")
            raise InputError(
                f"{where} has -1 in {counted(count, 'row')}, which may be a label, or mark rows "
                f"without one, as in SNLI. Pass --data.classes [-1,{others}] to keep those rows, "
                f"or [{others}] to leave them out."
            )
    named = {each for group in groups.values() for each in group}
    if marks := sorted({each.strip() for each in counts if each not in named} - {""}):
        notes.append(f"Read as no label, unless --data.classes lists it: {listed(marks)}")
    names = _sorted(list(groups), order) if wanted is None else _picked(groups, wanted, where)
    if positive_of(names) == 0:
        names = names[::-1]
    numbers = {each: number for number, name in enumerate(names) for each in groups[name]}
    unwanted = {each for name in groups if name not in names for each in groups[name]}
    return Classes(names, numbers, unwanted, notes)


def check_classes(classes: Classes, spellings: Sequence[str], where: str, chosen: bool) -> None:
    """Whether these labels can be trained on. `chosen` ones were listed by the user."""
    names = classes.names
    rows = sum(each in classes.numbers for each in spellings)
    if len(names) < 2:
        has = f'only the label "{shown(names[0])}"' if names else "no labels"
        raise InputError(
            f"{where} has {has}, and a probe needs two or more. Add rows of another label, or "
            "pass another --data.label_column."
        )
    numbers = [as_number(label_key(name)) for name in names]
    if not chosen and len(names) > min(MOST_CLASSES, max(2, rows / 2)):
        regression = "" if None in numbers else "--data.task regression to predict the numbers, "
        raise InputError(
            f"{where} has {len(names):,} different values in {rows:,} rows, such as "
            f"{listed(names[:3])}. That looks like free text, scores or ids, and not like labels. "
            f"Pass {regression}another --data.label_column, or list the labels in --data.classes."
        )


def with_positive(classes: Classes, label: str | None) -> Classes:
    if label is None:
        return classes
    if len(classes.names) != 2:
        raise InputError(
            f"--data.positive_label is for two labels, but there are {len(classes.names)}, whose "
            "F1 is averaged. Leave it out, or pick two with --data.classes."
        )
    place = classes.numbers.get(label, correspond([label], classes.names).get(label))
    if place is None:
        raise InputError(
            f'--data.positive_label is "{shown(label)}". Pass one of: {listed(classes.names)}.'
        )
    return classes if place == 1 else _renumbered(classes, classes.names[::-1], [1, 0])


def as_in_run(classes: Classes, names: Sequence[str], where: str) -> Classes:
    """The same rows' labels, numbered as those of a run, of which they may be only some."""
    places = correspond(classes.names, names)
    # Two labels of their own may be those that a run's 0 and 1 stand for.
    if len(places) < len(classes.names) == len(names) == 2:
        back = correspond(names, classes.names)
        places = {classes.names[place]: names.index(name) for name, place in back.items()}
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


def _alike(counts: Counter[str], where: str, wanted: Sequence[str]) -> dict[str, list[str]]:
    """Each label's spellings, under the most frequent one. Those that mean no label are dropped."""
    asked = Counter(map(label_key, wanted))
    has_plus = "+" in map(label_key, counts)
    by_key: defaultdict[str, list[str]] = defaultdict(list)
    for spelling in sorted(counts, key=lambda each: (-counts[each], each)):
        key = label_key(spelling)
        if key in asked or key not in MISSING or (key == "-" and has_plus):
            by_key[spelling.strip() if asked[key] > 1 else key].append(spelling)
    sure = [key for key in by_key if key not in _MISSING_AMONG_PAIRS]
    if len(sure) > 1 and all(key in POLAR or as_number(key) is not None for key in sure):
        by_key = defaultdict(list, {key: by_key[key] for key in by_key if key in (*sure, *asked)})
    elif "na" in by_key and not wanted:
        raise InputError(
            f'{where} has "{by_key["na"][0].strip()}", which may be a label or a missing one. '
            f"List the labels in --data.classes, with it or not. The others are: {listed(sure)}."
        )
    groups = list(by_key.values())
    # Two that are asked for are kept apart, also where they mean the same.
    apart = len(wanted) > 2 or (len(wanted) == 2 and positive_of(wanted) is None)
    if len(by_key) > 2 and not apart and _are_one_pair(list(by_key), where, bool(wanted)):
        groups = [
            [each for key in by_key if POLAR[key][1] == pole for each in by_key[key]]
            for pole in (0, 1)
        ]
    return {_name(group[0]): group for group in groups}


def _unlabelled(groups: dict[str, list[str]], meant: Sequence[str]) -> list[str]:
    """Which of -1 and -100 mark rows without a label. On a scale with signs, they do not."""
    marks = [name for name in _UNLABELLED if name in groups and name not in map(label_key, meant)]
    others = [each.strip() for name in groups if name not in marks for each in groups[name]]
    is_signed = any(each.startswith(("+", "-", "−")) or "." in label_key(each) for each in others)
    return marks if len(groups) - len(marks) > 1 and not is_signed else []


def _are_one_pair(keys: list[str], where: str, settled: bool) -> bool:
    """Whether these all say yes or no, as 1, TRUE, yes and 0 do."""
    if not all(key in _WORDS or _LETTERS.get(key) in keys for key in keys):
        return False
    kinds = {POLAR[key] for key in keys}
    families = {family for family, _ in kinds}
    if SENTIMENT not in families or len(kinds) == 2 * len(families):
        return len({pole for _, pole in kinds}) == 2
    if settled:
        return False
    raise InputError(
        f"{where} has {listed(keys)}, which may be two labels or {len(keys)}. Spell each one way, "
        "or list the labels in --data.classes."
    )


def _name(spelling: str) -> str:
    key = label_key(spelling)
    return key if as_number(key) is not None else spelling.strip()


def _sorted(names: list[str], order: Sequence[str]) -> list[str]:
    """As the source numbers them, or by value, or by the alphabet."""
    places = {label_key(name): place for place, name in enumerate(order)}

    def rank(name: str) -> tuple[int, bool, float, str]:
        key = label_key(name)
        number = as_number(label_key(name))
        return places.get(key, len(places)), number is None, number or 0, key

    return sorted(names, key=rank)


def _picked(groups: dict[str, list[str]], wanted: Sequence[str], where: str) -> list[str]:
    found = {place: name for name, place in correspond(groups, wanted).items()}
    if absent := [label for place, label in enumerate(wanted) if place not in found]:
        raise InputError(
            f"{where} has no label {listed(absent)}. List in --data.classes some of: "
            f"{listed(groups)}."
        )
    return [found[place] for place in range(len(wanted))]
