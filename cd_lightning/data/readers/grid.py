"""Makes a table of rows of cells: finds the header, or else tells the columns by their cells."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from cd_lightning.data.labels import MOST_CLASSES
from cd_lightning.data.spellings import SIDES, TRAIN, as_number, label_key
from cd_lightning.data.table import SPLIT, Table, as_text, is_place, name_key

HEADER_SEARCH = 50  # The header is sought among this many rows, not counting blank ones.
Row = tuple[int, Sequence[object]]
"""A line's or row's number, and its cells."""
LONGEST_LABEL = 60
Cells = Sequence[str]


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
    """Whether a cell of the first row recurs below it, or is a number or a letter like those."""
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
        are_letters = re.fullmatch("[A-Z]( [A-Z])+", " ".join([cell, *below]))  # Of options.
        if cell and below and (cell in below or are_numbers or are_letters):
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
    skipped["above the header"] = list(title)
    kept = {}
    for number, cells in body:
        width = _width(cells)
        if not width:
            skipped["blank"].append(number)
        elif [str(cell or "").strip("\ufeff ") for cell in cells[:width]] == columns:
            skipped["the header again"].append(number)
        else:
            kept[number] = cells

    def column(at: int) -> list[object]:
        return [cells[at] if at < len(cells) else None for cells in kept.values()]

    lazy = [partial(column, at) for at in range(len(columns))]
    table = Table(name, columns, lazy, list(kept), unit, padded=True, skipped=dict(skipped))
    return with_roles(table) if is_data else table


def _width(cells: Sequence[object]) -> int:
    """The number of cells up to the last one that is not blank."""
    return next((at for at in range(len(cells), 0, -1) if not is_blank(cells[at - 1])), 0)


def could_be_labels(cells: Cells) -> bool:
    """Whether a column has few, short values, in most of its rows."""
    filled = [cell for cell in cells if cell.strip()]
    values = set(filled)
    if len(filled) <= len(cells) / 2 or max(map(len, values)) > LONGEST_LABEL:
        return False
    most_labels = min(MOST_CLASSES + 1, max(2, len(filled) / 2))
    return len(set(map(label_key, values))) <= most_labels


def is_split(cells: Cells) -> bool:
    """Whether nearly all cells say train, validation or test. Other cells are refused later."""
    sides = [SIDES.get(label_key(cell)) for cell in cells if cell.strip()]
    return TRAIN in sides and sides.count(None) <= len(sides) / 5


def find_roles(columns: Sequence[Cells]) -> dict[str, list[int]]:
    """The indices of the columns that could be the text, the label and the split, by role."""
    places = range(len(columns))
    few_valued = [at for at in places if could_be_labels(columns[at])]
    worded = [at for at in places if at not in few_valued and _has_words(columns[at])]
    texts = [at for at in worded if _is_prose(columns[at])] or worded
    if not texts:
        texts = [at for at in few_valued if _is_prose(columns[at])]
    labels = [at for at in few_valued if at not in texts]
    splits = []
    if len(labels) > 1:
        splits = [at for at in labels if is_split(columns[at])][:1]
    labels = [at for at in labels if at not in splits]
    varying = [at for at in labels if len(set(columns[at])) > 1]
    labels = varying or labels
    if splits == [0] and 1 in labels:  # SentEval's layout.
        labels = [1]
    return {"text": texts, "label": labels, SPLIT: splits}


def with_roles(table: Table) -> Table:
    """The table with a name for each column: its role where that is clear, and else its place."""
    columns = [[as_text(v) or "" for v in table.values(at)] for at in range(len(table.cells))]
    clear = {found[0]: role for role, found in find_roles(columns).items() if len(found) == 1}
    return named_by_place(table, [clear.get(at) for at in range(len(columns))])


def named_by_place(table: Table, roles: Sequence[str | None]) -> Table:
    """The table with each column named after its role, or as `column_3` if it has none."""
    names = [role or f"column_{at}" for at, role in enumerate(roles, 1)]
    found = ", ".join(f"{at} ({role})" for at, role in enumerate(roles, 1) if role)
    if found and names != ["label", "text"]:  # The usual layout needs no note.
        table = table.noting(f"There is no header, so columns were told by their cells: {found}.")
    return replace(table, columns=names, has_header=False)


def _has_words(cells: Cells) -> bool:
    return fmean(bool(cell.strip()) and as_number(cell.strip()) is None for cell in cells) > 0.5


def _is_prose(cells: Cells) -> bool:
    return fmean(" " in cell.strip() for cell in cells) > 0.5
