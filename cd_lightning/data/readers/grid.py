"""What CSV files and spreadsheets share: a title above the header, blank rows, ragged ends."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from cd_lightning.data.table import Column, Table, as_text, name_key

HEADER_SEARCH = 50  # The header is one of this many first rows that are not blank.
Row = tuple[int, Sequence[object]]
"""A line's or row's number, and its cells."""


@dataclass(frozen=True)
class Header:
    """The row that names the columns.

    `known` counts its cells that name a wanted column, and `alike` the rows of its width.

    If such a name `recurs` in other rows, it may be a label, like "question".
    """

    number: int
    width: int
    known: int
    alike: int
    recurs: bool


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def find_header(rows: Sequence[Row], names: Collection[str]) -> Header:
    """The first row that names most of the wanted columns, or else the first of the usual width."""
    wanted = set(map(name_key, names))
    keys = [{name_key(as_text(cell) or "") for cell in cells} for _, cells in rows]
    widths = [_width(cells) for _, cells in rows]
    alike = Counter(widths)
    best = max(range(len(rows)), key=lambda row: (len(keys[row] & wanted), alike[widths[row]] > 1))
    known = keys[best] & wanted
    recurs = any(known & each for each in keys if each != keys[best])
    return Header(rows[best][0], widths[best], len(known), alike[widths[best]], recurs)


def to_table(name: str, rows: Iterable[Row], title: Sequence[int], unit: str) -> Table:
    """The table of `rows`, which begin with the header. `title` numbers the rows above that."""
    (_, header), *body = rows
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

    return Table(
        name,
        columns,
        list(map(column, range(len(columns)))),
        [number for number, _ in kept],
        unit,
        padded=True,
        skipped=({"above the header": title} if title else {}) | skipped,
    )


def _width(cells: Sequence[object]) -> int:
    return next((at for at in range(len(cells), 0, -1) if not is_blank(cells[at - 1])), 0)
