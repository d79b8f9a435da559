"""Loads a run's rows from a source: finds the columns, reads the labels, and picks the rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE, DataSettings
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.class_labels import check_enough
from cd_lightning.data.columns import all_matching, matching, named_column, role_column
from cd_lightning.data.conversations import holds_conversations, with_conversations
from cd_lightning.data.examples import Example, Mark
from cd_lightning.data.label_kinds import CLASSES, LabelKind
from cd_lightning.data.marks import as_conversation, with_marks, with_subjects
from cd_lightning.data.numbers import with_baseline_scores
from cd_lightning.data.pairs import PAIR
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.sources import TrainedDataset, open_source
from cd_lightning.data.split import only_test_rows, sample, with_user_sides, with_word_controls
from cd_lightning.data.table import SPLIT, Table
from cd_lightning.data.template import (
    PLAIN,
    TEXT,
    Template,
    mark_after_noise,
    parse_template,
    with_noise,
)
from cd_lightning.data.union import Member, join_datasets


@dataclass(frozen=True)
class LabelledRows:
    """The rows of a run. `settings` name the columns and the template that were used."""

    rows: list[Example]
    classes: list[str]
    template: Template
    settings: DataSettings
    row_log: RowLog

    @property
    def are_pairs(self) -> bool:
        """Whether each row of the source became two, which are grouped as its reader chose."""
        return self.settings.group_column == self.row_log.table.group_column == PAIR

    def texts(self) -> list[tuple[str, ...]]:
        """Each row's texts, as they go into the template."""
        if self.settings.noise:
            return [with_noise(row, self.template, self.settings.seed) for row in self.rows]
        return [row.texts for row in self.rows]

    def marks(self) -> list[Mark | None]:
        """Each row's span in its `texts`."""
        if self.settings.noise:
            return [mark_after_noise(row.mark, self.template) for row in self.rows]
        return [row.mark for row in self.rows]

    def described(self, rows: Sequence[Example], with_labels: bool = True) -> list[str]:
        """A line for each row, with its place in the source, its label and its texts."""

        def texts_of(row: Example) -> Sequence[str]:
            if self.template.is_conversation:
                last = json.loads(row.texts[0])[-1]
                return [f"{last['role']}: {last['content']}"]
            return row.texts if row.word is None else [row.word]

        lines = []
        for row in rows:
            label = ""
            if isinstance(row.label, tuple):
                label = " is " + ", ".join(f"{number:.10g}" for number in row.label)
            elif self.settings.label_column and with_labels:
                label = f' is "{shown(self.classes[row.label], 16)}"'
            width = 48 // len(row.texts)
            texts = ", ".join(f'"{shown(text, width)}"' for text in texts_of(row))
            lines.append(f"{self.row_log.table.place(row.id)}{label}: {texts}")
        return lines


def load_rows(
    settings: DataSettings,
    kind: LabelKind = CLASSES,
    table: Table | None = None,
    hints: TrainedDataset | None = None,
    to_split: bool = False,
    labelled: bool = True,
    whole_groups: bool = False,
) -> LabelledRows:
    """Loads the rows to train on, or with `hints` the rows for trained probes to score.

    Args:
        kind: How the rows get their labels.
        table: Rows in memory, which stand in for the dataset.
        to_split: Whether the rows will be split for training. If so, a file without a header keeps
            the split that it has, unless the settings ask for another.
        labelled: Whether the rows need labels.
        whole_groups: Whether the sample under --data.limit keeps each group whole.
    """
    kind = settings.label_kind(kind)
    trained = hints or TrainedDataset()
    table, ids, settings = _open_datasets(settings, kind, table, trained, labelled)
    asks_for_split = settings.asks_for_folds or settings.repeats or settings.test_size
    if to_split and not asks_for_split and not table.has_header and SPLIT in table.columns:
        settings = replace(settings, split_column=settings.split_column or SPLIT)
    # A group_column of none is the user's choice to have no groups.
    needs_groups = to_split and not (settings.split_column or settings.group_column)
    template, settings, fields = _resolve_columns(table, settings, kind, trained, labelled)
    # Probes that were trained without a chat template have read JSON strings as text.
    or_strings = settings.template == PLAIN and trained.chat_template
    if settings.text_column is not None and holds_conversations(
        table, settings.text_column, or_strings
    ):
        table = with_conversations(table, settings.text_column)
        template, settings = as_conversation(template, settings)
    row_log = RowLog(table)
    row_log.leave_out("not used in the paper", set(range(len(table))) - set(ids), by_choice=True)
    rows = _rows_with_texts(row_log, ids, template, fields)
    classes = list(trained.classes or ())
    if labelled:
        rows, classes = kind.read(row_log, rows, settings, trained.classes)
    if needs_groups:
        rows = kind.grouped(rows, template)
    if settings.group_column is not None:
        groups = table.texts(settings.group_column)
        rows = [replace(row, group=groups[row.id].strip() or None) for row in rows]
    if settings.split_column is not None:
        rows = with_user_sides(row_log, rows, settings.split_column)
        if hints is not None:
            rows = only_test_rows(row_log, rows)
    elif hints is None and matching(table.columns, SPLIT):
        row_log.notes.append(f"The rows are split anew. --data.split_column {SPLIT} keeps theirs.")
    chosen = sample(rows, settings.limit or len(rows), settings.seed, whole_groups)
    if hints is None:
        known = [] if kind.come_later else classes
        check_enough(row_log, rows, chosen, known, bool(settings.answers))
    beyond_limit = {row.id for row in rows} - {row.id for row in chosen}
    row_log.leave_out("beyond --data.limit", beyond_limit, by_choice=True)
    if hints is not None and not matching(table.columns, settings.span_start_column or ""):
        settings = replace(settings, span_start_column=None)  # Only the training file had it.
    chosen = with_subjects(row_log, chosen, fields, settings)
    chosen, settings = with_marks(table, chosen, template, settings, kind)
    if settings.baseline_column is not None:
        chosen = with_baseline_scores(table, chosen, settings.baseline_column)
    if table.words is not None:
        chosen = with_word_controls(chosen, settings.seed)
    return LabelledRows(chosen, classes, template, settings, row_log)


def _open_datasets(
    settings: DataSettings,
    kind: LabelKind,
    table: Table | None,
    trained: TrainedDataset,
    labelled: bool,
) -> tuple[Table, list[int], DataSettings]:
    """Opens the dataset as `open_source` does, or the datasets of a union as one table."""
    names = members(settings.dataset) if table is None else [settings.dataset]
    sources = [
        open_source(replace(settings, dataset=name), kind, table, trained, labelled)
        for name in names
    ]
    if len(sources) == 1:
        return sources[0]
    parts = [
        Member(part, ids, *_resolve_columns(part, own, kind, trained, labelled))
        for part, ids, own in sources
    ]
    targets = list(kind.union_columns or parts[0].settings.label_columns)
    table, settings = join_datasets(parts, settings, targets, kind.in_union, trained.classes or ())
    return table, list(range(len(table))), settings


def _resolve_columns(
    table: Table, settings: DataSettings, kind: LabelKind, trained: TrainedDataset, labelled: bool
) -> tuple[Template, DataSettings, list[str]]:
    """The template, the settings with the table's own names of columns, and each field's column."""

    def column(role: str, name: str | None, other_way: str = "") -> str | None:
        cure = f"Pass one as --data.{role}_column{other_way}"
        return None if name is None else named_column(table, name, cure)

    typed = settings.template or PLAIN
    template = parse_template(typed, table.columns)
    group = settings.group_column or table.group_column
    if group is None and all_matching(table.columns, [trained.group_column]):
        group = trained.group_column
    group = column("group", group, ", or none") if labelled and group not in NONE else None
    side = column("split", settings.split_column)
    fields = {
        name: named_column(table, name, "Fix --data.template")
        for name in template.fields
        if name != TEXT
    }
    baseline = column("baseline", settings.baseline_column) if labelled else None
    text = None
    if TEXT in template.fields:
        taken = [*fields.values(), *all_matching(table.columns, kind.columns(settings)), side]
        text = role_column(table, TEXT, settings.text_column, trained.text_column, taken)
        fields[TEXT] = text
    elif settings.text_column is not None and settings.text_column not in fields.values():
        raise InputError(f"--data.template has no {PLAIN} for --data.text_column. Add it.")
    settings = replace(
        settings,
        text_column=text,
        label_column=settings.label_column if labelled else None,
        baseline_column=baseline,
        group_column=group,
        split_column=side,
        template=typed,
    )
    in_prompt = [fields[name] for name in template.fields]
    if labelled:
        settings = kind.with_columns(table, settings, in_prompt, trained.label_columns)
    return template, settings, in_prompt


def _rows_with_texts(
    row_log: RowLog, ids: Sequence[int], template: Template, fields: Sequence[str]
) -> list[Example]:
    """The rows whose `{text}` is not empty. If the template has no `{text}`, any field will do."""
    table = row_log.table
    columns = [table.texts(column) for column in fields]
    needed = [template.fields.index(TEXT)] if TEXT in template.fields else range(len(fields))
    rows = []
    empty = []
    trimmed = 0
    gaps = 0
    for row in ids:
        texts = tuple(column[row] for column in columns)
        stripped = tuple(text.strip() for text in texts)
        if not any(stripped[at] for at in needed):
            empty.append(row)
            continue
        if table.padded and stripped != texts:
            trimmed += 1
        if not all(stripped):
            gaps += 1
        rows.append(Example(row, stripped if table.padded else texts, 0))
    if not rows:
        raise InputError(
            f'"{shown(fields[needed[0]])}" is empty in every row of {table.name}. Pass another '
            "--data.text_column. If it holds formulas, save the file from a spreadsheet program."
        )
    row_log.leave_out("without a text", empty)
    if trimmed:
        row_log.notes.append(f"Spaces around the text were dropped in {counted(trimmed, 'row')}.")
    if gaps:
        row_log.notes.append(f"A field of the template is empty in {counted(gaps, 'row')}.")
    return rows
