"""Guesses from their cells which columns of a headerless file are the text, label and split."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from cd_lightning.data.labels import MOST_CLASSES
from cd_lightning.data.spellings import SIDES, TRAIN, as_number, label_key
from cd_lightning.data.table import SPLIT, Table, as_text

LONGEST_LABEL = 60
Cells = Sequence[str]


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
    notes = list(table.notes)
    if found and names != ["label", "text"]:  # The usual layout needs no note.
        notes.append(f"There is no header, so columns were told by their cells: {found}.")
    return replace(table, columns=names, has_header=False, notes=notes)


def _has_words(cells: Cells) -> bool:
    return fmean(bool(cell.strip()) and as_number(cell.strip()) is None for cell in cells) > 0.5


def _is_prose(cells: Cells) -> bool:
    return fmean(" " in cell.strip() for cell in cells) > 0.5
