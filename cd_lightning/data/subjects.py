"""Fills in texts that are templates themselves, with {} for a subject, as in CounterFact."""

from collections.abc import Sequence
from dataclasses import replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE, DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.columns import all_matching, matching, named_column
from cd_lightning.data.examples import Example, Mark
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.table import Table

GAP = "{}"


def with_subjects(
    row_log: RowLog, rows: list[Example], fields: Sequence[str], settings: DataSettings
) -> list[Example]:
    """The rows with the {} in their texts filled. `fields` are the columns of the rows' texts."""
    table = row_log.table
    if settings.subject_column in NONE or table.words is not None or not rows:
        return rows
    for field, name in enumerate(fields):
        share = sum(row.texts[field].count(GAP) == 1 for row in rows) / len(rows)
        column = _subject_column(table, name, share, settings.subject_column)
        if column is None:
            continue
        subjects = table.texts(column)
        is_span = bool(matching([column], settings.span))
        rows = [_filled(row, field, subjects[row.id].strip(), is_span) for row in rows]
        row_log.notes.append(f'The {GAP} in "{shown(name)}" was filled with "{shown(column)}".')
    return rows


def _subject_column(table: Table, field: str, share: float, given: str | None) -> str | None:
    """The column whose values fill the {} in a field, if there is one.

    `share` is the fraction of the field's texts that have exactly one {}.
    """
    if given is not None:
        column = named_column(table, given, "Pass one as --data.subject_column, or none")
        return column if share and column != field else None
    outer, dot, _ = field.rpartition(".")
    usual = all_matching(table.columns, [f"{outer}{dot}subject", "subject"])
    if usual and share > 0.5:
        return usual[0]
    if share > 0.9:
        raise InputError(
            f'The texts in "{shown(field)}" of {table.name} have {GAP} in them. Pass the column '
            "that fills it as --data.subject_column, or none to keep the braces."
        )
    return None


def _filled(row: Example, field: int, subject: str, is_span: bool) -> Example:
    before, gap, after = row.texts[field].partition(GAP)
    if not gap:
        return row
    texts = (*row.texts[:field], before + subject + after, *row.texts[field + 1 :])
    mark = Mark(field, len(before), len(before) + len(subject)) if is_span else row.mark
    return replace(row, texts=texts, mark=mark)
