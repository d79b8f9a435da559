"""Several datasets as one table. Each keeps its own columns, and its template if they differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.table import Table
from cd_lightning.data.template import PLAIN, TEXT, Template


@dataclass(frozen=True)
class Member:
    """One dataset, the rows of it that count, and the column of each of its template's fields."""

    table: Table
    ids: list[int]
    settings: DataSettings
    template: Template
    fields: list[str]


def united(members: Sequence[Member], given: DataSettings) -> tuple[RowLog, DataSettings]:
    """The one table, and the settings that name its columns."""
    if any(each.table.words is not None for each in members):
        raise InputError("A union cannot have a label on every word. Join the files themselves.")
    is_alike = len({each.settings.template for each in members}) == 1
    groups = {each.settings.group_column for each in members} - {None}
    group = str(next(iter(groups))) if len(groups) == 1 else "group"
    targets = members[0].settings.label_columns if given.is_regression else ["label"]
    rows, notes = list[dict[str, object]](), []
    for each in members:
        table, own = each.table, each.settings
        columns = {name: table.values(at) for at, name in enumerate(table.columns)}
        texts = [table.texts(name) for name in each.fields] if not is_alike else []
        renamed = {TEXT: own.text_column, group: own.group_column}
        renamed |= dict(zip(targets, own.label_columns, strict=False))
        columns |= {new: columns[old] for new, old in renamed.items() if old}
        notes.append(
            f"Rows {len(rows) + 1:,} to {len(rows) + len(each.ids):,} are of {table.name}."
        )
        for at in each.ids:
            rows.append({name: values[at] for name, values in columns.items()})
            if not is_alike:
                filled = [column[at].strip() for column in texts]
                rows[-1][TEXT] = each.template.render(filled) if any(filled) else ""
    notes += ["Their templates differ, so each row's prompt is its text."] * (not is_alike)
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(
        given.dataset,
        names,
        [[row.get(name) for row in rows] for name in names],
        range(1, len(rows) + 1),
        padded=any(each.table.padded for each in members),
        orders={"label": members[0].table.orders.get(str(members[0].settings.label_column), ())},
        notes=notes + [note for each in members for note in each.table.notes],
        notices=[notice for each in members for notice in each.table.notices],
    )
    has_text = not is_alike or TEXT in members[0].template.fields
    settings = replace(
        given,
        template=members[0].settings.template if is_alike else PLAIN,
        text_column=TEXT if has_text else None,
        label_column=targets if members[0].settings.label_column else None,
        group_column=group if groups else None,
    )
    return RowLog(table), settings
