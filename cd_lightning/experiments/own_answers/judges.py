"""What grades a run's responses: our grader, a file's column, a function, or an earlier run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, differences, values
from cd_lightning.config.wording import shown
from cd_lightning.data.examples import Example
from cd_lightning.data.loading import LabelledRows
from cd_lightning.experiments.own_answers.choices import choices_in
from cd_lightning.experiments.own_answers.grading import Grader
from cd_lightning.experiments.own_answers.record import BY_COLUMN, BY_FUNCTION, BY_LETTER
from cd_lightning.experiments.own_answers.references import holds_lists, references_in
from cd_lightning.experiments.own_answers.regraded import as_grade, given_grades
from cd_lightning.experiments.own_answers.settings import AnswerSettings
from cd_lightning.llm.generation.endings import Response
from cd_lightning.runs.plan import DraftPlan
from cd_lightning.runs.planning import resolved_settings

# In a checkpoint: the run's grades by row id, and the name of what gave them.
GRADES_KEY = "own_grades"
GRADER_KEY = "grader"
_GRADING_FLAGS = ("reference_column", "choices_column", "grader", "label_column")


@dataclass(frozen=True)
class Judge:
    """Grades the responses of one run.

    Attributes:
        name: As `ResponseSummary.grader` has it.
        grade: Whether a row's response is right. None means unclear.
        chance: Where there are options, the share of the rows that a random one would get right.
        stored: By row id, the grades that an earlier run gave these very rows. They stand.
    """

    name: str
    grade: Callable[[Example, Response], bool | None]
    chance: float | None = None
    stored: dict[int, bool | None] | None = None


def judge_of(draft: DraftPlan) -> Judge:
    rows = draft.loaded
    kept = draft.trained.kept if draft.trained else {}
    stored = kept.get(GRADES_KEY)
    name = kept.get(GRADER_KEY, BY_FUNCTION)
    if stored is not None and name == BY_FUNCTION:
        if draft.splitter:
            return Judge(name, lambda *_: None, stored=stored)
        if not rows.settings.label_column:
            raise InputError(
                "The run's responses were graded by a function of yours, which `test` cannot call. "
                "Probe these rows with the same grade=, and pass that run's responses.csv."
            )
    if function := draft.context.in_memory.functions.get("grade"):
        return _by_function(rows, function)
    ours = _by_references(draft)
    if rows.settings.label_column:
        return replace(_by_column(rows), chance=ours.chance)
    if stored is not None and draft.splitter and _is_asked_alike(draft):
        return replace(ours, name=name, stored=stored)
    return ours


def _is_asked_alike(draft: DraftPlan) -> bool:
    """Whether the rows of trained probes are asked and graded with the flags of their run."""
    assert draft.trained is not None
    now = resolved_settings(draft)
    flags = values(now, Tag.PORTABLE) | {name: getattr(now, name) for name in _GRADING_FLAGS}
    return not differences(flags, vars(draft.trained.settings))


def _by_references(draft: DraftPlan) -> Judge:
    rows = draft.loaded
    settings = AnswerSettings.of(rows.settings)
    table = rows.row_log.table
    chance = None
    if settings.choices_column:
        choices = choices_in(table, settings.choices_column)
        chance = fmean(len(row.references) / len(choices[row.id].texts) for row in rows.rows)
    if settings.picks_letter:
        return Judge(BY_LETTER, lambda row, said: said.text[-1] in row.references, chance)
    # All rows of the file choose the grader, so that a sample is graded as the whole is.
    grader = Grader(references_in(table, rows.settings), settings.grader)

    def grade(row: Example, response: Response) -> bool | None:
        prompt = draft.extractor.llm.tokenizer.decode(response.prompt)
        return grader.is_right(response.answer, row.references, prompt)

    return Judge(grader.name, grade, chance or grader.chance)


def _by_function(rows: LabelledRows, function: Callable[[str, Any], object]) -> Judge:
    """A user's `grade=`. It gets a row's reference as the data has it: a text, or a list."""
    table = rows.row_log.table
    as_lists = holds_lists(table, rows.settings)

    def grade(row: Example, response: Response) -> bool | None:
        found = function(response.text, list(row.references) if as_lists else row.references[0])
        is_right = as_grade(found)
        if is_right is None and found is not None:
            raise InputError(
                f"grade gave {shown(repr(found))} for {table.place(row.id)}. Let it return True "
                "for a right response, False for a wrong one, or None to leave the row out."
            )
        return is_right

    return Judge(BY_FUNCTION, grade)


def _by_column(rows: LabelledRows) -> Judge:
    column = str(rows.settings.label_column)
    grades = given_grades(rows.row_log.table, column)
    rows.row_log.notes.append(
        f'The grades are those in "{shown(column)}". --data.label_column none grades anew.'
    )
    return Judge(BY_COLUMN, lambda row, _: grades[row.id])
