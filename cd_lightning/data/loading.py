"""Loads a run's rows from a source: finds the columns, reads the labels, and picks the rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE, DataSettings
from cd_lightning.config.wording import counted, listed, shown
from cd_lightning.data.baseline_scores import with_baseline_scores
from cd_lightning.data.class_labels import check_enough
from cd_lightning.data.columns import matching, named_column, role_column
from cd_lightning.data.conversations import holds_conversations, with_conversations
from cd_lightning.data.examples import Example, Mark
from cd_lightning.data.label_kinds import CLASSES, LabelKind
from cd_lightning.data.marks import as_conversation, with_marks
from cd_lightning.data.pairs import PAIR
from cd_lightning.data.references import grouped_by_question, reference_column, with_references
from cd_lightning.data.regraded import grade_columns, grades_as_classes, input_column
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.sources import open_source
from cd_lightning.data.split import only_test_rows, sample, with_user_sides, with_word_controls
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
from cd_lightning.data.union import Member, join_datasets


@dataclass(frozen=True)
class TrainedDataset:
    """What trained probes know of their dataset, for reading other rows in the same way.

    Each column is used if the other rows have it.
    """

    classes: Sequence[str]
    text_column: str | None
    label_columns: Sequence[str]
    group_column: str | None
    chat_template: bool = True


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
        kind: That of the task's labels.
        table: Rows in memory, which stand in for the dataset.
        to_split: Whether the rows will be split for training. If so, a file without a header keeps
            the split that it has, unless the settings ask for another.
        labelled: Whether the rows need labels.
        whole_groups: Whether the sample under --data.limit keeps each group whole.
    """
    trained_on = hints.classes if hints else None
    row_log, ids, settings = _open_datasets(settings, kind, table, hints, labelled)
    table = row_log.table
    asks_for_split = (
        settings.folds or settings.repeats or settings.test_size != DataSettings.test_size
    )
    if to_split and not asks_for_split and not table.has_header and SPLIT in table.columns:
        settings = replace(settings, split_column=settings.split_column or SPLIT)
    template = parse_template(settings.template or PLAIN, table.columns)
    has_groups = bool(settings.group_column)  # With none, the user has chosen to have none.
    settings, fields = _resolve_columns(table, settings, template, hints, labelled)
    if settings.text_column is not None:
        # Probes that were trained without a chat template have read JSON strings as text.
        or_strings = settings.template == PLAIN and (hints is None or hints.chat_template)
        if holds_conversations(table, settings.text_column, or_strings):
            table = with_conversations(table, settings.text_column)
            row_log.table = table
            template, settings = as_conversation(template, settings)
    rows = _rows_with_texts(row_log, ids, template, fields)
    classes = list(trained_on or ())
    if labelled and settings.reference_column:  # The labels come once the LLM has answered.
        rows = with_references(row_log, rows, settings.reference_column)
        classes = grades_as_classes(settings.positive_label, trained_on)
        if to_split and not (settings.split_column or has_groups):
            rows = grouped_by_question(rows, template)
    elif labelled:
        rows, classes = kind.read(row_log, rows, settings, trained_on)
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
        check_enough(row_log, rows, chosen, [] if settings.reference_column else classes)
    beyond_limit = {row.id for row in rows} - {row.id for row in chosen}
    row_log.leave_out("beyond --data.limit", beyond_limit, by_choice=True)
    if hints is not None and not matching(table.columns, settings.span_start_column or ""):
        settings = replace(settings, span_start_column=None)  # Only the training file had it.
    chosen = with_subjects(row_log, chosen, fields, settings)
    chosen, settings = with_marks(table, chosen, template, settings)
    if settings.baseline_column is not None:
        chosen = with_baseline_scores(table, chosen, settings.baseline_column)
    if table.words is not None:
        chosen = with_word_controls(chosen, settings.seed)
    return LabelledRows(chosen, classes, template, settings, row_log)


def _open_datasets(
    settings: DataSettings,
    kind: LabelKind,
    table: Table | None,
    hints: TrainedDataset | None,
    labelled: bool,
) -> tuple[RowLog, list[int], DataSettings]:
    """Opens the dataset as `open_source` does, or the datasets of a union as one table."""
    trained_columns = [hints.text_column, *hints.label_columns] if hints else []
    trained_on = hints.classes if hints else None
    classes_of_lines = None if labelled else trained_on
    datasets = members(settings.dataset) if table is None else [settings.dataset]
    sources = [
        open_source(replace(settings, dataset=name), table, trained_columns, classes_of_lines)
        for name in datasets
    ]
    if len(sources) == 1:
        return sources[0]
    union_members = [_union_member(*source, hints, labelled) for source in sources]
    labels = kind.in_union(settings, trained_on or ())
    row_log, settings = join_datasets(union_members, settings, labels)
    return row_log, list(range(len(row_log.table))), settings


def _union_member(
    row_log: RowLog,
    ids: list[int],
    settings: DataSettings,
    hints: TrainedDataset | None,
    labelled: bool,
) -> Member:
    template = parse_template(settings.template or PLAIN, row_log.table.columns)
    settings, fields = _resolve_columns(row_log.table, settings, template, hints, labelled)
    return Member(row_log.table, ids, settings, template, fields)


def _resolve_columns(
    table: Table,
    settings: DataSettings,
    template: Template,
    hints: TrainedDataset | None,
    labelled: bool,
) -> tuple[DataSettings, list[str]]:
    """The settings with each column as the table names it, and each template field's column."""
    hints = hints or TrainedDataset((), None, (), None)
    group = settings.group_column or table.group_column
    if group is None and hints.group_column and matching(table.columns, hints.group_column):
        group = hints.group_column
    if group is not None and group not in NONE and labelled:
        group = input_column(table, group)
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
    reference = settings.reference_column
    if reference is not None and labelled:
        reference = reference_column(table, input_column(table, reference))
    baseline = settings.baseline_column if labelled else None
    if baseline is not None:
        baseline = named_column(table, baseline, "Pass one as --data.baseline_column")
    text = None
    labels = []
    if TEXT in template.fields:
        taken = [*fields.values(), *settings.label_columns, side, reference]
        text = role_column(table, "text", settings.text_column, hints.text_column, taken)
        fields[TEXT] = text
    elif settings.text_column is not None and settings.text_column not in fields.values():
        raise InputError(f"--data.template has no {PLAIN} for --data.text_column. Add it.")
    if labelled and reference is not None:
        labels = grade_columns(table, settings.label_columns)
        if reference in fields.values():
            raise InputError(
                f'The column "{shown(reference)}" is both the reference and a part of the prompt, '
                "which would give the answer away. Change --data.reference_column or "
                "--data.template."
            )
    elif labelled:
        labels = _label_columns(table, settings, hints, [text, side])
        if in_prompt := [name for name in labels if name in fields.values()]:
            label = in_prompt[0]
            raise InputError(
                f'The column "{shown(label)}" is both the label and a part of the prompt, which '
                "would give the answer away. Change --data.label_column or --data.template."
            )
    resolved = replace(
        settings,
        text_column=text,
        label_column=labels or None,
        reference_column=reference,
        baseline_column=baseline,
        group_column=group,
        split_column=side,
        template=settings.template or PLAIN,
    )
    return resolved, [fields[name] for name in template.fields]


def _label_columns(
    table: Table, settings: DataSettings, hints: TrainedDataset, taken: Sequence[str | None]
) -> list[str]:
    """The label column, or one for each target, in the order of any trained probes' targets."""
    known = list(hints.label_columns)
    given = settings.label_columns
    if not given and len(known) > 1:
        given = known
    if known and given and len(given) != len(known):
        raise InputError(
            f"The probes predict {listed(known)}. Pass as many columns as --data.label_column."
        )
    if given and sorted(map(name_key, given)) == sorted(map(name_key, known)):
        given = known
    preferred = next(iter(known), None)
    names: list[str | None] = [*given] or [None]
    return [role_column(table, "label", name, preferred, taken) for name in names]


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
