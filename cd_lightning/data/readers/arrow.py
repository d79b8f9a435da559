"""Reads Parquet files, and datasets of the `datasets` library: in memory, on disk or on the Hub."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from cd_lightning.config.errors import InputError, described
from cd_lightning.config.wording import listed
from cd_lightning.data.table import NESTING_LIMIT, SPLIT, JsonObject, Table, too_deep


def read_parquet(path: Path, name: str) -> Table:
    import pyarrow.parquet  # Slow to import, as `datasets` is.

    try:
        with path.open("rb") as file:
            return from_arrow(pyarrow.parquet.read_table(file), name)
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{name} is not a whole Parquet file: {described(error)}. Download or save it again."
        ) from error


def read_dataset(source: str, subset: str | None) -> Table:
    """Reads a dataset in a folder or on the Hub.

    `subset` names a configuration, a split, or both as `configuration/split`.
    """
    import datasets

    folder = Path(source).expanduser()
    is_folder = os.path.isdir(folder)
    try:
        if any((folder / file).is_file() for file in ("state.json", "dataset_dict.json")):
            return from_dataset(datasets.load_from_disk(str(folder)), source, subset)
        return _load(str(folder) if is_folder else source, source, subset)
    except InputError:
        raise
    except Exception as error:  # `datasets` has no common base class for its errors.
        if is_folder:
            raise InputError(
                f"The folder {source} holds no dataset that can be read: {described(error)}. "
                "--data.dataset takes a file, or a folder that save_to_disk wrote."
            ) from error
        raise InputError(
            f"There is no file {os.path.abspath(source)}, and the Hugging Face Hub gave no dataset "
            f"of that name: {described(error)}. Check --data.dataset and the connection. If the "
            "dataset is gated or private, log in with `hf auth login`."
        ) from error


def _load(address: str, name: str, subset: str | None) -> Table:
    import datasets

    names = datasets.get_dataset_config_names(address)
    configuration = None
    first, _, rest = (subset or "").partition("/")
    if rest or first in names:
        configuration = first
        subset = rest or None
    try:
        dataset = datasets.load_dataset(address, configuration)
    except ValueError as error:
        if configuration in names or (configuration is None and len(names) == 1):
            raise
        raise InputError(
            f"{name} has several configurations. Pass --data.subset, one of: {', '.join(names)}."
        ) from error
    return from_dataset(dataset, name, subset)


def from_dataset(dataset: Any, name: str, split: str | None) -> Table:
    """A Dataset or a DatasetDict as one table, with a column that names each row's split."""
    parts = dict(dataset) if isinstance(dataset, Mapping) else {}
    if split is not None and split not in parts:
        cure = f"Its splits are: {listed(parts)}" if parts else "Leave out --data.subset"
        raise InputError(f'{name} has no configuration or split "{split}". {cure}.')
    if split or not parts:
        return from_arrow(parts.get(split, dataset).with_format("arrow")[:], name)
    # Each split is converted alone, since it has its own features and may number labels its way.
    tables = {key: from_dataset(part, name, None) for key, part in parts.items()}
    first, *others = tables.values()
    if not others:
        return first
    added = [] if SPLIT in first.columns else [SPLIT]
    names = chain(first.columns, added, *(table.columns for table in others))
    columns = list(dict.fromkeys(names))

    def cells_of(column: str) -> Iterator[object]:
        for key, table in tables.items():
            absent = str(key) if column in added else None
            yield from table.cells_of(column) if column in table.columns else [absent] * len(table)

    orders: dict[str, list[str]] = {}
    for table in tables.values():
        for column, labels in table.orders.items():
            orders[column] = list(dict.fromkeys([*orders.get(column, []), *labels]))
    numbers = range(1, sum(map(len, tables.values())) + 1)
    whole = Table(
        name, columns, [partial(cells_of, each) for each in columns], numbers, orders=orders
    )
    return whole.noting(f"The splits {listed(parts)} were read as one table.")


def from_arrow(rows: Any, name: str) -> Table:
    """Converts an Arrow table. Nested fields become `outer.inner`, and a `ClassLabel` its names."""
    import pyarrow

    features = _coded_features(rows.schema)
    for _ in range(NESTING_LIMIT):
        if not any(map(pyarrow.types.is_struct, rows.schema.types)):
            break
        rows = rows.flatten()
    else:
        raise too_deep(name)
    cells = [column.to_pylist for column in rows.columns]
    orders = {}
    for at, column in enumerate(rows.column_names):
        feature = features.get(column)
        if feature is None:
            continue
        cells[at] = [_decoded(cell, feature) for cell in cells[at]()]
        item_feature = getattr(feature, "feature", feature)  # A list's items, or the cell itself.
        if names := getattr(item_feature, "names", None):
            orders[column] = names
    return Table(name, rows.column_names, cells, range(1, len(rows) + 1), orders=orders)


def _coded_features(schema: Any) -> dict[str, Any]:
    """The `datasets` features that Arrow stores encoded, ClassLabel and Json, by column."""
    declared = (schema.metadata or {}).get(b"huggingface", b"")
    if b"ClassLabel" not in declared and b'"Json"' not in declared:
        return {}
    import datasets

    features = datasets.Features.from_arrow_schema(schema).flatten()
    return {key: each for key, each in features.items() if re.search("ClassLabel|Json", repr(each))}


def _decoded(value: Any, feature: Any) -> Any:
    kind = type(feature).__name__
    if value is None:
        return None
    if kind == "ClassLabel":
        return feature.names[value] if 0 <= value < len(feature.names) else None  # -1 is no label.
    if kind == "Json":
        return json.loads(value, object_hook=JsonObject)
    if isinstance(feature, Mapping):
        return {key: _decoded(each, feature.get(key)) for key, each in value.items()}
    if hasattr(feature, "feature"):
        return [_decoded(each, feature.feature) for each in value]
    return value
