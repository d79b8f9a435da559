"""CSV and TSV, with commas, semicolons, tabs or bars."""

import csv
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.data.readers.grid import HEADER_SEARCH, Header, find_header, is_blank, to_table
from cd_lightning.data.table import CELL_LIMIT, Table, too_long

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x00"  # For a single column, whose commas are text.
_SNIFFED = 100_000  # Characters of a line, which is within csv's own limit for a cell.
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    """How a file is delimited, and where its header is.

    `spaced` files have a space after each delimiter, which would hide an opening quote.
    """

    delimiter: str
    header: Header
    spaced: bool
    title: list[int]

    @property
    def is_certain(self) -> bool:
        """Whether the file has a header, even if its suffix does not say so."""
        known = self.header.known
        return known >= 2 or (known == 1 and not self.title and not self.header.recurs)


def find_layout(text: str, names: Collection[str], usual: str) -> Layout:
    """The delimiter that gives the best header. Each line is read alone, whatever its quotes."""
    filled = (each for each in enumerate(text.split("\n"), 1) if each[1].strip())
    first = {number: line[:_SNIFFED] for number, line in islice(filled, HEADER_SEARCH)}

    def layout(delimiter: str) -> Layout:
        rows = [
            (number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            for number, line in first.items()
        ]
        header = find_header(rows, names)
        opened = [n for n, line in first.items() if n < header.number and line.count('"') % 2]
        if header.is_data and opened:  # The first row has a cell of several lines.
            header = replace(header, number=opened[0])
        above = [number for number, cells in rows if number < header.number and any(cells)]
        line = first[header.number]
        single = header.width == 1 and delimiter not in line
        return Layout(
            _NO_DELIMITER if single else delimiter, header, f"{delimiter} " in line, above
        )

    return max(
        map(layout, dict.fromkeys(usual + _DELIMITERS)),
        key=lambda each: (
            each.header.known,
            each.delimiter != _NO_DELIMITER,
            each.header.alike,
            # Where every text has as many commas, a space follows each.
            each.header.is_data and not each.spaced,
        ),
    )


def read(text: str, name: str, layout: Layout) -> Table:
    lines = [f"{line}\n" for line in text.split("\n")]
    notes = []
    try:
        rows = _rows(lines, name, layout)
        _check_quotes(rows, lines, name, layout.delimiter)
    except QuoteError:
        # Many TSV files know no quoting: their quotes are the text's own.
        if layout.delimiter not in ("\t", _NO_DELIMITER):
            raise
        rows = _rows(lines, name, layout, quoting=csv.QUOTE_NONE)
        if any(len(cells) < layout.header.width and any(cells) for _, cells in rows):
            raise
        notes.append("Quotes were read as part of the text, since they do not enclose cells.")
    for number, cells in rows:
        if not all(map(is_blank, cells[layout.header.width :])):
            usual = f"the header in line {layout.header.number} has"
            raise InputError(
                f"Line {number} of {name} has {len(cells)} cells, but "
                f"{'most lines have' if layout.header.is_data else usual} {layout.header.width}. "
                f"Put quotes around a text that "
                f"holds {layout.delimiter!r}, or name every column in the header."
            )
    table = to_table(name, rows, layout.title, "line", layout.header.is_data)
    return replace(table, notes=[*notes, *table.notes])


class QuoteError(InputError):
    """Quotes that do not enclose whole cells."""


def _open_quote(number: int, name: str) -> QuoteError:
    return QuoteError(
        f"A quote in line {number} of {name} is not closed where its cell ends. Put quotes "
        'around the whole cell, and double those inside it: "He said ""no""".'
    )


def _rows(lines: Sequence[str], name: str, layout: Layout, **options: Any) -> list[_Row]:
    """From the header on, each with the number of its first line."""
    above = layout.header.number - 1
    reader = csv.reader(
        lines[above:],
        delimiter=layout.delimiter,
        skipinitialspace=layout.spaced,
        strict=True,
        **options,
    )
    rows, number = [], above + 1
    try:
        with _cell_limit():
            for cells in reader:
                rows.append((number, cells))
                number = above + reader.line_num + 1
    except csv.Error as error:
        if sum(map(len, lines[number - 1 : above + reader.line_num])) > CELL_LIMIT:
            raise too_long(f"A cell in line {number} of {name}") from error
        raise _open_quote(number, name) from error
    return rows


def _check_quotes(rows: Sequence[_Row], lines: Sequence[str], name: str, delimiter: str) -> None:
    """Refuses two stray quotes, which are valid CSV, and make one text of the rows between them."""
    width = len(rows[0][1])
    whole = [cells for _, cells in rows[1:] if len(cells) == width]
    others = [{cells[at] for cells in whole} - {""} for at in (0, -1)]
    for number, cells in rows[1:]:
        if not (breaks := sum(cell.count("\n") for cell in cells)) or width == 1:
            continue
        parts = [line.rstrip("\n").split(delimiter) for line in lines[number - 1 : number + breaks]]
        ends = (
            all(len(part) >= width and part[at] in values for part in parts)
            for at, values in zip((0, -1), others, strict=True)
        )
        if any(ends) or (delimiter == "\t" and all(len(part) == width for part in parts)):
            raise _open_quote(number, name)


@contextmanager
def _cell_limit() -> Iterator[None]:
    before = csv.field_size_limit(CELL_LIMIT)
    try:
        yield
    finally:
        csv.field_size_limit(before)
