"""Reads CSV and TSV files, delimited by commas, semicolons, tabs or bars."""

import csv
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.data.readers.grid import HEADER_SEARCH, Header, find_header, is_blank, to_table
from cd_lightning.data.table import CELL_LIMIT, Table, too_long

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x00"  # For a single column, whose commas are text.
_SNIFFED_CHARACTERS = 100_000  # Of each line. This is within csv's default limit for a cell.
# A filled line, which goes on past any line ends inside a cell that quotes enclose.
_LINE = re.compile(r'^(?=.*\S)(?:(?<![^\n,;\t|]) ?"(?:[^"]|"")*+"(?![^\n,;\t|])|.)++', re.MULTILINE)
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    """How a file is delimited, and where its header is.

    Attributes:
        spaced: Whether a space follows each delimiter, which would hide an opening quote.
        title: The numbers of the filled lines above the header.
    """

    delimiter: str
    header: Header
    spaced: bool
    title: list[int]

    @property
    def is_certain(self) -> bool:
        """Whether the file is clearly a table with a header, even if its suffix does not say so."""
        known = self.header.known_names
        return known >= 2 or (known == 1 and not self.title and not self.header.recurs)


def find_layout(text: str, names: Collection[str], usual: str) -> Layout:
    """The layout whose delimiter gives the best header. On a tie the `usual` delimiter wins.

    `names` are the columns that the header is expected to have.
    """
    first_lines = {}
    for line in islice(_LINE.finditer(text), HEADER_SEARCH):
        number = text.count("\n", 0, line.start()) + 1
        first_lines[number] = line[0][:_SNIFFED_CHARACTERS].replace("\n", " ")
    delimiters = dict.fromkeys(usual + _DELIMITERS)
    layouts = [_layout_with(delimiter, first_lines, names) for delimiter in delimiters]
    return max(layouts, key=_plausibility)


def _layout_with(delimiter: str, lines: dict[int, str], names: Collection[str]) -> Layout:
    """A file's layout if it has this delimiter. Each line is parsed alone, whatever its quotes."""
    rows = [
        (number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in lines.items()
    ]
    header = find_header(rows, names)
    title = [number for number, cells in rows if number < header.number and any(cells)]
    header_line = lines[header.number]
    spaced = f"{delimiter} " in header_line
    is_one_column = header.width == 1 and delimiter not in header_line
    return Layout(_NO_DELIMITER if is_one_column else delimiter, header, spaced, title)


def _plausibility(layout: Layout) -> tuple[int, bool, int, bool, bool]:
    return (
        layout.header.known_names,
        layout.delimiter != _NO_DELIMITER,
        layout.header.same_width_rows,
        # Every text may happen to have as many commas, but then a space follows each comma.
        layout.header.is_data and not layout.spaced,
        layout.header.width > 1,
    )


def read(text: str, name: str, layout: Layout) -> Table:
    lines = [f"{line}\n" for line in text.split("\n")]
    notes = []
    try:
        rows = _rows(lines, name, layout)
        _check_quotes(rows, lines, name, layout.delimiter)
    except QuoteError:
        # Many TSV files use no quoting, so their quotes belong to the text.
        if layout.delimiter not in ("\t", _NO_DELIMITER):
            raise
        rows = _rows(lines, name, layout, quoting=csv.QUOTE_NONE)
        if any(len(cells) < layout.header.width and any(cells) for _, cells in rows):
            raise
        notes.append("Quotes were read as part of the text, since they do not enclose cells.")
    header = layout.header
    for number, cells in rows:
        if not all(map(is_blank, cells[header.width :])):
            header_has = f"the header in line {header.number} has"
            norm = "most lines have" if header.is_data else header_has
            raise InputError(
                f"Line {number} of {name} has {len(cells)} cells, but {norm} {header.width}. Put "
                f"quotes around a text that holds {layout.delimiter!r}, or name every column in "
                "the header."
            )
    table = to_table(name, rows, layout.title, "line", header.is_data)
    return replace(table, notes=[*notes, *table.notes])


class QuoteError(InputError):
    """Quotes that do not enclose whole cells."""


def _open_quote_error(number: int, name: str) -> QuoteError:
    return QuoteError(
        f"A quote in line {number} of {name} is not closed where its cell ends. Put quotes "
        'around the whole cell, and double those inside it: "He said ""no""".'
    )


def _rows(lines: Sequence[str], name: str, layout: Layout, **options: Any) -> list[_Row]:
    """The rows from the header on, each with the number of its first line."""
    above = layout.header.number - 1
    reader = csv.reader(
        lines[above:],
        delimiter=layout.delimiter,
        skipinitialspace=layout.spaced,
        strict=True,
        **options,
    )
    rows = []
    number = above + 1
    limit_before = csv.field_size_limit(CELL_LIMIT)
    try:
        for cells in reader:
            rows.append((number, cells))
            number = above + reader.line_num + 1
    except csv.Error as error:
        row_lines = lines[number - 1 : above + reader.line_num]
        if sum(map(len, row_lines)) > CELL_LIMIT:
            raise too_long(f"A cell in line {number} of {name}") from error
        raise _open_quote_error(number, name) from error
    finally:
        csv.field_size_limit(limit_before)
    return rows


def _check_quotes(rows: Sequence[_Row], lines: Sequence[str], name: str, delimiter: str) -> None:
    """Refuses a row of several lines if each of its lines looks like a row of its own.

    Two stray quotes are valid CSV, and would silently make one text of the rows between them.
    """
    width = len(rows[0][1])
    if width == 1:
        return
    full_rows = [cells for _, cells in rows[1:] if len(cells) == width]
    first_values = {cells[0] for cells in full_rows} - {""}
    last_values = {cells[-1] for cells in full_rows} - {""}
    for number, cells in rows[1:]:
        breaks = sum(cell.count("\n") for cell in cells)
        if not breaks:
            continue
        parts = [line.rstrip("\n").split(delimiter) for line in lines[number - 1 : number + breaks]]
        begin_like_rows = all(len(part) >= width and part[0] in first_values for part in parts)
        end_like_rows = all(len(part) >= width and part[-1] in last_values for part in parts)
        are_tsv_rows = delimiter == "\t" and all(len(part) == width for part in parts)
        if begin_like_rows or end_like_rows or are_tsv_rows:
            raise _open_quote_error(number, name)
