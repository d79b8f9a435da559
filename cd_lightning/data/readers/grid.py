"""What CSV files and spreadsheets share: a title above the header, blank rows, ragged ends."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from cd_lightning.data.readers.headerless import with_roles
from cd_lightning.data.spellings import as_number
from cd_lightning.data.table import Column, Table, as_text, is_place, name_key

HEADER_SEARCH = 50  # The header is one of this many first rows that are not blank.
Row = tuple[int, Sequence[object]]
"""A line's or row's number, and its cells."""


@dataclass(frozen=True)
class Header:
    """The row that names the columns.

    `known` counts its cells that name a wanted column, and `alike` the rows of its width.

    If such a name `recurs` in other rows, it may be a label, like "question". Where a file
    has no header, this is its first row, and `is_data`.
    """

    number: int
    width: int
    known: int
    alike: int
    recurs: bool
    is_data: bool = False


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def find_header(rows: Sequence[Row], names: Collection[str]) -> Header:
    """The first row that names most of the wanted columns, or else the first of the usual width."""
    wanted = {name_key(name) for name in names if not is_place(name)}
    keys = [{name_key(as_text(cell) or "") for cell in cells} for _, cells in rows]
    widths = [_width(cells) for _, cells in rows]
    alike = Counter(widths)
    best = max(range(len(rows)), key=lambda row: (len(keys[row] & wanted), alike[widths[row]] > 1))
    known = keys[best] & wanted
    recurs = any(known & each for each in keys if each != keys[best])
    first = next((row for row, width in enumerate(widths) if width > 1), best)
    is_doubtful = not known or (len(known) == 1 and (recurs or best > first))
    if is_doubtful and _is_data([[as_text(c) or "" for c in cells] for _, cells in rows[first:]]):
        width, count = Counter(len(cells) for _, cells in rows[first:]).most_common(1)[0]
        return Header(rows[first][0], width, 0, count, recurs, is_data=True)
    return Header(rows[best][0], widths[best], len(known), alike[widths[best]], recurs)


def _is_data(rows: list[list[str]]) -> bool:
    """Whether the first row has a cell like those below it: the same, or a number among numbers."""
    first, *others = ([cell.strip() for cell in cells] for cells in rows)
    if [cell for cell in first if cell] == list(map(str, range(len(first) - (not first[0])))):
        return False  # pandas numbers columns that have no names.
    for at, cell in enumerate(first):
        below = [cells[at] for cells in others if cells != first and any(cells[at : at + 1])]
        are_numbers = all(as_number(each) is not None for each in (cell, *below))
        if cell and below and (cell in below or are_numbers) and len(first) > 1:
            return True
    return False


def to_table(
    name: str, rows: Iterable[Row], title: Sequence[int], unit: str, is_data: bool
) -> Table:
    """The table of `rows`, the first a header unless it `is_data`. `title` numbers those above."""
    body = list(rows)
    most = max(_width(cells) for _, cells in body)
    header = ["?"] * most if is_data else body.pop(0)[1]
    while body and not _width(body[-1][1]):
        body.pop()
    columns = [(as_text(cell) or "").strip() for cell in header[: _width(header)]]
    skipped: defaultdict[str, list[int]] = defaultdict(list)
    kept = []
    for number, cells in body:
        if not (width := _width(cells)):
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
        skipped=({"above the header": title} if title else {}) | skipped,
    )
    return with_roles(table) if is_data else table


def _width(cells: Sequence[object]) -> int:
    return next((at for at in range(len(cells), 0, -1) if not is_blank(cells[at - 1])), 0)
