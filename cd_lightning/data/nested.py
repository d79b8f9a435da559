"""Reads the items of lists and objects in cells, by a path such as `answer.aliases` or `a[0]`."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import shown
from cd_lightning.data.columns import matching, named_column
from cd_lightning.data.table import Table, array_as_list, as_text

_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d*\.?\d+"""
# A list of texts or numbers as pandas and NumPy write it into a cell. NumPy has no commas.
_FLAT_LIST = re.compile(rf"\[\s*(?:(?>{_ITEM})\s*(?:,\s*)?)*\]", re.DOTALL)


def column_and_keys(table: Table, path: str) -> tuple[str, list[str]]:
    """The longest beginning of a path that names a column, and the keys that follow it.

    If there is no such column, the whole path is taken for its name.
    """
    steps = [path] if matching(table.columns, path) else re.findall(r"[^.\[\]]+", path)
    for end in range(len(steps), 0, -1):
        if matching(table.columns, name := ".".join(steps[:end])):
            return name, steps[end:]
    return path, []


def nested_cells(table: Table, path: str, flag: str) -> list[object]:
    """What a path leads to in each row. `flag` is the one that named the path."""
    name, keys = column_and_keys(table, path)
    column = named_column(table, name, f"Pass one as {flag}")
    found = []
    for row, cell in enumerate(table.cells_of(column)):
        try:
            found.append(_inside(cell, keys))
        except (LookupError, TypeError):
            raise InputError(
                f'{table.cell_name(column, row)} has no item "{shown(".".join(keys))}". Check '
                f"{flag}, or save the rows as JSON Lines, which keeps lists and nested fields."
            ) from None
    return found


def options_in(table: Table, column: str) -> list[list[str]]:
    """Each cell's texts: the items of a list, or else the cell alone.

    In a format without lists, such as CSV, a list of texts in quotes counts as one.
    """
    rows = []
    joined = []
    for cell in table.cells_of(column):
        is_list = table.padded and isinstance(cell, str) and re.match(r"\s*\[\s*['\"]", cell)
        items = restored(cell) if is_list else array_as_list(cell)
        texts = list(map(as_text, items if isinstance(items, list) else [items]))
        rows.append(list(map(str, texts)) or [""])
        joined.append(items if None in texts else "".join(rows[-1]))
    table.with_cells(column, joined).texts(column)  # Refuses all that is no text.
    return rows


def restored(cell: object) -> Any:
    """A cell with any array as a list, and any list or object that was saved as text read back."""
    cell = list(cell) if isinstance(cell, set) else array_as_list(cell)
    if not isinstance(cell, str) or not re.match(r"\s*(\[|\{\s*['\"])", cell):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell, parse_float=str)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a backslash that escapes nothing.
        if _FLAT_LIST.fullmatch(cell.strip()):
            return [ast.literal_eval(each) for each in re.findall(_ITEM, cell, re.DOTALL)]
        return ast.literal_eval(cell.strip())
    return cell


def _inside(cell: object, keys: Sequence[str]) -> object:
    """Follows keys into a cell. In a list, a number picks an item, and a name leads into each."""
    if not keys or as_text(cell) == "":
        return cell
    value = restored(cell)
    key, *rest = keys
    if not isinstance(value, list):
        return _inside(value[key], rest)
    if key.isdecimal():
        return _inside(value[int(key)], rest)
    return [_inside(each, keys) for each in value]
