"""Joins several datasets into one table. Each may have its own columns, labels and template."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.examples import Example
from cd_lightning.data.labels import find_classes
from cd_lightning.data.numbers import read_targets
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import as_number, label_key, match_labels
from cd_lightning.data.table import Table
from cd_lightning.data.template import PLAIN, TEXT, Template


@dataclass(frozen=True)
class Member:
    """One dataset of a union, with the ids of its rows to use and each template field's column."""

    table: Table
    ids: list[int]
    settings: DataSettings
    template: Template
    fields: list[str]


def join_datasets(
    members: Sequence[Member], given: DataSettings, labels: "LabelMatcher"
) -> tuple[RowLog, DataSettings]:
    """A log that holds the joined table, and the settings that name that table's columns."""
    if any(each.table.words is not None for each in members):
        raise InputError("A union cannot have a label on every word. Join the files themselves.")
    same_template = len({each.settings.template for each in members}) == 1
    groups = {each.settings.group_column for each in members} - {None}
    group = str(next(iter(groups))) if len(groups) == 1 else "group"
    targets = labels.names_in_union(members[0])
    rows: list[dict[str, object]] = []
    notes = []
    for each in members:
        table = each.table
        columns = {name: table.values(at) for at, name in enumerate(table.columns)}
        columns |= labels.label_columns(each)
        texts = [] if same_template else [table.texts(name) for name in each.fields]
        renamed = {TEXT: each.settings.text_column, group: each.settings.group_column}
        renamed |= dict(zip(targets, each.settings.label_columns, strict=False))
        columns |= {new: columns[old] for new, old in renamed.items() if old}
        notes.append(
            f"Rows {len(rows) + 1:,} to {len(rows) + len(each.ids):,} are of {table.name}."
        )
        for at in each.ids:
            rows.append({name: values[at] for name, values in columns.items()})
            if not same_template:
                filled = [column[at].strip() for column in texts]
                rows[-1][TEXT] = each.template.render(filled) if any(filled) else ""
    if not same_template:
        notes.append("Their templates differ, so each row's prompt is its text.")
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(
        given.dataset,
        names,
        [[row.get(name) for row in rows] for name in names],
        range(1, len(rows) + 1),
        padded=any(each.table.padded for each in members),
        orders={"label": _label_order(members[0])},
        notes=notes + labels.notes + [note for each in members for note in each.table.notes],
        notices=[notice for each in members for notice in each.table.notices],
    )
    has_text = not same_template or TEXT in members[0].template.fields
    occurrences = [each.settings.occurrence for each in members if each.settings.occurrence]
    settings = replace(
        given,
        template=members[0].settings.template if same_template else PLAIN,
        text_column=TEXT if has_text else None,
        label_column=targets if members[0].settings.label_column else None,
        group_column=group if groups else None,
        occurrence=occurrences[0] if occurrences else None,
    )
    return RowLog(table), settings


def _label_order(member: Member) -> Sequence[str]:
    return member.table.orders.get(str(member.settings.label_column), ())


class LabelMatcher(ABC):
    """Reads each dataset's labels alone, and then writes them as the datasets before it did."""

    def __init__(self, given: DataSettings, trained_on: Sequence[str]) -> None:
        self._given = given
        self._trained_on = trained_on
        self.notes: list[str] = []

    def label_columns(self, member: Member) -> dict[str, list[object]]:
        """A dataset's label columns, with every label parsed and spelled as in the union.

        Empty if the dataset has no labels, or if --data.classes says how to read them.
        """
        if not member.settings.label_columns or self._given.classes:
            return {}
        return self._parsed(member)

    @abstractmethod
    def names_in_union(self, first: Member) -> list[str]:
        """The names of the joined table's label columns, given its first dataset."""

    @abstractmethod
    def _parsed(self, member: Member) -> dict[str, list[object]]: ...


class TargetMatcher(LabelMatcher):
    """Parses each dataset's numbers by its own decimal mark."""

    def names_in_union(self, first: Member) -> list[str]:
        return first.settings.label_columns

    def _parsed(self, member: Member) -> dict[str, list[object]]:
        row_log = RowLog(member.table)
        rows = [Example(row, (), 0) for row in member.ids]
        read, _ = read_targets(row_log, rows, member.settings, trained_on=())
        self.notes += row_log.notes[len(member.table.notes) :]
        targets = {row.id: row.label for row in read}
        return {
            name: [targets[row][at] if row in targets else None for row in range(len(member.table))]
            for at, name in enumerate(member.settings.label_columns)
        }


class ClassMatcher(LabelMatcher):
    """Spells each dataset's classes as the datasets before it did."""

    def __init__(self, given: DataSettings, trained_on: Sequence[str]) -> None:
        super().__init__(given, trained_on)
        self._names: list[str] = []

    def names_in_union(self, first: Member) -> list[str]:
        return ["label"]

    def _parsed(self, member: Member) -> dict[str, list[object]]:
        table = member.table
        column = member.settings.label_columns[0]
        cells = table.texts(column)
        where = f'The column "{shown(column)}" of {table.name}'
        spellings = [cells[row] for row in member.ids]
        found = find_classes(spellings, where, None, _label_order(member), self._trained_on)
        names = self._matched(found.names, table.name)
        self.notes += found.notes
        name_of = {spelling: names[number] for spelling, number in found.numbers.items()}
        return {column: [name_of.get(cell) for cell in cells]}

    def _matched(self, names: list[str], dataset: str) -> list[str]:
        """Each label's name in the union. Labels that may or may not be the same are refused."""
        known = self._names
        places = match_labels(names, known)
        # The earlier labels may be 0 and 1, and stand for this dataset's two words.
        if len(places) < len(names) == len(known) == 2:
            back = match_labels(known, names)
            places = {names[at]: known.index(name) for name, at in back.items()}
        new = [name for name in names if name not in places]
        has_others = len(set(places.values())) < len(known)
        are_codes = any(as_number(label_key(name)) is not None for name in [*known, *names])
        if new and has_others and min(len(names), len(known)) > 1 and (are_codes or not places):
            raise InputError(
                f"{dataset} has the labels {listed(names)}, and the datasets before it have "
                f"{listed(known)}, so it is unclear which are the same. Spell them alike, or list "
                "them all in --data.classes to keep them apart."
            )
        self.notes += [
            f'The label "{shown(name)}" of {dataset} was read as "{shown(known[at])}".'
            for name, at in places.items()
            if label_key(name) != label_key(known[at])
        ]
        self._names = known + new
        return [known[places[name]] if name in places else name for name in names]
