"""Finds the columns that a run reads, by the names that were given or by their usual ones."""

from collections.abc import Sequence

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.table import Table, as_text, is_place, name_key

COLUMN_ROLES = ("text", "label", "group", "split")
USUAL = {
    "text": (
        *("texts", "sentence", "statement", "claim", "prompt", "question", "input", "example"),
        *("examples", "review", "review_text", "headline", "tweet", "comment", "comment_text"),
        *("message", "content", "body", "document", "utterance"),
    ),
    "label": (
        *("labels", "class", "target", "y", "category", "sentiment", "polarity", "answer"),
        *("truth", "gold", "gold_label"),
    ),
}
"""Each role's other names. They count only where no column has the role's own."""
_RARER = {"text": ("messages", "conversations", "conversation", "inputs"), "label": ()}
USUAL_NAMES = (*USUAL, *USUAL["text"], *USUAL["label"], *_RARER["text"])


def matching(columns: Sequence[str], name: str) -> list[str]:
    """The columns of exactly that name, or else those that differ only in case and spacing."""
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if name_key(column) == name_key(name)]


def named_column(table: Table, name: str, cure: str) -> str:
    found, place = matching(table.columns, name), name_key(name).removeprefix("column_")
    if not table.has_header and is_place(place) and 0 < int(place) <= len(table.columns):
        return table.columns[int(place) - 1]
    if len(found) > 1:
        raise InputError(f'{table.name} has {len(found)} columns "{shown(name)}". Rename one.')
    if not found:
        raise InputError(
            f'{table.name} has no column "{shown(name)}". It has: {_names(table)}. {cure}.'
        )
    return found[0]


def role_column(
    table: Table, role: str, given: str | None, preferred: str | None, taken: Sequence[str | None]
) -> str:
    """The column of the `role`, text or label: the given one, a run's `preferred`, or a usual one.

    `taken` columns have other roles.
    """
    flag = f"--data.{role}_column"
    if given is not None:
        return named_column(table, given, f"Pass one as {flag}")
    free = [column for column in table.columns if column not in taken]
    for names in ([preferred] if preferred else [], [role], USUAL[role], _RARER[role]):
        found = [column for name in names for column in matching(free, name)]
        if len(set(found)) > 1:
            raise InputError(
                f"{table.name} has several columns that may be the {role}: {listed(found)}. "
                f"Pass one as {flag}."
            )
        if found:
            return named_column(table, found[0], "")
    if not table.has_header:
        cells = (next(iter(table.values(at))) for at in range(min(8, len(table.columns))))
        row = ", ".join(f'{n} "{shown(as_text(c) or "", 20)}"' for n, c in enumerate(cells, 1))
        raise InputError(
            f"{table.name} has no header, and its cells do not tell which column is the {role}. "
            f"Its first row is: {row}. Name the column by its place, such as {flag} 2, or add a "
            "header."
        )
    header = ", or add a header if the first row is data" if table.padded else ""
    raise InputError(
        f'{table.name} has no column "{role}". It has: {_names(table)}. Pass {flag}{header}.'
    )


def has_role(table: Table, role: str) -> bool:
    return any(matching(table.columns, name) for name in (role, *USUAL[role], *_RARER[role]))


def _names(table: Table) -> str:
    return listed(filter(None, table.columns), 20) or "none"
