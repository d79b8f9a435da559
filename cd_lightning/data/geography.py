"""The built-in datasets `geography` and `countries`, which are about the country of a city.

A language model wrote both tables of cities, so the labels and the answers are model-labelled.
"""

import csv
import hashlib
from pathlib import Path

from cd_lightning.data.readers.records import from_records
from cd_lightning.data.table import Table

TABLE = Path(__file__).with_name("geography.csv")
LESSER_KNOWN = TABLE.with_name("countries.csv")  # Cities that a small LLM gets wrong.


def statements() -> Table:
    """Two statements for each city.

    Each country is named as often falsely as truly, so its name says nothing of the label.
    """
    places = _cities(TABLE)
    wrong_countries = _deranged([country for _, country in places])
    rows = []
    for (city, correct), wrong in zip(places, wrong_countries, strict=True):
        for country, label in ((correct, "1"), (wrong, "0")):
            statement = f"The city of {city} is in {country}."
            facts = {"city": city, "country": country, "correct_country": correct}
            rows.append({"statement": statement, "label": label, **facts})
    return from_records(rows, "geography")


def questions() -> Table:
    """A row for each city of both tables. Its `answer` lists the names of its country."""
    other_names = {row["country"]: row["other_names"].split("|") for row in _rows_of(LESSER_KNOWN)}
    rows = []
    for city, country in _cities(TABLE, LESSER_KNOWN):
        names = [country, *filter(None, other_names.get(country, ()))]
        rows.append({"city": city, "country": country, "answer": names})
    return from_records(rows, "countries")


def _cities(*tables: Path) -> list[tuple[str, str]]:
    """Each city with its country, shuffled by a hash so that the order is the same everywhere."""
    rows = [row for table in tables for row in _rows_of(table)]
    places = {city: row["country"] for row in rows for city in row["cities"].split("|")}
    return sorted(places.items(), key=lambda place: hashlib.sha256(place[0].encode()).digest())


def _rows_of(table: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(table.read_text(encoding="utf-8").splitlines()))


def _deranged(countries: list[str]) -> list[str]:
    """The same countries, reordered so that every position gets a different country than it had."""
    moved = countries[1:] + countries[:1]
    for here, country in enumerate(countries):
        if moved[here] == country:
            there = next(i for i in range(len(moved)) if country not in (moved[i], countries[i]))
            moved[here], moved[there] = moved[there], moved[here]
    return moved
