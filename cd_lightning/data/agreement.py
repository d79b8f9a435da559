"""The built-in dataset `agreement`: is the subject of a phrase singular or plural?

Its rows are generated. In "The key to the cabinets", the verb must agree with "key", and a second
noun of either number stands in between.
"""

import hashlib

from cd_lightning.data.readers.records import from_records
from cd_lightning.data.table import Table

_WORDS = """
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
_NOUNS = _WORDS.split()  # Each forms its plural with an s.
_PREPOSITIONS = ("near", "behind", "beside", "next to", "in front of", "across from")
PAIRS_PER_SUBJECT = 2


def phrases() -> Table:
    """Pairs of phrases that differ only in the subject's number, so only that tells the label."""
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
