"""The built-in dataset `countries`: in which country is a city? An LLM answers that itself.

It has the cities of `geography`, and lesser-known ones that a small LLM gets wrong. A language
model wrote both tables, so the references are model-labelled.
"""

import csv
import hashlib
from pathlib import Path

from cd_lightning.data import geography
from cd_lightning.data.readers.records import from_records
from cd_lightning.data.table import Table

NAME = "countries"
TABLE = Path(__file__).with_name("countries.csv")
# The solved example makes a base model answer with a country alone.
TEMPLATE = "Q: In which country is Rouen? A: France\nQ: In which country is {city}? A:"


def questions() -> Table:
    """A row for each city. Its `answer` lists the names of its country."""
    further = _rows_of(TABLE)
    other_names = {row["country"]: row["other_names"].split("|") for row in further}
    country_of = {
        city: row["country"]
        for row in (*_rows_of(geography.TABLE), *further)
        for city in row["cities"].split("|")
    }
    rows = []
    for city in sorted(country_of, key=lambda city: hashlib.sha256(city.encode()).digest()):
        country = country_of[city]
        names = [country, *filter(None, other_names.get(country, ()))]
        rows.append({"city": city, "country": country, "answer": names})
    return from_records(rows, NAME)


def _rows_of(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
