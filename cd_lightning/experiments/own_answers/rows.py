"""How the rows of a run on the LLM's own answers are loaded, before it has given any.

`label_kind` is all that the loading of rows knows of this experiment.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import RESPONSE, DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.catalogue import QUESTIONS
from cd_lightning.data.columns import named_column
from cd_lightning.data.examples import Example
from cd_lightning.data.label_kinds import LabelKind
from cd_lightning.data.nested import column_and_keys
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import Table, name_key
from cd_lightning.data.template import Template, braced
from cd_lightning.experiments.own_answers.choices import CHOICES, with_listed_choices
from cd_lightning.experiments.own_answers.references import references_in
from cd_lightning.experiments.own_answers.regraded import (
    as_it_was_written,
    grade_columns,
    grades_as_classes,
    input_column,
)
from cd_lightning.experiments.own_answers.settings import AnswerSettings

_CURE = "Pass one as --data.reference_column"


def label_kind(kind: LabelKind, settings: AnswerSettings) -> LabelKind:
    """How a run's rows get their labels, given its task's `kind`.

    A run without references needs this too, since its dataset may be a responses.csv.
    """
    if settings.reference_column:
        return _ByReferences(
            _read, kind.in_union, kind.union_columns, come_later=True, spans=[RESPONSE]
        )
    for name in members(settings.dataset):
        if name in QUESTIONS and not (settings.label_column or settings.answers):
            raise InputError(
                f"{name} has questions, and no labels. Pass --data.reference_column answer, to "
                "let the LLM answer them."
            )
    return _ByColumn(**vars(kind))


class _ByColumn(LabelKind):
    """A task's own labels, which may stand in a responses.csv."""

    def examples(self, table: Table, settings: DataSettings, known: Sequence[str]) -> Table:
        return super().examples(_prepared(table, settings), settings, known)

    def with_columns(
        self, table: Table, settings: DataSettings, in_prompt: Sequence[str], known: Sequence[str]
    ) -> DataSettings:
        return super().with_columns(table, _with_input_group(table, settings), in_prompt, known)

    def span_hint(self, span: str) -> str:
        return " The LLM's own response needs --data.reference_column." if span == RESPONSE else ""


class _ByReferences(LabelKind):
    """Labels that say whether the LLM's response to a row is right."""

    def columns(self, settings: DataSettings) -> list[str]:
        return [*settings.label_columns, AnswerSettings.of(settings).references]

    def examples(self, table: Table, settings: DataSettings, known: Sequence[str]) -> Table:
        return _prepared(table, settings)

    def with_columns(
        self, table: Table, settings: DataSettings, in_prompt: Sequence[str], known: Sequence[str]
    ) -> DataSettings:
        path = input_column(table, AnswerSettings.of(settings).references)
        name, keys = column_and_keys(table, path)
        column = named_column(table, name, _CURE)
        reference = ".".join([column, *keys])  # The keys lead into its cells: answer.aliases.
        grades = grade_columns(table, settings.label_columns)
        if reference in in_prompt:
            raise InputError(
                f'The column "{shown(reference)}" is both the reference and a part of the prompt, '
                "which would give the answer away. Change --data.reference_column or "
                "--data.template."
            )
        settings = _with_input_group(table, settings)
        found: dict[str, Any] = {"reference_column": reference, "label_column": grades or None}
        return replace(settings, **found)

    def grouped(self, rows: list[Example], template: Template) -> list[Example]:
        """Gives rows with the same question one group, whatever its case, spacing and context.

        The question is the field of that name, unless most rows share it. Else it is all fields.
        """
        questions = [label_key(row.text) for row in rows]
        for field, name in enumerate(template.fields):
            own = [label_key(row.texts[field]) for row in rows]
            if name_key(name) == "question" and max(Counter(own).values()) <= len(rows) / 10:
                questions = own
        counts = Counter(questions)
        return [
            replace(row, group=question) if counts[question] > 1 else row
            for row, question in zip(rows, questions, strict=True)
        ]


def _prepared(table: Table, settings: DataSettings) -> Table:
    """A source's table, with the field `{choices}` if its rows are multiple-choice questions."""
    table = as_it_was_written(table)
    given = AnswerSettings.of(settings).choices_column
    if given is None:
        return table
    sources = [CHOICES, *(given if isinstance(given, list) else [given])]
    fields = (name_key(name) for name in braced(settings.template or ""))
    if not any(field.startswith(tuple(map(name_key, sources))) for field in fields):
        raise InputError(
            "The prompts would not show the options of --data.choices_column. Put {choices} into "
            "the template, as in: --data.template $'{question}\\n{choices}\\nAnswer:'"
        )
    return with_listed_choices(table, given)


def _with_input_group(table: Table, settings: DataSettings) -> DataSettings:
    group = settings.group_column
    return replace(settings, group_column=group and input_column(table, group))


def _read(
    row_log: RowLog, rows: list[Example], settings: DataSettings, trained_on: Sequence[str] | None
) -> tuple[list[Example], list[str]]:
    """The rows that have a reference, and the two grades."""
    table = row_log.table
    name = AnswerSettings.of(settings).references
    if table.words is not None:
        raise InputError(
            f"Each row of {table.name} is a word, and no question. Leave out "
            "--data.reference_column."
        )
    references = references_in(table, settings)
    row_log.leave_out("without a reference", (row.id for row in rows if not references[row.id]))
    kept = [replace(row, references=references[row.id]) for row in rows if references[row.id]]
    if not kept:
        raise InputError(f'"{shown(name)}" is empty in every row of {table.name}. {_CURE}.')
    return kept, grades_as_classes(settings.positive_label, trained_on)
