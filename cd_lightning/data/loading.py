"""From a source's table to the rows of a run: which columns, which labels, and which rows."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE, DataSettings
from cd_lightning.config.wording import counted, listed, shown
from cd_lightning.data.class_labels import check_enough, read_classes
from cd_lightning.data.columns import matching, named_column, role_column
from cd_lightning.data.conversations import holds_conversations, with_conversations
from cd_lightning.data.examples import Example, Mark
from cd_lightning.data.marks import as_conversation, with_marks
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.sources import open_source
from cd_lightning.data.split import only_test_rows, sample, user_sides, with_word_controls
from cd_lightning.data.subjects import with_subjects
from cd_lightning.data.table import SPLIT, Table, name_key
from cd_lightning.data.template import (
    PLAIN,
    TEXT,
    Template,
    mark_after_noise,
    parse_template,
    with_noise,
)
from cd_lightning.data.union import Member, united

LabelReader = Callable[
    [RowLog, list[Example], DataSettings, Sequence[str] | None], tuple[list[Example], list[str]]
]
"""A task's way to label rows, such as `read_classes`."""


@dataclass(frozen=True)
class DatasetHints:
    """What trained probes bring to other rows. Their columns are taken where the rows have them."""

    classes: Sequence[str]
    text_column: str | None
    label_columns: Sequence[str]
    group_column: str | None
    chat_template: bool = True


@dataclass(frozen=True)
class LabelledRows:
    """The rows of a run. `settings` name the columns and the template that were taken."""

    rows: list[Example]
    classes: list[str]
    template: Template
    settings: DataSettings
    row_log: RowLog

    def texts(self) -> list[tuple[str, ...]]:
        """Each row's texts, as they go into the template."""
        noise, seed = self.settings.noise, self.settings.seed
        return [with_noise(row, self.template, seed) if noise else row.texts for row in self.rows]

    def marks(self) -> list[Mark | None]:
        """Each row's span in its `texts`."""
        if self.settings.noise:
            return [mark_after_noise(row.mark, self.template) for row in self.rows]
        return [row.mark for row in self.rows]

    def described(self, rows: Sequence[Example]) -> list[str]:
        """Each row on one line: where it stands, its label and its texts."""

        def texts_of(row: Example) -> Sequence[str]:
            if self.template.is_conversation:
                return ["{role}: {content}".format(**json.loads(row.texts[0])[-1])]
            return row.texts if row.word is None else [row.word]

        lines = []
        for row in rows:
            label = ""
            if isinstance(row.label, tuple):
                label = f" is {', '.join(f'{number:.10g}' for number in row.label)}"
            elif self.settings.label_column:
                label = f' is "{shown(self.classes[row.label], 16)}"'
            texts = ", ".join(f'"{shown(text, 48 // len(row.texts))}"' for text in texts_of(row))
            lines.append(f"{self.row_log.table.place(row.id)}{label}: {texts}")
        return lines


def load_rows(
    settings: DataSettings,
    read_labels: LabelReader | None = read_classes,
    table: Table | None = None,
    hints: DatasetHints | None = None,
    to_split: bool = False,
) -> LabelledRows:
    """The rows to train on, or with `hints` those to score. Without a reader they need no labels.

    A `table` in memory stands in for the dataset. Rows that are `to_split` keep the split of a
    file without a header, unless another is asked for.
    """
    names = [hints.text_column, *hints.label_columns] if hints else []
    trained_on = hints.classes if hints else None
    classes_of_lines = None if read_labels else trained_on
    parts = []
    for name in members(settings.dataset) if table is None else [settings.dataset]:
        own = replace(settings, dataset=name)
        parts.append(open_source(own, table, names, classes_of_lines))
    row_log, ids, own = parts[0]
    if len(parts) > 1:
        each = [_member(*part, hints, read_labels is not None) for part in parts]
        row_log, own = united(each, settings, trained_on)
        ids = list(range(len(row_log.table)))
    table, settings = row_log.table, own
    is_open = (
        not (settings.folds or settings.repeats) and settings.test_size == DataSettings.test_size
    )
    if to_split and is_open and not table.has_header and SPLIT in table.columns:
        settings = replace(settings, split_column=settings.split_column or SPLIT)
    template = parse_template(settings.template or PLAIN, table.columns)
    settings, fields = _columns(table, settings, template, hints, read_labels is not None)
    if settings.text_column is not None:
        # Probes that were trained without a chat template have read JSON strings as text.
        or_strings = settings.template == PLAIN and (hints is None or hints.chat_template)
        if holds_conversations(table, settings.text_column, or_strings):
            row_log.table = table = with_conversations(table, settings.text_column)
            template, settings = as_conversation(template, settings)
    rows = _with_texts(row_log, ids, template, fields)
    classes = list(trained_on or ())
    if read_labels is not None:
        rows, classes = read_labels(row_log, rows, settings, trained_on)
    settings = replace(settings, task=settings.task or "classification")
    if settings.group_column is not None:
        groups = table.texts(settings.group_column)
        rows = [replace(row, group=groups[row.id].strip() or None) for row in rows]
    if settings.split_column is not None:
        rows = user_sides(row_log, rows, settings.split_column)
        if hints is not None:
            rows = only_test_rows(row_log, rows)
    elif hints is None and matching(table.columns, SPLIT):
        row_log.notes.append(f"The rows are split anew. --data.split_column {SPLIT} keeps theirs.")
    chosen = sample(rows, settings.limit or len(rows), settings.seed)
    if hints is None:
        check_enough(row_log, rows, chosen, classes)
    others = {row.id for row in rows} - {row.id for row in chosen}
    row_log.leave_out("beyond --data.limit", others, by_choice=True)
    if hints is not None and not matching(table.columns, settings.span_start_column or ""):
        settings = replace(settings, span_start_column=None)  # The run's own file had it.
    chosen = with_subjects(row_log, chosen, fields, settings)
    chosen, settings = with_marks(table, chosen, template, settings)
    if table.words is not None:
        chosen = with_word_controls(chosen, settings.seed)
    return LabelledRows(chosen, classes, template, settings, row_log)


def _member(
    row_log: RowLog,
    ids: list[int],
    settings: DataSettings,
    hints: DatasetHints | None,
    labelled: bool,
) -> Member:
    template = parse_template(settings.template or PLAIN, row_log.table.columns)
    settings, fields = _columns(row_log.table, settings, template, hints, labelled)
    return Member(row_log.table, ids, settings, template, fields)


def _columns(
    table: Table,
    settings: DataSettings,
    template: Template,
    hints: DatasetHints | None,
    labelled: bool,
) -> tuple[DataSettings, list[str]]:
    """The settings with the table's own names for their columns, and each field's column."""
    hints = hints or DatasetHints((), None, (), None)
    group = settings.group_column or table.group_column
    if group is None and hints.group_column and matching(table.columns, hints.group_column):
        group = hints.group_column
    if group is not None and group not in NONE and labelled:
        group = named_column(table, group, "Pass one as --data.group_column, or none")
    else:
        group = None
    side = settings.split_column
    if side is not None:
        side = named_column(table, side, "Pass one as --data.split_column")
    fields = {
        name: named_column(table, name, "Mend --data.template")
        for name in template.fields
        if name != TEXT
    }
    text, labels = None, []
    if TEXT in template.fields:
        taken = [*fields.values(), *settings.label_columns, side]
        text = role_column(table, "text", settings.text_column, hints.text_column, taken)
        fields[TEXT] = text
    elif settings.text_column is not None and settings.text_column not in fields.values():
        raise InputError(f"--data.template has no {PLAIN} for --data.text_column. Add it.")
    if labelled:
        labels = _label_columns(table, settings, hints, [text, side])
        if in_prompt := set(labels).intersection(fields.values()):
            label = in_prompt.pop()
            raise InputError(
                f'The column "{shown(label)}" is both the label and a part of the prompt, which '
                "would give the answer away. Change --data.label_column or --data.template."
            )
    resolved = replace(
        settings,
        text_column=text,
        label_column=labels or None,
        group_column=group,
        split_column=side,
        template=settings.template or PLAIN,
    )
    return resolved, [fields[name] for name in template.fields]


def _label_columns(
    table: Table, settings: DataSettings, hints: DatasetHints, taken: Sequence[str | None]
) -> list[str]:
    """One column, or one for each target, in the order of any probes that are trained."""
    known = list(hints.label_columns)
    given = settings.label_columns or (known if len(known) > 1 else [])
    if known and given and len(given) != len(known):
        raise InputError(
            f"The probes predict {listed(known)}. Pass as many columns as --data.label_column."
        )
    if sorted(map(name_key, given)) == sorted(map(name_key, known)):
        given = known if given else []
    preferred = next(iter(known), None)
    names: list[str | None] = [*given] or [None]
    return [role_column(table, "label", name, preferred, taken) for name in names]


def _with_texts(
    row_log: RowLog, ids: Sequence[int], template: Template, fields: Sequence[str]
) -> list[Example]:
    """The rows that have their `{text}`, or in a template without one, any of its fields."""
    table = row_log.table
    columns = [table.texts(column) for column in fields]
    needed = [template.fields.index(TEXT)] if TEXT in template.fields else range(len(fields))
    rows, empty, trimmed, gaps = [], [], 0, 0
    for row in ids:
        texts = tuple(column[row] for column in columns)
        bare = tuple(text.strip() for text in texts)
        if not any(bare[at] for at in needed):
            empty.append(row)
            continue
        trimmed += table.padded and bare != texts
        gaps += not all(bare)
        rows.append(Example(row, bare if table.padded else texts, 0))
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
