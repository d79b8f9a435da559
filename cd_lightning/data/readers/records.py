"""Reads JSON, JSON Lines, and Python's own lists and dictionaries."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.spellings import SIDES
from cd_lightning.data.table import (
    NESTING_LIMIT,
    SPLIT,
    JsonNumber,
    JsonObject,
    Table,
    check_no_subset,
    from_rows,
    too_deep,
)

_VALUE_START = re.compile(r"[^\s\ufeff]")


def read(text: str, name: str, subset: str | None) -> Table:
    numbers, documents = zip(*_documents(text, name), strict=True)
    if len(documents) > 1:
        check_no_subset(name, subset)
        return from_records(documents, name, numbers)
    return from_document(documents[0], name, subset)


def from_document(document: Any, name: str, subset: str | None) -> Table:
    """Makes a table of one JSON value.

    The value is a list of rows, an object that holds such lists, or an object of columns, which
    may be in any of pandas' layouts.
    """
    tables = {}
    if isinstance(document, Mapping):
        tables = {key: rows for key, rows in document.items() if _is_table(rows)}
        tables.pop("schema", None)
    if subset is not None:
        if subset not in tables:
            cure = f"Pass one of: {listed(tables)}" if tables else "Leave out --data.subset"
            raise InputError(f'{name} has no list of rows "{subset}". {cure}.')
        return from_records(tables[subset], name)
    if isinstance(document, list):
        return from_records(document, name)
    if not isinstance(document, Mapping):
        raise InputError(f"{name} holds no rows. It needs a list with an object for each row.")
    if len(tables) > 1 and all(str(key).lower() in SIDES for key in tables):
        rows = [{SPLIT: key, **row} for key, part in tables.items() for row in part]
        return from_records(rows, name)
    lengths = {len(each) if isinstance(each, list) else None for each in document.values()}
    are_columns = len(tables) < len(document) and len(lengths) == 1
    if not tables or are_columns:
        return _from_columns(document, name)
    if len(tables) > 1:
        raise InputError(
            f"{name} holds several lists of rows: {listed(tables)}. Pass one as --data.subset."
        )
    ((key, rows),) = tables.items()
    return from_records(rows, name).noting(f'The rows are those under "{shown(key)}".')


def from_records(rows: Sequence[Any], name: str, lines: Sequence[int] | None = None) -> Table:
    """Makes a table of objects, one per row. Nested keys become `outer.inner`.

    A row that is a string is a text. `lines` are the rows' line numbers, if they have any.
    """
    numbers = lines or range(1, len(rows) + 1)
    unit = "line" if lines else "row"
    flat: list[dict[str, object]] = []
    for number, row in zip(numbers, rows, strict=True):
        if not isinstance(row, Mapping | str | None):
            raise InputError(
                f"{unit.capitalize()} {number} of {name} is not an object. "
                'Write each row as {"text": ..., "label": ...}.'
            )
        if isinstance(row, str):
            flat.append({"text": row})
        else:
            flat.append(dict(_flattened(row or {}, name)))
    return from_rows(name, flat, numbers, unit)


def _from_columns(document: Mapping[Any, Any], name: str) -> Table:
    """Reads an object of columns, one of pandas' layouts, or else an object that is one row."""
    values = list(document.values())
    if {"columns", "data"} <= set(document) <= {"columns", "data", "index"}:  # orient="split".
        try:
            rows = [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
        except (TypeError, ValueError) as error:
            raise InputError(f'The "data" of {name} does not fit its "columns". Fix it.') from error
        return from_records(rows, name)
    if values and all(isinstance(each, Mapping) for each in values):
        if not all(str(key).isdecimal() for each in values for key in each):
            return from_records(values, name)  # The object maps ids to rows.
        ids = dict.fromkeys(key for each in values for key in each)
        document = {key: [each.get(row) for row in ids] for key, each in document.items()}
    elif not values or not all(isinstance(each, list) for each in values):
        return from_records([document], name)
    lengths = {str(key): len(cells) for key, cells in document.items()}
    if len(set(lengths.values())) > 1:
        sizes = listed(f"{key} {length}" for key, length in lengths.items())
        raise InputError(f"The columns of {name} differ in length: {sizes}. Make them equal.")
    return Table(name, list(lengths), list(document.values()), range(1, max(lengths.values()) + 1))


def _is_table(rows: object) -> bool:
    return isinstance(rows, list) and bool(rows) and all(isinstance(row, Mapping) for row in rows)


def _flattened(item: Any, name: str, path: tuple[str, ...] = ()) -> Iterator[tuple[str, object]]:
    if len(path) >= NESTING_LIMIT:
        raise too_deep(name)
    for key, value in item.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, name, (*path, str(key)))
        else:
            yield ".".join((*path, str(key))), value


def _documents(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level JSON value, with its line number. Numbers stay as they are typed."""

    def without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        item = JsonObject(pairs)
        if len(item) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f'An object in {name} has the key "{shown(key)}" twice. Rename one.')
        return item

    decoder = json.JSONDecoder(
        parse_int=JsonNumber,
        parse_float=JsonNumber,
        object_pairs_hook=without_repeated_keys,
        strict=False,
    )
    line = 1
    start = end = 0
    while value_start := _VALUE_START.search(text, end):
        line += text.count("\n", start, value_start.start())
        start = value_start.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except RecursionError as error:
            raise too_deep(name) from error
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name} is not valid JSON in line {error.lineno}, column {error.colno}: "
                f"{error.msg.removesuffix(' at')}. Fix it there."
            ) from error
        yield line, document
