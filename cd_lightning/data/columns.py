"""Finds the columns that a run reads, by the names that were given or by their usual ones."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.table import Table, as_text, is_place, name_key

_ROLE_NAMES = {
    "text": [
        ["text"],
        [
            *("texts", "sentence", "statement", "claim", "prompt", "question", "input", "example"),
            *("examples", "review", "review_text", "headline", "tweet", "comment", "comment_text"),
            *("message", "content", "body", "document", "utterance"),
        ],
        ["messages", "conversations", "conversation", "inputs"],
    ],
    "label": [
        ["label"],
        [
            *("labels", "class", "target", "y", "category", "sentiment", "polarity", "answer"),
            *("truth", "gold", "gold_label"),
        ],
    ],
}
"""The usual names for each role. Those of one list count only if no earlier list has a match."""
LABEL_NAMES = tuple(chain(*_ROLE_NAMES["label"]))
USUAL_NAMES = tuple(chain(LABEL_NAMES, *_ROLE_NAMES["text"]))


def matching(columns: Sequence[str], name: str) -> list[str]:
    """The columns with exactly this name, or else those that differ only in case and spacing."""
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if name_key(column) == name_key(name)]


def all_matching(columns: Sequence[str], names: Iterable[str | None]) -> list[str]:
    """The columns that are `matching` any of the names, in the order of the names."""
    return [column for name in names if name for column in matching(columns, name)]


def named_column(table: Table, name: str, cure: str) -> str:
    """The table's own name for the column that the user named.

    Without a header, a column may be named by its position. `cure` ends the message if the column
    is missing.
    """
    place = name_key(name).removeprefix("column_")
    if not table.has_header and is_place(place) and 0 < int(place) <= len(table.columns):
        return table.columns[int(place) - 1]
    found = matching(table.columns, name)
    if len(found) > 1:
        raise InputError(f'{table.name} has {len(found)} columns "{shown(name)}". Rename one.')
    if not found:
        raise InputError(
            f'{table.name} has no column "{shown(name)}". It has: {_listed_columns(table)}. {cure}.'
        )
    return found[0]


def renamed(table: Table, names: Mapping[str, str]) -> Table:
    """The table with the new `names` of --data.rename. A column may have its new name already."""
    new_names = {}
    for old, new in names.items():
        if matching(table.columns, old) or not table.has_header or new not in table.columns:
            new_names[named_column(table, old, "Fix --data.rename")] = new
    columns = [new_names.get(name, name) for name in table.columns]
    for new in new_names.values():
        if columns.count(new) > 1:
            raise InputError(
                f'--data.rename gives {table.name} two columns "{shown(new)}". Rename the other '
                "one too."
            )
    orders = {new_names.get(name, name): order for name, order in table.orders.items()}
    return replace(table, columns=columns, orders=orders)


def role_column(
    table: Table, role: str, given: str | None, preferred: str | None, taken: Sequence[str | None]
) -> str:
    """The column for a `role`, which is "text" or "label".

    It is the `given` one, or else the `preferred` one that trained probes used, or else one with a
    usual name. `taken` columns have other roles.
    """
    flag = f"--data.{role}_column"
    if given is not None:
        return named_column(table, given, f"Pass one as {flag}")
    free = [column for column in table.columns if column not in taken]
    for names in ([preferred] if preferred else [], *_ROLE_NAMES[role]):
        found = all_matching(free, names)
        if len(set(found)) > 1:
            raise InputError(
                f"{table.name} has several columns that may be the {role}: {listed(found)}. "
                f"Pass one as {flag}."
            )
        if found:
            return named_column(table, found[0], "")
    if not table.has_header:
        row = _first_row_in_words(table)
        raise InputError(
            f"{table.name} has no header, and its cells do not tell which column is the {role}. "
            f"Its first row is: {row}. Name the column by its place, such as {flag} 2, or add a "
            "header."
        )
    header = ", or add a header if the first row is data" if table.padded else ""
    raise InputError(
        f'{table.name} has no column "{role}". It has: {_listed_columns(table)}. '
        f"Pass {flag}{header}."
    )


def cells_or_none(table: Table, name: str) -> list[object]:
    """The cells of a column that a table need not have. Without it, each row has None."""
    found = matching(table.columns, name)
    return table.cells_of(found[0]) if found else [None] * len(table)


def _first_row_in_words(table: Table) -> str:
    """The first cells of the first row, each after its position: 1 "s0", 2 "yes"."""
    cells = []
    for at in range(min(8, len(table.columns))):
        text = as_text(table.values(at)[0]) or ""
        cells.append(f'{at + 1} "{shown(text, 20)}"')
    return ", ".join(cells)


def _listed_columns(table: Table) -> str:
    return listed(filter(None, table.columns), 20) or "none"
