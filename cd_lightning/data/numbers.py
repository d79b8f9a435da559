"""Reads columns of numbers as people write them: regression targets, and baseline scores."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from numbers import Real

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE, DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.examples import Example
from cd_lightning.data.labels import MISSING
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import Table

LARGEST = 1e30  # Exported weights are float32.
_FEWEST_SUMMED = 10  # Among fewer rows, one may be the sum of the others by chance.
_PLACEHOLDER = re.compile(r"-1|-10{2,}|-?99+(\.9+)?")
_UNIT = re.compile(r"^[$€£¥] ?| ?[$€£¥%°]$")
# A pattern for each decimal mark. The other mark, a space or an apostrophe may separate thousands.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?([1-9][0-9]{{0,2}}([{other} '’][0-9]{{3}})+|[0-9]+|(?=[{mark}][0-9]))"  # noqa: RUF001
        rf"([{mark}][0-9]*)?(e[+-]?[0-9]+)?"
    )
    for mark, other in [(".", ","), (",", ".")]
}
_TRUTHS = {"false": "0", "true": "1"}


def read_targets(
    row_log: RowLog, rows: list[Example], settings: DataSettings, trained_on: Sequence[str] | None
) -> tuple[list[Example], list[str]]:
    """The rows that have a number in every target's column, and an empty list of classes.

    A row's label is a tuple with a number for each target. All rows are in one stratum.
    """
    ids = [row.id for row in rows]
    mark = settings.decimal_mark
    names = settings.label_columns
    columns = [_column_numbers(row_log, name, ids, mark, settings.missing_value) for name in names]
    complete = set(ids).intersection(*columns)
    row_log.leave_out("without a number as the label", set(ids) - complete)
    totals = complete & {row for column in columns for row in _total_rows(column)}
    row_log.leave_out("with the total of the other rows as the label", totals)
    complete -= totals
    for name, column in zip(names, columns, strict=True):
        if trained_on is None and len({column[row] for row in complete}) == 1:
            raise InputError(
                f'The column "{shown(name)}" of {row_log.table.name} has the same number in every '
                "row, so there is nothing to predict. Pass another --data.label_column."
            )
    labelled = []
    for row in rows:
        if row.id in complete:
            targets = tuple(column[row.id] for column in columns)
            labelled.append(replace(row, label=targets, bin=0))
    return labelled, []


def _column_numbers(
    row_log: RowLog, name: str, ids: Sequence[int], mark: str | None, missing: str | None
) -> dict[int, float]:
    """A column's numbers by row id, less those that are `missing`. `mark` is the decimal mark."""
    table = row_log.table
    cells = table.texts(name)
    values = table.cells_of(name)
    filled = [row for row in ids if label_key(cells[row]) not in MISSING]
    # Cells that a workbook or a DataFrame stores as numbers need no guess at the decimal mark.
    native = {row: float(values[row]) for row in filled if _is_number(values[row])}  # type: ignore[arg-type]
    written = {row: _normalized(cells[row]) for row in filled if row not in native}
    unit_matches = [_UNIT.search(cell) for cell in written.values()]
    units = {match[0].strip() for match in unit_matches if match}
    if len(units) == 1 and not native and all(unit_matches):
        written = {row: _UNIT.sub("", cell) for row, cell in written.items()}
        row_log.notes.append(f'The {units.pop()} in "{shown(name)}" was dropped.')
    found = native | _by_decimal_mark(written, table, name, mark)
    if len(found) <= len(filled) / 2:
        odd = next((row for row in ids if row not in found), ids[0])
        raise InputError(
            f"{table.cited(name, odd)}, and most of its cells are no numbers. Pass another "
            "--data.label_column, or leave out --data.task regression."
        )
    if huge := [row for row, value in found.items() if not abs(value) < LARGEST]:
        raise InputError(
            f"{table.cited(name, huge[0])}, past the limit of {LARGEST:g}. Take logarithms."
        )
    if missing is None:
        _check_no_placeholder(found, table, name)
    elif missing not in NONE:
        return {row: each for row, each in found.items() if each != float(missing)}
    return found


def _is_number(value: object) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def _by_decimal_mark(
    cells: Mapping[int, str], table: Table, name: str, given: str | None
) -> dict[int, float]:
    """Parses the cells with the decimal mark that some cell proves, or else the `given` one."""
    with_point = _parsed_with_mark(cells, ".")
    with_comma = _parsed_with_mark(cells, ",")
    only_point = with_point.keys() - with_comma
    only_comma = with_comma.keys() - with_point
    if only_point and only_comma:
        raise InputError(
            f"{table.cited(name, min(only_comma))}, but {table.place(min(only_point))} has a "
            "decimal point. Write all numbers one way."
        )
    if only_point or only_comma:
        return with_comma if only_comma else with_point
    if given is not None:
        return with_comma if given == "," else with_point
    # No cell proves the decimal mark, so 1,234 and 1.234 can each be read in two ways.
    unclear = [row for row in with_point if with_point[row] != with_comma[row]]
    # In a format that programs write, a point is the decimal mark. It is also safe to assume if
    # all numbers are unclear, since a wrong guess then only scales them all by the same factor.
    is_point_sure = not table.padded or len(unclear) == len(with_point)
    for row in unclear:
        if "," in cells[row] or not is_point_sure:
            mark = "comma" if "," in cells[row] else "point"
            raise InputError(
                f"{table.cited(name, row)}, where the {mark} may mark thousands or decimals. Pass "
                "--data.decimal_mark . or --data.decimal_mark ,"
            )
    return with_point


def _check_no_placeholder(numbers: Mapping[int, float], table: Table, name: str) -> None:
    """Refuses a repeated number such as -100 or 9999 that stands apart from all others."""
    counts = Counter(numbers.values())
    ordered = sorted(counts)
    if len(ordered) < 3:
        return
    for value, *others in (ordered, ordered[::-1]):  # The smallest number, and then the largest.
        distance = abs(value - others[0])
        spread = abs(others[0] - others[-1])
        is_far = distance > spread / 2 and value != -1
        is_only_negative = value < 0 <= min(others) and len(others) > _FEWEST_SUMMED
        is_usual = bool(_PLACEHOLDER.fullmatch(f"{value:.12g}"))
        if counts[value] > 1 and is_usual and (is_far or is_only_negative):
            row = min(row for row in numbers if numbers[row] == value)
            raise InputError(
                f"{table.cited(name, row)}, and so in {counts[value]:,} rows, apart from all other "
                f"numbers. Pass --data.missing_value {value:.12g} if it stands for a missing one, "
                "or --data.missing_value none if it is a value."
            )


def _total_rows(column: Mapping[int, float]) -> Iterator[int]:
    """The id of the first or the last row, if its number is the sum of all others.

    Such a total is an outlier, and would decide R² alone.
    """
    if len(column) <= _FEWEST_SUMMED:
        return
    for row in (min(column), max(column)):
        others = [value for other, value in column.items() if other != row]
        stands_out = abs(column[row]) > max(map(abs, others))
        # A spreadsheet sums the numbers before it rounds them.
        if stands_out and math.isclose(column[row], math.fsum(others), rel_tol=1e-3):
            yield row


def _normalized(cell: str) -> str:
    """A cell with ordinary digits and signs. An accountant's (5) and 5- both become -5."""
    plain = unicodedata.normalize("NFKC", cell).strip().lower().replace("−", "-")
    plain = re.sub(r"^\((.*)\)$|^(.*[0-9])-$", r"-\1\2", plain)
    return re.sub(r"^-([$€£¥])", r"\1-", plain)


def _parsed_with_mark(cells: Mapping[int, str], mark: str) -> dict[int, float]:
    """The values of the cells that are valid numbers with this decimal mark."""
    numbers = {}
    for row, cell in cells.items():
        if _NUMBER_PATTERNS[mark].fullmatch(cell):
            without_separators = re.sub(rf"[^0-9e+{mark}-]", "", cell)
            numbers[row] = float(without_separators.replace(mark, "."))
    return numbers


def with_baseline_scores(table: Table, rows: Sequence[Example], column: str) -> list[Example]:
    """The rows with their scores. Each needs one, since the comparison is on the same rows."""
    cells = table.texts(column)
    texts = [label_key(cells[row.id]) for row in rows]
    # A spreadsheet writes decimal commas in much of the world. Thousands have three digits.
    commas = [text.partition(",")[2] for text in texts if "," in text]
    has_decimal_commas = not any("." in text for text in texts) and set(map(len, commas)) != {3}
    has_decimal_commas |= any(text.lstrip("+-").startswith("0,") for text in texts)
    scored = []
    for row, text in zip(rows, texts, strict=True):
        number = _plain_number(text.replace(",", ".") if has_decimal_commas else text)
        if not math.isfinite(number):
            raise InputError(
                f"{table.cited(column, row.id)}. --data.baseline_column needs a plain number in "
                "every row, such as -0.25. Fix that row, or remove it."
            )
        scored.append(replace(row, baseline=number))
    return scored


def _plain_number(text: str) -> float:
    try:
        return float(_TRUTHS.get(text, text))
    except ValueError:
        return math.nan
