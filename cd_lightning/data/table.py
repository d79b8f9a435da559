"""`Table`, the named columns that every reader gives, and the conversion of cells to text."""

import datetime
import math
import numbers
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import shown

CELL_LIMIT = 1_000_000  # Characters. The longest IMDb review has about 13,000.
NESTING_LIMIT = 32
IN_MEMORY = "your data"  # The name of rows that have no file.
SPLIT = "split"  # The column that tells apart the parts of a source that has several.
WORD = "word"  # Where a row is a word: its column, and the name of its span.
_SURROGATE = re.compile("[\ud800-\udfff]")


class JsonNumber(str):
    """A number of a JSON file, as it was typed."""


class JsonObject(dict[str, Any]):
    """An object read from JSON. Its nulls are the author's, whereas Arrow's may only fill gaps."""


@dataclass(frozen=True)
class ReaderHints:
    """What a reader is told besides the source to read.

    Attributes:
        names: The column names by which a header is recognized.
        classes: For `predict`, the labels that the lines of a plain text file may have.
        label_column: The label column's name or position, if the user gave one.
    """

    names: Collection[str] = ()
    encoding: str | None = None
    subset: str | None = None
    classes: Sequence[str] | None = None
    label_column: str | None = None


@dataclass(frozen=True)
class Table:
    """The rows of a source, stored by column.

    Attributes:
        cells: Each column's cells, or a function that gives them when they are read. Building many
            sparse columns at once would take memory for rows × columns cells.
        numbers: Each row's number as the user's editor shows it.
        unit: What those numbers count: "row" or "line".
        padded: Whether spaces around a cell are an accident in this format, as in CSV.
        has_header: Without a header, columns are named by their roles or positions.
        skipped: The numbers of the lines or rows that held no data, by reason. A reason may have
            none.
        orders: For each column whose labels the source itself numbers, their names in that order.
        words: If each row is a word, its character range in its sentence.
        group_column: If a source's row became several, the column that ties them together.
        answers: If the source brings each row's answers, by label a template that names them.
    """

    name: str
    columns: list[str]
    cells: Sequence[Any]
    numbers: Sequence[int]
    unit: str = "row"
    padded: bool = False
    has_header: bool = True
    skipped: Mapping[str, Sequence[int]] = field(default_factory=dict)
    orders: Mapping[str, Sequence[str]] = field(default_factory=dict)
    words: Sequence[tuple[int, int]] | None = None
    group_column: str | None = None
    answers: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    notices: Sequence[Notice] = ()

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, row: int) -> str:
        """Where a row is in the source, such as "line 5"."""
        return f"{self.unit} {self.numbers[row]}"

    def where(self, row: int) -> str:
        """A row's place and its source, such as "line 5 of a.csv"."""
        return f"{self.place(row)} of {self.name}"

    def cell_name(self, column: str, row: int) -> str:
        """A cell in a message, such as '"age" in line 5 of a.csv'."""
        return f'"{shown(column)}" in {self.where(row)}'

    def cited(self, column: str, row: int) -> str:
        """A cell and its text in a message, such as '"age" is "x" in line 5 of a.csv'."""
        return f'"{shown(column)}" is "{shown(self.texts(column)[row])}" in {self.where(row)}'

    def values(self, column: int) -> list[object]:
        cells = self.cells[column]
        return list(cells() if callable(cells) else cells)

    def cells_of(self, column: str) -> list[object]:
        """The `values` of the column that has exactly this name."""
        return self.values(self.columns.index(column))

    def by_name(self) -> dict[str, list[Any]]:
        return {name: self.values(at) for at, name in enumerate(self.columns)}

    def with_cells(self, column: str, cells: Sequence[object]) -> "Table":
        """The table with other cells in a column, which is added if it is new."""
        if column not in self.columns:
            return replace(self, columns=[*self.columns, column], cells=[*self.cells, cells])
        changed = list(self.cells)
        changed[self.columns.index(column)] = cells
        return replace(self, cells=changed)

    def noting(self, note: str) -> "Table":
        """The table with one more sentence that tells the user how it was read."""
        return replace(self, notes=[*self.notes, note])

    def expanded(
        self, made: dict[str, Any], others: dict[str, Any], rows: Iterable[int]
    ) -> "Table":
        """A table with several rows for each row of this one.

        Args:
            made: New columns, which replace any of the `others` with the same name.
            others: The old columns, with a cell for each new row.
            rows: For each new row, the index of the row that it came from.
        """
        taken = set(map(name_key, made))
        columns = made | {key: each for key, each in others.items() if name_key(key) not in taken}
        numbers = [self.numbers[row] for row in rows]
        return replace(self, columns=list(columns), cells=list(columns.values()), numbers=numbers)

    def texts(self, column: str) -> list[str]:
        """A column's cells as text. A missing cell is ""."""
        texts = []
        checked = ""  # A sentence is repeated for each of its words, and is checked only once.
        for row, value in enumerate(self.cells_of(column)):
            text = as_text(value)
            if text is None:
                raise InputError(
                    f"{self.cell_name(column, row)} holds a {type(value).__name__}, and not one "
                    "text or label. Turn it into text, or choose another column."
                )
            if len(text) > CELL_LIMIT:
                raise too_long(self.cell_name(column, row))
            if text is not checked and _SURROGATE.search(text):
                raise InputError(
                    f"{self.cell_name(column, row)} holds half of a character (a lone surrogate). "
                    "Fix it."
                )
            checked = text
            texts.append(text)
        return texts


def from_rows(
    name: str, rows: Sequence[Mapping[str, object]], numbers: Sequence[int], unit: str = "row"
) -> Table:
    """A table with a column for each key that any of the rows has."""
    columns = list(dict.fromkeys(chain.from_iterable(rows)))
    cells = [partial(map, methodcaller("get", key), rows) for key in columns]
    return Table(name, columns, cells, numbers, unit)


def check_no_subset(name: str, subset: str | None) -> None:
    if subset is not None:
        raise InputError(f"{name} holds only one table. Leave out --data.subset.")


def too_long(where: str) -> InputError:
    return InputError(
        f"{where} is longer than {CELL_LIMIT:,} characters, the limit for a cell. Shorten it, or "
        "close the quote that is left open there."
    )


def too_deep(name: str) -> InputError:
    return InputError(
        f"{name} is nested more than {NESTING_LIMIT} levels deep, which is the limit. "
        "Save it with one flat object per row."
    )


def as_text(value: object) -> str | None:
    """A cell's text as its author sees it. None if it is not one value, such as a list or image."""
    if isinstance(value, str):
        return str(value)
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # A NumPy or torch scalar.
        value = value.item()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
        return ""
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return str(int(value) if value.is_integer() else value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return None
    single = numbers.Number | datetime.date | datetime.time | datetime.timedelta
    return str(value) if isinstance(value, single) else None


def array_as_list(cell: Any) -> Any:
    """A tuple or an array as a list. Any other cell is returned as it is."""
    return list(cell) if isinstance(cell, tuple) or getattr(cell, "ndim", 0) > 0 else cell


def name_key(name: str) -> str:
    """A column's name as it is compared: the same for `Gold label ` and `gold_label`."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\-\ufeff\u200b]+", "_", plain).strip("_")


def is_place(name: str) -> bool:
    """Whether a name may be a column's position, counted from 1, in a file without a header."""
    return re.fullmatch("[0-9]{1,2}", name) is not None
