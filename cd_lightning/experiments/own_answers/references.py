"""Reads each row's right answers, by which the LLM's own responses are graded.

`label_kind` is all that the loading of rows knows of it.
"""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import RESPONSE, DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.catalogue import QUESTIONS
from cd_lightning.data.columns import matching, named_column
from cd_lightning.data.examples import Example
from cd_lightning.data.label_kinds import LabelKind
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import Table, array_as_list, as_text, name_key
from cd_lightning.data.template import Template
from cd_lightning.experiments.own_answers.regraded import (
    as_it_was_written,
    grade_columns,
    grades_as_classes,
    input_column,
)
from cd_lightning.experiments.own_answers.settings import AnswerSettings

_CURE = "Pass one as --data.reference_column"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A list of texts as JSON, pandas and NumPy write it into a cell. NumPy has no commas.
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:(?:{_QUOTED})\s*(?:,\s*)?)*\]", re.DOTALL)


def label_kind(kind: LabelKind, settings: AnswerSettings) -> LabelKind:
    """How a run's rows get their labels, given its task's `kind`.

    A run without references needs this too, since its dataset may be a responses.csv.
    """
    if settings.reference_column:
        return _ByReferences(
            _read, kind.in_union, kind.union_columns, come_later=True, spans=[RESPONSE]
        )
    for name in members(settings.dataset):
        if name in QUESTIONS and not settings.label_column:
            raise InputError(
                f"{name} has questions, and no labels. Pass --data.reference_column answer, to "
                "let the LLM answer them."
            )
    return _ByColumn(**vars(kind))


class _ByColumn(LabelKind):
    """A task's own labels, which may stand in a responses.csv."""

    def examples(self, table: Table, settings: DataSettings, known: Sequence[str]) -> Table:
        return super().examples(as_it_was_written(table), settings, known)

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
        return as_it_was_written(table)

    def with_columns(
        self, table: Table, settings: DataSettings, in_prompt: Sequence[str], known: Sequence[str]
    ) -> DataSettings:
        column, keys = _column_and_keys(
            table, input_column(table, AnswerSettings.of(settings).references)
        )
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


def _with_input_group(table: Table, settings: DataSettings) -> DataSettings:
    group = settings.group_column
    return replace(settings, group_column=group and input_column(table, group))


def references_in(table: Table, name: str) -> list[tuple[str, ...]]:
    """Every row's references, which are none where its cell is empty."""
    column, keys = _column_and_keys(table, name)
    found = []
    for row, cell in enumerate(table.cells_of(column)):
        where = table.cell_name(column, row)
        texts = (each.strip() for each in _texts(cell, keys, where, name))
        found.append(tuple(dict.fromkeys(filter(None, texts))))
    return found


def holds_lists(table: Table, name: str) -> bool:
    """Whether any row has its references as a list, even of one."""
    column, keys = _column_and_keys(table, name)
    return any(isinstance(_inside(cell, keys), list) for cell in table.cells_of(column))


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
    references = references_in(table, name)
    row_log.leave_out("without a reference", (row.id for row in rows if not references[row.id]))
    kept = [replace(row, references=references[row.id]) for row in rows if references[row.id]]
    if not kept:
        raise InputError(f'"{shown(name)}" is empty in every row of {table.name}. {_CURE}.')
    return kept, grades_as_classes(settings.positive_label, trained_on)


def _column_and_keys(table: Table, name: str) -> tuple[str, list[str]]:
    """The longest part of a dotted name that is a column, and the rest."""
    parts = name.split(".")
    for end in range(len(parts), 0, -1):
        column = ".".join(parts[:end])
        if matching(table.columns, column):
            return named_column(table, column, _CURE), parts[end:]
    return named_column(table, name, _CURE), []


def _texts(cell: object, keys: Sequence[str], where: str, name: str) -> list[str]:
    try:
        value = _inside(cell, keys)
    except (KeyError, TypeError):
        raise InputError(
            f'{where} has no field "{shown(".".join(keys))}". Check --data.reference_column, or '
            "save the rows as JSON Lines, which keeps nested fields."
        ) from None
    texts = []
    for item in value if isinstance(value, list) else [value]:
        text = as_text(item)
        if text is None:
            cure = "Pass a column of texts or of lists of texts as --data.reference_column"
            if isinstance(item, Mapping) and item:
                fields = ", ".join(shown(f"{name}.{key}") for key in item)
                cure = f"Pass one of its fields as --data.reference_column: {fields}"
            raise InputError(f"{where} holds a {type(item).__name__}, and no answer. {cure}.")
        texts.append(text)
    return texts


def _inside(cell: object, keys: Sequence[str]) -> object:
    """What some keys lead to in a cell. In a list, they lead into each of its items."""
    value = _parsed(cell)
    if isinstance(value, list):
        items = [_inside(each, keys) if keys else each for each in value]
        return [each for item in items for each in (item if isinstance(item, list) else [item])]
    if not keys or as_text(value) == "":
        return value
    if not isinstance(value, Mapping):
        raise TypeError
    return _inside(value[keys[0]], keys[1:])


def _parsed(cell: object) -> object:
    """A cell with any array as a list, and any list or object that was saved as text restored."""
    cell = list(cell) if isinstance(cell, set) else array_as_list(cell)
    if not isinstance(cell, str) or not re.match(r"\s*(\[\s*[]'\"{]|\{\s*['\"])", cell):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a backslash that escapes nothing.
        if _LIST_OF_TEXTS.fullmatch(cell.strip()):
            return [ast.literal_eval(each) for each in re.findall(_QUOTED, cell, re.DOTALL)]
        return ast.literal_eval(cell.strip())
    return cell
