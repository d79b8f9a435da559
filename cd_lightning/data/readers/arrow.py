"""Parquet, and the `datasets` library's own: in memory, in a folder, or on the Hub."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from cd_lightning.config.errors import InputError, described
from cd_lightning.config.wording import listed
from cd_lightning.data.table import NESTING_LIMIT, SPLIT, Table, too_deep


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
    """A dataset in a folder or on the Hub. `subset` is a configuration, a split, or both."""
    import datasets

    folder = Path(source).expanduser()
    address = str(folder) if os.path.isdir(folder) else source
    with _reading(source, is_folder=os.path.isdir(folder)):
        if any((folder / file).is_file() for file in ("state.json", "dataset_dict.json")):
            return from_dataset(datasets.load_from_disk(address), source, subset)
        names, configuration = datasets.get_dataset_config_names(address), None
        first, _, rest = (subset or "").partition("/")
        if rest or first in names:
            configuration, subset = first, rest or None
        try:
            dataset = datasets.load_dataset(address, configuration)
        except ValueError as error:
            if configuration in names or (configuration is None and len(names) == 1):
                raise
            raise InputError(
                f"{source} has several configurations. Pass --data.subset, one of: "
                f"{', '.join(names)}."
            ) from error
        return from_dataset(dataset, source, subset)


def from_dataset(dataset: Any, name: str, split: str | None) -> Table:
    """A Dataset or a DatasetDict as one table, with a column that names each row's split."""
    import pyarrow

    parts = dict(dataset) if isinstance(dataset, Mapping) else {}
    if split is not None and split not in parts:
        cure = f"Its splits are: {listed(parts)}" if parts else "Leave out --data.subset"
        raise InputError(f'{name} has no configuration or split "{split}". {cure}.')
    parts = {split: parts[split]} if split else parts or {"": dataset}
    tables = [part.with_format("arrow")[:] for part in parts.values()]
    notes = []
    if len(parts) > 1:
        notes.append(f"The splits {listed(parts)} were read as one table.")
        if SPLIT not in tables[0].column_names:
            tables = [
                table.append_column(SPLIT, pyarrow.array([str(key)] * len(table), "string"))
                for key, table in zip(parts, tables, strict=True)
            ]
    whole = pyarrow.concat_tables(tables, promote_options="permissive")
    return replace(from_arrow(whole, name), notes=notes)


def from_arrow(rows: Any, name: str) -> Table:
    """An Arrow table. Nested fields become `outer.inner`, and a `ClassLabel` becomes its names."""
    import pyarrow

    orders = _class_names(rows.schema)
    for _ in range(NESTING_LIMIT):
        if not any(map(pyarrow.types.is_struct, rows.schema.types)):
            break
        rows = rows.flatten()
    else:
        raise too_deep(name)
    cells = list(rows.columns)
    for column, names in orders.items():
        at, by_number = rows.column_names.index(column), dict(enumerate(names))
        cells[at] = [  # -1 is no label.
            list(map(by_number.get, cell)) if isinstance(cell, list) else by_number.get(cell)
            for cell in cells[at].to_pylist()
        ]
    return Table(name, rows.column_names, cells, range(1, len(rows) + 1), orders=orders)


def _class_names(schema: Any) -> dict[str, list[str]]:
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    import datasets

    declared = datasets.Features.from_arrow_schema(schema).items()
    features = ((key, getattr(each, "feature", each)) for key, each in declared)  # Also in lists.
    return {key: each.names for key, each in features if isinstance(each, datasets.ClassLabel)}


@contextmanager
def _reading(source: str, is_folder: bool) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The library has no one kind of error.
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
