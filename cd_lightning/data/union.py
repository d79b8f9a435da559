"""Joins several datasets into one table. Each may have its own columns, labels and template."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.class_labels import classes_in
from cd_lightning.data.examples import Example
from cd_lightning.data.numbers import read_targets
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import label_key, label_number, match_classes
from cd_lightning.data.table import Table, from_rows
from cd_lightning.data.template import PLAIN, TEXT, Template


@dataclass(frozen=True)
class Member:
    """One dataset of a union, with the ids of its rows to use and each template field's column."""

    table: Table
    ids: list[int]
    template: Template
    settings: DataSettings
    fields: list[str]


LabelMatcher = Callable[[Member, list[str], Sequence[str]], tuple[Table, list[str]]]
"""Reads one dataset's labels alone, and gives its table with them spelled as in the union.

It takes the union's classes so far, which it extends, and those of any trained probes. With the
table come notes for the user.
"""


def join_datasets(
    members: Sequence[Member],
    given: DataSettings,
    targets: list[str],
    match: LabelMatcher,
    trained_on: Sequence[str],
) -> tuple[Table, DataSettings]:
    """The joined table, and the settings that name its columns. `targets` are those of labels."""
    if any(each.table.words is not None for each in members):
        raise InputError("A union cannot have a label on every word. Join the files themselves.")
    first = members[0]
    same_template = len({each.settings.template for each in members}) == 1
    groups = {each.settings.group_column for each in members} - {None}
    group = str(next(iter(groups))) if len(groups) == 1 else "group"
    rows: list[dict[str, object]] = []
    classes: list[str] = []
    notes = []
    label_notes = []
    for each in members:
        table = each.table
        if each.settings.label_columns and not given.classes:  # Listed classes settle the labels.
            table, said = match(each, classes, trained_on)
            label_notes += said
        columns = table.by_name()
        renamed = {TEXT: each.settings.text_column, group: each.settings.group_column}
        renamed |= dict(zip(targets, each.settings.label_columns, strict=False))
        columns |= {new: columns[old] for new, old in renamed.items() if old}
        if not same_template:
            texts = zip(*(map(str.strip, table.texts(name)) for name in each.fields), strict=True)
            columns[TEXT] = [each.template.render(row) if any(row) else "" for row in texts]
        notes.append(
            f"Rows {len(rows) + 1:,} to {len(rows) + len(each.ids):,} are of {table.name}."
        )
        rows += [{name: cells[at] for name, cells in columns.items()} for at in each.ids]
    if not same_template:
        notes.append("Their templates differ, so each row's prompt is its text.")
    table = replace(
        from_rows(given.dataset, rows, range(1, len(rows) + 1)),
        padded=any(each.table.padded for each in members),
        orders={"label": first.table.orders.get(str(first.settings.label_column), ())},
        notes=list(dict.fromkeys(chain(notes, label_notes, *(m.table.notes for m in members)))),
        notices=[notice for each in members for notice in each.table.notices],
    )
    has_text = not same_template or TEXT in first.template.fields
    return table, replace(
        given,
        template=first.settings.template if same_template else PLAIN,
        text_column=TEXT if has_text else None,
        label_column=targets if first.settings.label_column else None,
        group_column=group if groups else None,
        occurrence=next(filter(None, (each.settings.occurrence for each in members)), None),
    )


def parsed_targets(member: Member, *_: Sequence[str]) -> tuple[Table, list[str]]:
    """The `LabelMatcher` of numbers, which parses each dataset's by its own decimal mark."""
    table = member.table
    row_log = RowLog(replace(table, notes=()))
    rows = [Example(row, (), 0) for row in member.ids]
    read, _classes = read_targets(row_log, rows, member.settings, trained_on=())
    for at, name in enumerate(member.settings.label_columns):
        numbers = {row.id: row.label[at] for row in read}
        table = table.with_cells(name, list(map(numbers.get, range(len(table)))))
    return table, row_log.notes


def matched_classes(
    member: Member, known: list[str], trained_on: Sequence[str]
) -> tuple[Table, list[str]]:
    """The `LabelMatcher` of classes. Labels that may or may not be the `known` ones are refused."""
    table = member.table
    column = member.settings.label_columns[0]
    found, cells, _ = classes_in(table, column, member.ids, None, trained_on)
    names = found.names
    same = {name: known[at] for name, at in match_classes(names, known).items()}
    new = [name for name in names if name not in same]
    has_others = len(set(same.values())) < len(known)
    are_codes = any(label_number(name) is not None for name in known + names)
    if new and has_others and min(len(names), len(known)) > 1 and (are_codes or not same):
        raise InputError(
            f"{table.name} has the labels {listed(names)}, and the datasets before it have "
            f"{listed(known)}, so it is unclear which are the same. Spell them alike, or list "
            "them all in --data.classes to keep them apart."
        )
    known.extend(new)
    notes = [
        f'The label "{shown(name)}" of {table.name} was read as "{shown(other)}".'
        for name, other in same.items()
        if label_key(name) != label_key(other)
    ]
    name_of = {cell: same.get(names[at], names[at]) for cell, at in found.numbers.items()}
    return table.with_cells(column, list(map(name_of.get, cells))), notes + found.notes
