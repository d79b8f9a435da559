"""`Table`, the named columns that every reader gives, and the conversion of cells to text."""

import datetime
import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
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
class Column:
    """A column whose cells are computed from the rows only when it is read.

    Building many sparse columns at once would take memory for rows × columns cells.
    """

    rows: Sequence[Any]
    cell_of: Callable[[Any], object]

    def __iter__(self) -> Iterator[object]:
        return map(self.cell_of, self.rows)


@dataclass(frozen=True)
class Table:
    """The rows of a source, stored by column.

    Attributes:
        cells: Each column's cells, as a list, a `Column` or an Arrow array.
        numbers: Each row's number as the user's editor shows it.
        unit: What those numbers count: "row" or "line".
        padded: Whether spaces around a cell are an accident in this format, as in CSV.
        has_header: Without a header, columns are named by their roles or positions.
        skipped: The numbers of the lines or rows that held no data, by reason.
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

    def values(self, column: int) -> list[object]:
        cells = self.cells[column]
        return list(cells.to_pylist() if hasattr(cells, "to_pylist") else cells)

    def cells_of(self, column: str) -> list[object]:
        """The `values` of the column that has exactly this name."""
        return self.values(self.columns.index(column))

    def expanded(
        self, made: dict[str, Any], others: dict[str, Any], rows: Sequence[int], note: str
    ) -> "Table":
        """A table with several rows for each row of this one.

        Args:
            made: New columns, which replace any of the `others` with the same name.
            others: The old columns, with a cell for each new row.
            rows: For each new row, the index of the row that it came from.
            note: Tells the user what was done.
        """
        taken = set(map(name_key, made))
        kept = {name: each for name, each in others.items() if name_key(name) not in taken}
        columns = made | kept
        return replace(
            self,
            columns=list(columns),
            cells=list(columns.values()),
            numbers=[self.numbers[row] for row in rows],
            notes=[*self.notes, note],
        )

    def texts(self, column: str) -> list[str]:
        """A column's cells as text. A missing cell is ""."""
        texts: list[str] = []
        for row, value in enumerate(self.cells_of(column)):
            text = as_text(value)
            # A sentence is repeated for each of its words, and is checked only once.
            is_repeat = bool(texts) and text is texts[-1]
            if text is not None and (is_repeat or _is_valid_text(text)):
                texts.append(text)
                continue
            where = f'"{shown(column)}" in {self.place(row)} of {self.name}'
            if text is None:
                raise InputError(
                    f"{where} holds a {type(value).__name__}, and not one text or label. "
                    "Turn it into text, or choose another column."
                )
            if len(text) > CELL_LIMIT:
                raise too_long(where)
            raise InputError(f"{where} holds half of a character (a lone surrogate). Mend it.")
        return texts


def _is_valid_text(text: str) -> bool:
    return len(text) <= CELL_LIMIT and not _SURROGATE.search(text)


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
    single = numbers.Number | Decimal | datetime.date | datetime.time | datetime.timedelta
    return str(value) if isinstance(value, single) else None


def name_key(name: str) -> str:
    """A column's name as it is compared: the same for `Gold label ` and `gold_label`."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\-\ufeff\u200b]+", "_", plain).strip("_")


def is_place(name: str) -> bool:
    """Whether a name may be a column's position, counted from 1, in a file without a header."""
    return re.fullmatch("[0-9]{1,2}", name) is not None
