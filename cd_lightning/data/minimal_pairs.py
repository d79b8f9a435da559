"""The built-in datasets `agreement` and `indirect_object`, whose rows are generated in pairs."""

import hashlib
from dataclasses import replace

import numpy as np

from cd_lightning.data.readers.records import from_records
from cd_lightning.data.table import Table

_NOUN_LIST = """
author pilot teacher farmer lawyer student manager officer senator guard doctor artist judge clerk
poet sailor actor chef neighbor customer athlete engineer scientist nurse driver banker girl boy
king queen soldier singer dancer writer player worker builder painter tourist visitor owner leader
editor reporter surgeon dentist plumber waiter baker butcher cousin uncle sister brother friend
captain mayor priest monk hunter dog cat horse bird rabbit lion tiger cow goat duck snake frog
whale spider camel rat owl pig bear elephant book picture table door window car tree lamp house
bridge bottle letter key road garden river chair desk shirt hat shoe cup plate spoon basket blanket
pillow candle clock mirror carpet curtain ladder hammer bucket wheel engine boat truck train
tower castle cabin school store farm hill lake island cave rock flower apple lemon cake ticket coin
map poster statue computer phone camera printer cable button pipe fence gate wall
"""
_NOUNS = _NOUN_LIST.split()  # Each forms its plural with an s.
_PREPOSITIONS = ("near", "behind", "beside", "next to", "in front of", "across from")
PAIRS_PER_SUBJECT = 2
PAIRS = 100
_NAMES_PLACES_THINGS = (
    "Anna Paul Sarah David Emma James Alice Peter Laura Michael Kate Robert Rachel Daniel Amy John "
    "Lisa Thomas Mary Henry Jane Richard Susan George",
    "park office station school market hospital library garden beach restaurant",
    "book letter ticket bottle flower ball key ring snack coin",
)


def agreement() -> Table:
    """Pairs of phrases that differ only in the subject's number, so only that tells the label.

    In "The key to the cabinets", the verb must agree with "key", and a second noun of either number
    stands in between.
    """
    rows = []
    for number, noun in enumerate(_NOUNS):
        for at, other in enumerate(_other_nouns(noun)[:PAIRS_PER_SUBJECT]):
            shared = {
                "preposition": _PREPOSITIONS[(number + 3 * at) % len(_PREPOSITIONS)],
                "noun": noun,
                "object": f"{other}s" if at % 2 else other,
            }
            rows.append({"subject": noun, "label": "0", **shared})
            rows.append({"subject": f"{noun}s", "label": "1", **shared})
    return from_records(rows, "agreement")


def _other_nouns(noun: str) -> list[str]:
    """All nouns but one, shuffled by a hash so that the order is the same everywhere."""
    others = set(_NOUNS) - {noun}
    return sorted(others, key=lambda other: hashlib.sha256(f"{noun} {other}".encode()).digest())


def indirect_object() -> Table:
    """Pairs of sentences that differ only in the giver. The label says who receives.

    This is the task of Wang et al. 2023. "When Anna and Paul went to the park, Paul gave a book to"
    should go on with "Anna". A row's twin has the other giver, and so the other answer.
    """
    names, places, things = (each.split() for each in _NAMES_PLACES_THINGS)
    # RandomState, since its stream alone is promised to stay the same in every numpy.
    generator = np.random.RandomState(0)
    couples = [(a, b) for a in names for b in names if a < b]
    rows = []
    for number in generator.permutation(len(couples))[:PAIRS]:
        a, b = couples[number][:: generator.choice([1, -1])]
        shared = {
            "a": a,
            "b": b,
            "place": places[generator.randint(len(places))],
            "thing": things[generator.randint(len(things))],
            "pair": f"{a} and {b}",
        }
        rows.append({"giver": b, "label": "0", **shared})
        rows.append({"giver": a, "label": "1", **shared})
    table = from_records(rows, "indirect_object")
    return replace(table, answers={"first": " {a}", "second": " {b}"})
