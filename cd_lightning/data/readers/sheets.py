"""Reads Excel workbooks, through openpyxl."""

import re
import warnings
import zipfile
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from cd_lightning.config.errors import InputError, described
from cd_lightning.config.wording import listed, shown, size_in_words
from cd_lightning.data.readers.grid import HEADER_SEARCH, Row, find_header, is_blank, to_table
from cd_lightning.data.table import ReaderHints, Table

UNPACKED_LIMIT = 10**9  # Bytes. A million rows of 500 characters take about that.


def read(path: Path, name: str, hints: ReaderHints) -> Table:
    """Reads the sheet that `hints.subset` names, or else the only one with an expected column."""
    sheets = _sheets(path, name)
    filled = {}  # The first filled rows of each sheet that has any.
    for title, rows in sheets.items():
        if first := list(islice(filter(_is_filled, rows), HEADER_SEARCH)):
            filled[title] = first
    if not filled:
        raise InputError(f"{name} is empty. It needs a row for each text.")
    headers = {title: find_header(first, hints.names) for title, first in filled.items()}
    titles = [title for title in filled if headers[title].known_names] or list(filled)
    if hints.subset is not None:
        titles = [title for title in filled if title.casefold() == hints.subset.casefold()]
    if len(titles) != 1:
        fault = "several sheets" if titles else f'no filled sheet "{hints.subset}"'
        raise InputError(f"{name} has {fault}. Pass --data.subset, one of: {listed(filled)}.")
    (title,) = titles
    start = headers[title].number
    above = [number for number, _ in filled[title] if number < start]
    table = to_table(name, sheets[title][start - 1 :], above, "row", headers[title].is_data)
    if len(filled) == 1:
        return table
    note = f'The rows are those of the sheet "{shown(title)}". The other sheets were not read.'
    return table.noting(note)


def _is_filled(row: Row) -> bool:
    return not all(map(is_blank, row[1]))


def _sheets(path: Path, name: str) -> dict[str, list[Row]]:
    import openpyxl  # Slow to import.

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(part.file_size for part in archive.infolist())
        if unpacked > UNPACKED_LIMIT:
            raise InputError(
                f"{name} unpacks to {size_in_words(unpacked)}, and the limit for a workbook is "
                f"{size_in_words(UNPACKED_LIMIT)}. Save the sheet as CSV."
            )
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They concern styles and extensions, and not data.
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                return {sheet.title: _rows(sheet) for sheet in book.worksheets}
    except InputError:
        raise
    except Exception as error:  # A damaged file fails in every possible way.
        raise InputError(
            f"{name} is not an xlsx workbook, or is damaged: {described(error)}. "
            "Save it again as xlsx or CSV. If it is an archive, unpack it."
        ) from error


def _rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # Some programs state too few rows, and the rest would be lost.
    return [(number, list(map(_value, row))) for number, row in enumerate(sheet.iter_rows(), 1)]


def _value(cell: Any) -> object:
    """A cell's value as the sheet shows it."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        if cell.data_type == "e":  # A formula's error, such as #N/A.
            return None
        # Excel spells out a control character, as in _x000D_.
        plain = re.sub("_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        return re.sub("\r\n?", "\n", plain)
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format or ""):
        return f"{value:0{len(cell.number_format)}}"  # The format 000 shows 7 as 007.
    return value
