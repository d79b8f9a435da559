"""The LLM's graded responses, and the file responses.csv that lists them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cd_lightning.config.wording import shown
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.columns import matching
from cd_lightning.data.examples import Example
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.spellings import TEST, TRAIN
from cd_lightning.data.split import Split
from cd_lightning.data.writers import Cell, as_csv, input_columns
from cd_lightning.experiments.own_answers.grading.statements import final_answer
from cd_lightning.experiments.own_answers.record import ResponseSummary
from cd_lightning.experiments.own_answers.regraded import GRADES, UNCLEAR, is_responses_file
from cd_lightning.experiments.own_answers.settings import AnswerSettings
from cd_lightning.llm.generation.endings import Response


@dataclass(frozen=True)
class OwnAnswers:
    """The LLM's graded responses.

    Attributes:
        rows: All rows that were answered.
        responses: By row id.
        grades: By row id, whether the response is right. None means unclear.
    """

    rows: LabelledRows
    responses: Mapping[int, Response]
    grades: Mapping[int, bool | None]
    summary: ResponseSummary

    def label(self, row: Example) -> str:
        grade = self.grades[row.id]
        return UNCLEAR if grade is None else GRADES[grade]

    def in_words(self, row: Example) -> str:
        """A row's response and its grade, on one short line."""
        response = self.responses[row.id]
        said = response.answer or response.text
        if len(said) > 36:  # The answer comes last.
            said = f"{said[:11]}...{said[-22:]}"
        wanted = shown(" | ".join(map(final_answer, row.references)), 24)
        return f'answered "{shown(said)}": {self.label(row)} (reference: "{wanted}")'

    def as_csv(self, split: Split | None = None) -> bytes:
        """responses.csv. A row that is on neither side of the `split` has an empty cell there.

        With folds, the sides are those of the first fold, so that they can serve as a split.
        """
        rows = self.rows.rows
        split = split or Split([], [])
        tested = [row for row in split.test if not (split.train and split.folds.get(row.id))]
        sides = {row.id: TRAIN for row in split.train} | {row.id: TEST for row in tested}
        ours: dict[str, Sequence[Cell]] = {
            "response": [self.responses[row.id].text for row in rows],
            "reference": [_as_cell(row.references) for row in rows],
            "label": list(map(self.label, rows)),
            "confidence": [self.responses[row.id].confidence for row in rows],
            "group": [row.group for row in rows],
            "split": [sides.get(row.id) for row in rows],
        }
        if split.folds:
            ours["fold"] = [split.folds.get(row.id) for row in rows]
        inputs = {}
        for name, cells in self._inputs(["id", *ours]).items():
            inputs[name] = [self._as_read(cells[row.id]) for row in rows]
        return as_csv({"id": [row.id for row in rows], **inputs, **ours})

    def _as_read(self, cell: Cell) -> Cell:
        """A cell as the prompts had it, so that this file gives the same ones."""
        return cell.strip() if isinstance(cell, str) and self.rows.row_log.table.padded else cell

    def _inputs(self, taken: Sequence[str]) -> dict[str, Sequence[Cell]]:
        """The input's columns, less those that ours repeat or replace."""
        settings = AnswerSettings.of(self.rows.settings)
        table = self.rows.row_log.table
        if is_confidential(settings.dataset):
            return {}
        roles = {"reference": settings.reference_column, "group": settings.group_column}
        roles["split"] = settings.split_column
        replaced = [column for name, column in roles.items() if column == name]
        if is_responses_file(table):
            replaced += [column for name in taken for column in matching(table.columns, name)]
        return input_columns(table, taken, replaced)


def _as_cell(references: Sequence[str]) -> str:
    return references[0] if len(references) == 1 else json.dumps(references, ensure_ascii=False)
