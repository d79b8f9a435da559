"""The built-in dataset `indirect_object`: which of two people is given something?

Its rows are generated, for the task of Wang et al. 2023. "When Anna and Paul went to the park, Paul
gave a book to" should go on with "Anna". A row's twin has the other giver, and so the other answer.
"""

from dataclasses import replace

import numpy as np

from cd_lightning.data.readers.records import from_records
from cd_lightning.data.table import Table

TEMPLATE = "When {a} and {b} went to the {place}, {giver} gave a {thing} to"
PAIRS = 100
_WORDS = (
    "Anna Paul Sarah David Emma James Alice Peter Laura Michael Kate Robert Rachel Daniel Amy John "
    "Lisa Thomas Mary Henry Jane Richard Susan George",
    "park office station school market hospital library garden beach restaurant",
    "book letter ticket bottle flower ball key ring snack coin",
)


def sentences() -> Table:
    """Pairs of sentences that differ only in the giver. The label says who receives."""
    names, places, things = (each.split() for each in _WORDS)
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
