"""The embedded dataset of agreement: is the subject singular, or plural?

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
PAIRS = 2  # For each subject.


def phrases() -> Table:
    """Twins differ only in the subject's number, so nothing else tells the label."""
    rows = []
    for number, noun in enumerate(_NOUNS):
        others = sorted(
            set(_NOUNS) - {noun}, key=lambda n: hashlib.sha256(f"{noun} {n}".encode()).digest()
        )
        for at, other in enumerate(others[:PAIRS]):
            rest = {"preposition": _PREPOSITIONS[(number + 3 * at) % 6], "noun": noun}
            rest["object"] = other + "s" * (at % 2)
            rows.append({"subject": noun, "label": "0", **rest})
            rows.append({"subject": f"{noun}s", "label": "1", **rest})
    return from_records(rows, "agreement")
