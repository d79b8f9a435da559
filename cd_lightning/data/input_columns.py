"""A dataset's own columns, as they are copied into a file that a run writes."""

import json
from collections.abc import Collection, Sequence

from cd_lightning.data.table import Table, as_text, name_key
from cd_lightning.data.writers import Cell


def input_columns(
    table: Table, taken: Collection[str] = (), without: Collection[str] = ()
) -> dict[str, Sequence[Cell]]:
    """The table's columns, less those `without`. One with a `taken` name gets input_ before it."""
    reserved = set(map(name_key, taken))
    columns: dict[str, Sequence[Cell]] = {}
    for at, own_name in enumerate(table.columns):
        if own_name in without:
            continue
        name = own_name or "unnamed"
        while name in columns or name_key(name) in reserved:
            name = f"input_{name}"
        columns[name] = _cells(table.values(at))
    return columns


def _cells(values: list[object]) -> list[Cell]:
    """Numbers stay numbers where the whole column has one kind of them."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({int}, {bool}, {float}):
        return [value if value == value else None for value in values]  # type: ignore[misc]
    return [None if value is None else _text(value) for value in values]


def _text(value: object) -> str:
    text = as_text(value)
    if text is None:
        text = json.dumps(value, ensure_ascii=False, default=_plain)
    return text.encode(errors="replace").decode()


def _plain(value: object) -> object:
    """An array as a list, and anything else that JSON lacks as the name of its type."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
