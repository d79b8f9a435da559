"""The file formats of the catalogue. Each reader gives one record of strings per row."""

import csv
import json
from pathlib import Path

from cd_lightning.base.errors import InputError

Record = dict[str, str]


def csv_records(path: Path, delimiter: str = ",") -> list[Record]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def tsv_records(path: Path) -> list[Record]:
    return csv_records(path, delimiter="\t")


def labelled_lines(path: Path) -> list[Record]:
    """One `<label> <text>` a line."""
    parts = (line.partition(" ") for _, line in _lines(path))
    return [{"label": label, "text": text} for label, _, text in parts]


def json_lines(path: Path) -> list[Record]:
    records = []
    for number, line in _lines(path):
        try:
            records.append(_flat(json.loads(line)))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"Line {number} of {path} is not a JSON object. "
                "Mend it, or remove the file to have it downloaded again."
            ) from error
    return records


def json_examples(path: Path) -> list[Record]:
    """One object, whose `examples` are the rows."""
    return [_flat(example) for example in json.loads(path.read_bytes())["examples"]]


def _lines(path: Path) -> list[tuple[int, str]]:
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8. Save it as UTF-8, or remove it to have it downloaded again."
        ) from error
    # Not splitlines, which also breaks at U+0085, a character that some IMDb reviews hold.
    return [(number, line) for number, line in enumerate(content.split("\n"), 1) if line.strip()]


def _flat(item: object, prefix: str = "") -> Record:
    """Nested keys become `outer.inner`. A null is left out, as if its key were missing."""
    if not isinstance(item, dict):
        raise TypeError("not an object")
    record: Record = {}
    for key, value in item.items():
        if isinstance(value, dict):
            record |= _flat(value, f"{prefix}{key}.")
        elif isinstance(value, float) and value.is_integer():
            record[prefix + key] = str(int(value))  # pandas often saves the label 1 as 1.0.
        elif value is not None:
            record[prefix + key] = str(value)
    return record
