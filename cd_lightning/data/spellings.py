"""The many ways to write one label, and which of two labels is the positive one."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache

DIGITS, TRUTH, SENTIMENT = "digits", "truth", "sentiment"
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
"""A word's family, and 1 if it is the positive one."""

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SIDES = {
    **dict.fromkeys(("train", "training", "tr"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "va"), VALIDATION),
    **dict.fromkeys(("test", "testing", "te"), TEST),
}


@lru_cache(maxsize=2**12)  # A long sentence is the group of each of its words.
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


def positive_of(names: Sequence[str]) -> int | None:
    """Of two labels, the place of the one whose meaning makes it the positive one."""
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


def correspond(spellings: Collection[str], names: Sequence[str]) -> dict[str, int]:
    """The place in `names` of each spelling that stands for one of them.

    Where no spelling is a name itself, `yes` may stand for `true`, and 1 for the positive of two.
    """
    by_key = {label_key(name): place for place, name in enumerate(names)}
    found = {
        spelling: names.index(spelling) if spelling in names else by_key[label_key(spelling)]
        for spelling in spellings
        if label_key(spelling) in by_key
    }
    others = [spelling for spelling in spellings if spelling not in found]
    for place in sorted(set(range(len(names))) - set(found.values())):
        alike = [spelling for spelling in others if _means(spelling, names, place)]
        if len(set(map(label_key, alike))) == 1:
            found |= dict.fromkeys(alike, place)
    return found


def _means(spelling: str, names: Sequence[str], place: int) -> bool:
    family, pole = POLAR.get(label_key(spelling), (None, None))
    its_family, its_pole = POLAR.get(label_key(names[place]), (None, None))
    if family is None:
        return False
    if (positive := positive_of(names)) is not None and DIGITS in (family, its_family):
        return pole == int(place == positive)
    return family != DIGITS and (family, pole) == (its_family, its_pole)
