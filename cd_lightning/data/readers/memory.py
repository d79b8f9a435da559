"""Reads rows that are in memory: lists, dictionaries, a DataFrame or a Dataset."""

import sys
from collections.abc import Iterable, Mapping, Set, Sized
from dataclasses import replace
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.data.readers import arrow, records
from cd_lightning.data.table import IN_MEMORY, Table, as_text


def from_object(rows: Any, subset: str | None = None) -> Table:
    if _is_instance(rows, "pandas", "DataFrame"):
        cells = [rows.iloc[:, at].tolist() for at in range(rows.shape[1])]
        return Table(IN_MEMORY, list(map(str, rows.columns)), cells, range(len(rows)))
    if _is_instance(rows, "datasets", "Dataset", "DatasetDict"):
        table = arrow.from_dataset(rows, IN_MEMORY, subset)
    elif hasattr(rows, "column_names") and hasattr(rows, "schema"):
        table = arrow.from_arrow(rows, IN_MEMORY)
    elif hasattr(rows, "columns") and hasattr(rows, "to_arrow"):  # Polars.
        table = arrow.from_arrow(rows.to_arrow(), IN_MEMORY)
    elif isinstance(rows, Mapping):
        columns = {key: as_list(cells, f'"{key}"') for key, cells in rows.items()}
        table = records.from_document(columns, IN_MEMORY, subset)
    else:
        items = as_list(rows, "texts")
        table = Table(IN_MEMORY, ["text"], [items], range(len(items)))
        if any(isinstance(row, Mapping) for row in items):
            table = records.from_records(items, IN_MEMORY)
    return replace(table, numbers=range(len(table)))  # Messages count from 0, as Python does.


def with_column(table: Table, name: str, values: Any, argument: str) -> Table:
    """The table with one more column, which replaces any of the same name.

    `argument` is what error messages call the `values`.
    """
    cells = as_list(values, argument)
    if len(cells) != len(table):
        raise InputError(
            f"There are {len(table):,} texts, but {len(cells):,} {argument}. Pass one for each."
        )
    kept = [at for at, column in enumerate(table.columns) if column != name]
    return replace(
        table,
        columns=[*(table.columns[at] for at in kept), name],
        cells=[*(table.cells[at] for at in kept), cells],
        orders={key: order for key, order in table.orders.items() if key != name},
    )


def as_columns(values: Any, name: str) -> dict[str, list[Any]]:
    """Columns by name, from a DataFrame, a dictionary, a [rows, columns] array or a flat list."""
    if _is_instance(values, "pandas", "DataFrame") or isinstance(values, Mapping):
        return {str(key): as_list(cells, f"{name}s") for key, cells in values.items()}
    rows = as_list(values, f"{name}s")
    widths = {len(row) if isinstance(row, Sized) and as_text(row) is None else 0 for row in rows}
    if len(widths) > 1:
        raise InputError(f"The rows of {name}s differ in length. Pass as many numbers for each.")
    width = max(widths, default=0)
    if not width:
        return {name: rows}
    return {f"{name}_{at}": [row[at] for row in rows] for at in range(width)}


def check_aligned(*parts: Any) -> None:
    """Refuses pandas objects whose indexes differ, since rows are paired by position."""
    indexes = [each.index for each in parts if _is_instance(each, "pandas", "Series", "DataFrame")]
    if any(len(each) == len(indexes[0]) and not each.equals(indexes[0]) for each in indexes):
        raise InputError(
            "The texts, labels or groups differ in their index, so it is unclear which belong "
            "together. Align them, or pass lists."
        )


def as_list(values: Any, argument: str) -> list[Any]:
    if isinstance(values, str | bytes | Set | Mapping) or not isinstance(values, Iterable):
        raise InputError(
            f"{argument} is a {type(values).__name__}. Pass a list, with an entry for each row."
        )
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _is_instance(value: object, library: str, *kinds: str) -> bool:
    """`isinstance` without importing the library. If `value` is of its class, it is imported."""
    return any(isinstance(value, getattr(sys.modules.get(library), kind, ())) for kind in kinds)
