"""The built-in dataset `geography`: a true and a false statement about each city's country.

A language model wrote the table of cities, so the statements are model-labelled.
"""

import csv
import hashlib
from pathlib import Path

from cd_lightning.data.readers.records import from_records
from cd_lightning.data.table import Table

TABLE = Path(__file__).with_name("geography.csv")


def statements() -> Table:
    """Two statements for each city.

    Each country is named as often falsely as truly, so its name says nothing of the label.
    """
    countries = csv.DictReader(TABLE.read_text(encoding="utf-8").splitlines())
    places = [(city, row["country"]) for row in countries for city in row["cities"].split("|")]
    places.sort(key=lambda place: hashlib.sha256(place[0].encode()).digest())
    wrong_countries = _deranged([country for _, country in places])
    rows = []
    for (city, country), wrong in zip(places, wrong_countries, strict=True):
        rows.append(_statement(city, country, correct=country))
        rows.append(_statement(city, wrong, correct=country))
    return from_records(rows, "geography")


def _statement(city: str, country: str, correct: str) -> dict[str, str]:
    return {
        "statement": f"The city of {city} is in {country}.",
        "label": "1" if country == correct else "0",
        "city": city,
        "country": country,
        "correct_country": correct,
    }


def _deranged(countries: list[str]) -> list[str]:
    """The same countries, reordered so that every position gets a different country than it had."""
    moved = countries[1:] + countries[:1]
    for here, country in enumerate(countries):
        if moved[here] == country:
            there = next(i for i in range(len(moved)) if country not in (moved[i], countries[i]))
            moved[here], moved[there] = moved[there], moved[here]
    return moved
