"""The embedded dataset: a true and a false statement about where each city of a table lies.

A language model wrote the table, so the statements are model-labelled.
"""

import csv
import hashlib
from pathlib import Path

from cd_lightning.data.readers.records import from_records
from cd_lightning.data.table import Table

TABLE = Path(__file__).with_name("geography.csv")


def statements() -> Table:
    """Each country is named as often falsely as truly, so its name says nothing of the label."""
    countries = csv.DictReader(TABLE.read_text(encoding="utf-8").splitlines())
    places = [(city, row["country"]) for row in countries for city in row["cities"].split("|")]
    places.sort(key=lambda place: hashlib.sha256(place[0].encode()).digest())
    wrong_countries = _deranged([country for _, country in places])
    rows = [
        {
            "statement": f"The city of {city} is in {named}.",
            "label": label,
            "city": city,
            "country": named,
            "correct_country": country,
        }
        for (city, country), wrong in zip(places, wrong_countries, strict=True)
        for named, label in ((country, "1"), (wrong, "0"))
    ]
    return from_records(rows, "geography")


def _deranged(countries: list[str]) -> list[str]:
    """The same countries, moved so that none stays at a place that held it."""
    moved = countries[1:] + countries[:1]
    for here, country in enumerate(countries):
        if moved[here] == country:
            there = next(i for i in range(len(moved)) if country not in (moved[i], countries[i]))
            moved[here], moved[there] = moved[there], moved[here]
    return moved
