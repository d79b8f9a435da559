"""Reads columns of numbers as people write them, for regression."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.examples import Example
from cd_lightning.data.labels import MISSING
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import label_key

LARGEST = 1e30  # Exported weights are float32.
_FEWEST_SUMMED = 10  # Among fewer rows, one may be the sum of the others by chance.
_UNIT = re.compile(r"^[$€£¥] ?| ?[$€£¥%°]$")
# By decimal mark. Thousands may be set apart by the other mark, a space or an apostrophe.
_STYLES = {
    mark: re.compile(
        rf"[+-]?([1-9][0-9]{{0,2}}([{other} '’][0-9]{{3}})+|[0-9]+|(?=[{mark}][0-9]))"  # noqa: RUF001
        rf"([{mark}][0-9]*)?(e[+-]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


def read_targets(
    row_log: RowLog, rows: list[Example], settings: DataSettings, trained_on: Sequence[str] | None
) -> tuple[list[Example], list[str]]:
    """The rows that have a number in every target's column. There are no classes, and no strata."""
    ids = [row.id for row in rows]
    columns = [_numbers(row_log, name, ids) for name in settings.label_columns]
    whole = [row for row in rows if all(row.id in column for column in columns)]
    row_log.leave_out("without a number as the label", set(ids) - {row.id for row in whole})
    totals = {row for column in columns for row in _totals(column)} & {row.id for row in whole}
    row_log.leave_out("with the total of the other rows as the label", totals)
    whole = [row for row in whole if row.id not in totals]
    for name, column in zip(settings.label_columns, columns, strict=True):
        if trained_on is None and len({column[row.id] for row in whole}) == 1:
            raise InputError(
                f'The column "{shown(name)}" of {row_log.table.name} has the same number in every '
                "row, so there is nothing to predict. Pass another --data.label_column."
            )
    return [replace(r, label=tuple(each[r.id] for each in columns), bin=0) for r in whole], []


def _numbers(row_log: RowLog, column: str, ids: Sequence[int]) -> dict[int, float]:
    """By row, the number in a column, where it has one."""
    table, every = row_log.table, row_log.table.texts(column)
    cells = {row: _plain(every[row]) for row in ids if label_key(every[row]) not in MISSING}

    def cell_in(row: int) -> str:
        return f'"{shown(column)}" is "{shown(every[row])}" in {table.place(row)} of {table.name}'

    units = {match[0].strip() for cell in cells.values() if (match := _UNIT.search(cell))}
    if len(units) == 1 and all(_UNIT.search(cell) for cell in cells.values()):
        cells = {row: _UNIT.sub("", cell) for row, cell in cells.items()}
        row_log.notes.append(f'The {units.pop()} in "{shown(column)}" was dropped.')
    with_point, with_comma = (_read(cells, mark) for mark in ".,")
    only_point, only_comma = with_point.keys() - with_comma, with_comma.keys() - with_point
    if only_point and only_comma:
        raise InputError(
            f"{cell_in(min(only_comma))}, but {table.place(min(only_point))} has a decimal point. "
            "Write all numbers one way."
        )
    found = with_comma if only_comma else with_point
    # No cell tells the decimal mark, so 1,234 and 1.234 may each be two numbers.
    unclear = [] if only_point or only_comma else [r for r in found if found[r] != with_comma[r]]
    if doubt := [row for row in unclear if "," in cells[row]]:
        raise InputError(
            f"{cell_in(doubt[0])}, where the comma may mark thousands or decimals. Write the "
            "numbers without a mark for thousands, and with a decimal point."
        )
    if unclear and table.padded and len(unclear) < len(found):
        message = f"{cell_in(unclear[0])}. The point was read as a decimal point, not thousands."
        row_log.notices.append(Notice("decimal_point", message))
    if len(found) <= len(cells) / 2:
        odd = next((row for row in ids if row not in found), ids[0])
        raise InputError(
            f"{cell_in(odd)}, and most of its cells are no numbers. Pass another "
            "--data.label_column, or leave out --data.task regression."
        )
    if huge := [row for row, value in found.items() if not abs(value) < LARGEST]:
        raise InputError(f"{cell_in(huge[0])}, past the limit of {LARGEST:g}. Take logarithms.")
    return found


def _totals(column: Mapping[int, float]) -> Iterator[int]:
    """The first or last row, if it sums up the others. As an outlier it would decide R² alone."""
    if len(column) <= _FEWEST_SUMMED:
        return
    for row in (min(column), max(column)):
        others = [value for other, value in column.items() if other != row]
        stands_out = abs(column[row]) > max(map(abs, others))
        # A spreadsheet sums the numbers before it rounds them.
        if stands_out and math.isclose(column[row], math.fsum(others), rel_tol=1e-3):
            yield row


def _plain(cell: str) -> str:
    """With ordinary digits and signs. An accountant's (5) and 5- are both -5."""
    plain = unicodedata.normalize("NFKC", cell).strip().lower().replace("−", "-")
    plain = re.sub(r"^\((.*)\)$|^(.*[0-9])-$", r"-\1\2", plain)
    return re.sub(r"^-([$€£¥])", r"\1-", plain)


def _read(cells: Mapping[int, str], mark: str) -> dict[int, float]:
    """The cells that are numbers if this is the decimal mark."""
    return {
        row: float(re.sub(rf"[^0-9e+{mark}-]", "", cell).replace(mark, "."))
        for row, cell in cells.items()
        if _STYLES[mark].fullmatch(cell)
    }
