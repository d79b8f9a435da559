"""Code shared by CSV files and spreadsheets: finding the header, and skipping titles and blanks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from cd_lightning.data.readers.headerless import with_roles
from cd_lightning.data.spellings import as_number
from cd_lightning.data.table import Column, Table, as_text, is_place, name_key

HEADER_SEARCH = 50  # The header is sought among this many rows, not counting blank ones.
Row = tuple[int, Sequence[object]]
"""A line's or row's number, and its cells."""


@dataclass(frozen=True)
class Header:
    """The row that names the columns, or the first row of a file that has no header.

    Attributes:
        known_names: How many of the expected column names it has.
        same_width_rows: How many rows have its width.
        recurs: Whether such a name stands in other rows too, and so may be a label, like
            "question".
        is_data: Whether the file has no header, so that this row is an example.
    """

    number: int
    width: int
    known_names: int
    same_width_rows: int
    recurs: bool
    is_data: bool = False


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def find_header(rows: Sequence[Row], names: Collection[str]) -> Header:
    """The first row that has the most of the column `names`, or else the first of a usual width."""
    wanted = {name_key(name) for name in names if not is_place(name)}
    texts = [[as_text(cell) or "" for cell in cells] for _, cells in rows]
    keys = [set(map(name_key, cells)) for cells in texts]
    widths = [_width(cells) for _, cells in rows]
    rows_of_width = Counter(widths)

    def plausibility(row: int) -> tuple[int, bool]:
        return len(keys[row] & wanted), rows_of_width[widths[row]] > 1

    best = max(range(len(rows)), key=plausibility)
    known = keys[best] & wanted
    recurs = any(known & each for each in keys if each != keys[best])
    first_wide = next((row for row, width in enumerate(widths) if width > 1), best)
    is_doubtful = not known or (len(known) == 1 and (recurs or best > first_wide))
    if is_doubtful and _first_row_is_data(texts[first_wide:]):
        width, count = Counter(map(len, texts[first_wide:])).most_common(1)[0]
        return Header(rows[first_wide][0], width, 0, count, recurs, is_data=True)
    return Header(rows[best][0], widths[best], len(known), rows_of_width[widths[best]], recurs)


def _first_row_is_data(rows: list[list[str]]) -> bool:
    """Whether a cell of the first row recurs below it, or is a number above only numbers."""
    first, *others = ([cell.strip() for cell in cells] for cells in rows)
    # pandas numbers columns that have no names, and leaves the cell above its index blank.
    named_columns = len(first) if first[0] else len(first) - 1
    pandas_names = [str(number) for number in range(named_columns)]
    if len(first) == 1 or [cell for cell in first if cell] == pandas_names:
        return False
    others = [cells for cells in others if cells != first]
    for at, cell in enumerate(first):
        below = [cells[at] for cells in others if at < len(cells) and cells[at]]
        are_numbers = all(as_number(each) is not None for each in (cell, *below))
        if cell and below and (cell in below or are_numbers):
            return True
    return False


def to_table(
    name: str, rows: Iterable[Row], title: Sequence[int], unit: str, is_data: bool
) -> Table:
    """Makes a table of `rows`, whose first is the header unless it `is_data`.

    `title` has the numbers of the filled rows above the header, which are reported as skipped.
    """
    body = list(rows)
    widest = max(_width(cells) for _, cells in body)
    header = ["?"] * widest if is_data else body.pop(0)[1]
    while body and not _width(body[-1][1]):
        body.pop()
    columns = [(as_text(cell) or "").strip() for cell in header[: _width(header)]]
    skipped: defaultdict[str, list[int]] = defaultdict(list)
    if title:
        skipped["above the header"] = list(title)
    kept = []
    for number, cells in body:
        width = _width(cells)
        if not width:
            skipped["blank"].append(number)
        elif [str(cell or "").strip("\ufeff ") for cell in cells[:width]] == columns:
            skipped["the header again"].append(number)
        else:
            kept.append((number, cells))

    def column(at: int) -> Column:
        return Column(kept, lambda row: row[1][at] if at < len(row[1]) else None)

    table = Table(
        name,
        columns,
        list(map(column, range(len(columns)))),
        [number for number, _ in kept],
        unit,
        padded=True,
        skipped=dict(skipped),
    )
    return with_roles(table) if is_data else table


def _width(cells: Sequence[object]) -> int:
    """The number of cells up to the last one that is not blank."""
    return next((at for at in range(len(cells), 0, -1) if not is_blank(cells[at - 1])), 0)
