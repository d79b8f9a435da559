"""Named columns, whatever they were read from, and their cells as text."""

import datetime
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
    """An object that was read from JSON. Its nulls are meant, where Arrow's may be fillers."""


@dataclass(frozen=True)
class ReaderHints:
    """What a reader is told beside its source.

    Attributes:
        names: The columns that a header is known by.
        classes: For `predict`, the labels that may begin the lines of a plain text file.
        label_column: The label's name or place, if it was given.
    """

    names: Collection[str] = ()
    encoding: str | None = None
    subset: str | None = None
    classes: Sequence[str] | None = None
    label_column: str | None = None


@dataclass(frozen=True)
class Column:
    """A column that is built only if it is used, since many sparse ones would fill a square."""

    rows: Sequence[Any]
    cell_of: Callable[[Any], object]

    def __iter__(self) -> Iterator[object]:
        return map(self.cell_of, self.rows)


@dataclass(frozen=True)
class Table:
    """The rows of a source.

    Attributes:
        cells: By column, a list, a `Column` or an Arrow array.
        numbers: Each row's number as the user's editor shows it, in `unit`s.
        padded: Whether the format is one in which spaces around a cell are an accident.
        has_header: Without one, columns are named by their roles or places.
        skipped: By reason, the numbers of what held no row.
        orders: For a column whose labels the source itself numbers, their names in that order.
        words: Where a row is a word, the characters that it has in its sentence.
        group_column: Where a source's row became several, the column that ties them together.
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
    notes: Sequence[str] = ()
    notices: Sequence[Notice] = ()

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, row: int) -> str:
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
        """A table with several rows for each of this one's. `rows` has each new row's old one.

        Of its columns, those that were `made` displace `others` of the same name.
        """
        taken = set(map(name_key, made))
        columns = made | {
            name: each for name, each in others.items() if name_key(name) not in taken
        }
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
            if text is not None and (is_repeat or _is_sound(text)):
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


def _is_sound(text: str) -> bool:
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
    """A cell as its author sees it. None if it is no single value, such as a list or an image."""
    if isinstance(value, str):
        return str(value)
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # Of numpy or torch.
        value = value.item()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
        return ""
    if isinstance(value, float):
        return "" if value != value else str(int(value) if value.is_integer() else value)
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
    """Whether a column's name may be its place in a file without a header, counted from 1."""
    return re.fullmatch("[0-9]{1,2}", name) is not None
