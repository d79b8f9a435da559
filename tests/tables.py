"""Helpers that write users' data files for a test."""

import csv
from pathlib import Path

from cd_lightning.data import geography

TEXTS = [
    *("Café au lait, bitte", "NA", "null", "007", 'He said "no"; twice', "two\n\nlines", "=1+1"),
    *("{text} and {label}", "1.0", "TRUE", "5 € – naïve", "a|b\tc"),  # noqa: RUF001
]
LABELS = [0, 1] * 6
ROWS = list(zip(TEXTS, LABELS, strict=True))


def write_csv(name, header, rows, encoding="utf-8", **dialect):
    with Path(name).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return str(name)


def labelled(labels, name="rows.csv"):
    """Writes a CSV file with a row for each label, each with a distinct text. Returns its name."""
    return write_csv(name, ["text", "label"], [(f"row {i}", y) for i, y in enumerate(labels)])


def facts(count, start=0):
    """Rows of the dataset `geography`, as (statement, label, city)."""
    table = geography.statements()
    labels = map(int, table.texts("label"))
    rows = list(zip(table.texts("statement"), labels, table.texts("city"), strict=True))
    return rows[start : start + count]
