"""The many ways to write one label, and which of two labels is the positive one."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

DIGITS = "digits"
TRUTH = "truth"
SENTIMENT = "sentiment"
# For each family of opposite labels, the words for the negative one and for the positive one.
_POLES = {
    DIGITS: ("0 -1", "1"),
    TRUTH: (
        "false no f n off falsch faux falso nein non",
        "true yes t y on wahr vrai verdadero ja oui",
    ),
    SENTIMENT: ("negative neg -", "positive pos +"),
}
POLAR = {
    word: (family, pole)
    for family, poles in _POLES.items()
    for pole, words in enumerate(poles)
    for word in words.split()
}
"""For each such word, its family and its pole: 0 for negative, and 1 for positive."""

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
SIDES = {
    **dict.fromkeys(("train", "training", "tr"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "va"), VALIDATION),
    **dict.fromkeys(("test", "testing", "te"), TEST),
}


@lru_cache(maxsize=2**12)  # Where rows are words, each has its whole sentence as its group.
def label_key(spelling: str) -> str:
    """A label as it is compared: the same for `Yes ` and `yes`, and for `1.0` and `1`."""
    key = " ".join(unicodedata.normalize("NFKC", spelling).casefold().split()).replace("−", "-")
    if re.fullmatch(r"-?[0-9](\.[0-9]+)?e\+0[0-9]", key) and float(key).is_integer():
        return str(int(float(key)))  # As numpy's savetxt writes it.
    whole = re.fullmatch(r"([+-]?[0-9]{1,18})(?:\.0*|,00?)?", key)
    return str(int(whole[1])) if whole else key


def as_number(key: str) -> float | None:
    plain = key.replace(",", ".")
    return float(plain) if re.fullmatch(r"[+-]?[0-9]*\.?[0-9]+", plain) else None


def label_number(spelling: str) -> float | None:
    """The number that a label spells, if it is one."""
    return as_number(label_key(spelling))


def are_numbers(spellings: Iterable[str]) -> bool:
    return None not in map(label_number, spellings)


def positive_of(names: Sequence[str]) -> int | None:
    """The index of the positive one of two labels, if their meaning tells. Otherwise None."""
    keys = list(map(label_key, names))
    if len(keys) != 2:
        return None
    poles = [POLAR[key][1] for key in keys if key in POLAR]
    if sorted(poles) == [0, 1]:
        return poles.index(1)
    for place, key in enumerate(keys):
        if re.fullmatch(rf"(not|non|no|un|in)[ _-]?{re.escape(key)}", keys[1 - place]):
            return place
    return None


def says_yes(label: str, other: str) -> bool:
    """Whether `label` is plainly what a user would flag: yes against no, or X against not X.

    A pair such as safe and unsafe has a positive one too, but either may be the one to flag.
    """
    is_prefixed = re.fullmatch(rf"[ui]n[ _-]?{re.escape(label_key(label))}", label_key(other))
    return positive_of([other, label]) == 1 and not is_prefixed


def match_labels(spellings: Collection[str], names: Sequence[str]) -> dict[str, int]:
    """Maps each spelling that stands for one of the `names` to that name's index.

    A name that no spelling matches may be matched by meaning: `yes` may stand for `true`, and 1
    for the positive one of two names.
    """
    by_key = {label_key(name): place for place, name in enumerate(names)}
    found = {}
    for spelling in spellings:
        if spelling in names:
            found[spelling] = names.index(spelling)
        elif label_key(spelling) in by_key:
            found[spelling] = by_key[label_key(spelling)]
    others = [spelling for spelling in spellings if spelling not in found]
    for place in sorted(set(range(len(names))) - set(found.values())):
        alike = [spelling for spelling in others if _means(spelling, names, place)]
        if len(set(map(label_key, alike))) == 1:
            found |= dict.fromkeys(alike, place)
    return found


def match_classes(names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """`match_labels` in both ways: the `known` classes may be 0 and 1, and stand for two words."""
    places = match_labels(names, known)
    if len(places) < len(names) == len(known) == 2:
        return {names[at]: known.index(name) for name, at in match_labels(known, names).items()}
    return places


def _means(spelling: str, names: Sequence[str], place: int) -> bool:
    """Whether a spelling has the meaning of `names[place]`, as `yes` has that of `true`."""
    family, pole = POLAR.get(label_key(spelling), (None, None))
    name_family, name_pole = POLAR.get(label_key(names[place]), (None, None))
    if family is None:
        return False
    positive = positive_of(names)
    if positive is not None and DIGITS in (family, name_family):
        return pole == int(place == positive)
    return family != DIGITS and (family, pole) == (name_family, name_pole)
