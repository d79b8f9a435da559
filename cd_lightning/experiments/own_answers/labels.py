"""Turns the LLM's own responses into a run's labels, and into responses.csv."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cd_lightning.base.files import write_together
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import RESPONSE
from cd_lightning.config.wording import counted, listed, shown
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.columns import matching
from cd_lightning.data.examples import Example
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.spellings import TEST, TRAIN
from cd_lightning.data.split import Split
from cd_lightning.data.writers import Cell, as_csv, input_columns
from cd_lightning.experiments.own_answers.grading import Grader, comparable
from cd_lightning.experiments.own_answers.record import RESPONSES, ResponseSummary
from cd_lightning.experiments.own_answers.references import holds_lists, references_in
from cd_lightning.experiments.own_answers.regraded import (
    GRADES,
    as_grade,
    given_grades,
    is_responses_file,
)
from cd_lightning.experiments.own_answers.settings import AnswerSettings
from cd_lightning.llm.generation.endings import Response
from cd_lightning.runs.files import new_folder
from cd_lightning.runs.plan import Context, DraftPlan
from cd_lightning.runs.planning import responses_to
from cd_lightning.store.responses import Responses

# A run stops if one grade has fewer rows than this, or is both a small share and few.
FEWEST_ROWS = 5
SMALL_SHARE = 0.05
FEW_ROWS = 25
FIRST_RESPONSES = 5
OWN_GRADES = "own_grades"  # In a checkpoint: those of a function, which a later run cannot call.
MOST_CHANGED = 0.2  # If more of a file's responses differ from the LLM's, they are another LLM's.
MANY_CUT_OFF = 0.1
_AGAINST_EMPTY = (
    'End --data.template where an answer begins, as in "Q: {question} A:", or for a chat model '
    "pass --data.chat_template true."
)
Grade = Callable[[Example, str], bool | None]
"""Whether a row's response is right. None leaves the row out."""


def answered(draft: DraftPlan) -> DraftPlan:
    """Lets the LLM respond, and labels the rows by the grades. All ranks must call it together."""
    group = draft.context.group
    reads_response = draft.given.reads_response
    if not draft.is_labelled and not reads_response:
        return draft
    own_grade = group.on_each(lambda: _own_grade(draft))
    made = responses_to(draft)
    responses = {row.id: made.by_prompt[draft.prompts[row.id]] for row in draft.loaded.rows}
    draft = replace(draft, responses=responses, notices=draft.notices + made.notices)

    def finish() -> DraftPlan:
        labelled = _graded(draft, made, own_grade) if draft.is_labelled else draft
        readable = _with_responses_read(labelled) if reads_response else labelled
        return replace(readable, described=_first_responses(readable))

    try:
        return group.on_each(finish)
    except InputError:
        draft.extractor.llm.release()
        raise


@dataclass(frozen=True)
class OwnAnswers:
    """The LLM's graded responses.

    Attributes:
        rows: All rows that were graded, with their labels.
        responses: By row id.
    """

    rows: LabelledRows
    responses: Mapping[int, Response]
    summary: ResponseSummary

    def is_right(self, row: Example) -> bool:
        return self.rows.classes[row.stratum] == GRADES[1]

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
            "label": [self.rows.classes[row.label] for row in rows],
            "confidence": [self.responses[row.id].confidence for row in rows],
            "group": [row.group for row in rows],
            "split": [sides.get(row.id) for row in rows],
        }
        if split.folds:
            ours["fold"] = [split.folds.get(row.id) for row in rows]
        inputs = self._inputs(["id", *ours])
        own_inputs = {name: [cells[row.id] for row in rows] for name, cells in inputs.items()}
        return as_csv({"id": [row.id for row in rows], **own_inputs, **ours})

    def check_both_grades(self, context: Context) -> None:
        """Refuses to train where nearly all responses have one grade, and saves them to look at."""
        summary = self.summary
        rarer = min(summary.n_right, summary.n_rows - summary.n_right)
        if rarer >= FEWEST_ROWS and (rarer >= FEW_ROWS or rarer >= SMALL_SHARE * summary.n_rows):
            return
        if context.group.rank != 0:  # All ranks raise the error of the first.
            return
        if context.logs is None:
            folder = Path(tempfile.mkdtemp(prefix="responses_"))
        else:
            folder = new_folder(context.logs, "responses_")
        write_together(folder, {RESPONSES: self.as_csv()})
        raise InputError(
            f"{summary.n_right:,} of {counted(summary.n_rows, 'response')} are right, which leaves "
            f"too few {GRADES[summary.n_right == rarer]} ones for a probe to learn from. "
            f"{self._example_of(summary.share_right > 0.5)}{_cure(summary)} The responses are in "
            f"{folder / RESPONSES}."
        )

    def _example_of(self, is_right: bool) -> str:
        """A sentence with the first response of one grade, and its references."""
        if is_confidential(self.rows.settings.dataset):
            return ""
        row = next(row for row in self.rows.rows if self.is_right(row) == is_right)
        place = self.rows.row_log.table.place(row.id)
        response = shown(self.responses[row.id].text, 40)
        wanted = shown(" | ".join(row.references), 40)
        return f'In {place} the LLM answered "{response}", for "{wanted}". '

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


def _own_grade(draft: DraftPlan) -> Grade | None:
    """The user's function, or on the rows of an earlier run the grades that it gave then."""
    grades = draft.trained.kept.get(OWN_GRADES) if draft.trained else None
    if grades is not None and draft.splitter:
        return lambda row, _: grades.get(row.id)
    if grades is not None and draft.is_labelled and not draft.loaded.settings.label_column:
        raise InputError(
            "The run's responses were graded by a function of yours, which `test` cannot call. "
            "Probe these rows with the same grade=, and pass that run's responses.csv."
        )
    function = draft.context.in_memory.functions.get("grade")
    return _by_function(draft.loaded, function) if function else None


def _graded(draft: DraftPlan, made: Responses, own_grade: Grade | None) -> DraftPlan:
    """Labels the rows by their responses: with `own_grade`, the file's grades or the references."""
    rows = draft.loaded
    by_id = draft.responses
    row_log = rows.row_log
    if own_grade is not None:
        grader = "function"
        grade = own_grade
    elif rows.settings.label_column:
        rows = _with_same_responses(rows, by_id)
        grader = "column"
        grade = _by_column(rows)
    else:
        grader = "references"
        grade = _by_references(draft)
    grades = {row.id: grade(row, by_id[row.id].text) for row in rows.rows}
    row_log.leave_out("without a grade", (row for row in grades if grades[row] is None))
    labelled = [
        replace(row, label=rows.classes.index(GRADES[is_right]))
        for row in rows.rows
        if (is_right := grades[row.id]) is not None
    ]
    if not labelled:
        raise InputError(f"No row of {row_log.table.name} has a grade. Give each right or wrong.")
    used = [by_id[row.id] for row in labelled]
    summary = ResponseSummary(
        n_rows=len(labelled),
        n_right=sum(map(bool, grades.values())),
        n_cut_off=sum(each.is_cut_off for each in used),
        n_empty=sum(not each.text for each in used),
        grader=grader,
        generated=made.generated,
        seconds=made.seconds,
    )
    answers = OwnAnswers(replace(rows, rows=labelled), by_id, summary)
    if draft.splitter:
        answers.check_both_grades(draft.context)
    given = {row.id: answers.is_right(row) for row in labelled} if own_grade else None
    return replace(
        draft.with_rows(labelled),
        notices=draft.notices + _cut_off_notices(answers),
        remarks=[*draft.remarks, summary.tally],
        extras={**draft.extras, summary.key: answers},
        kept={**draft.kept, OWN_GRADES: given},
    )


def _with_responses_read(draft: DraftPlan) -> DraftPlan:
    """Appends each response to its prompt, as the span that is read. Empty ones are left out."""
    rows = draft.loaded.rows
    empty = [row.id for row in rows if not draft.responses[row.id].words]
    draft.loaded.row_log.leave_out("whose response is empty", empty)
    rows = [row for row in rows if draft.responses[row.id].words]
    if not rows:
        raise InputError(f"Every response is empty. {_AGAINST_EMPTY}")
    tokenized = {}
    for row in rows:
        asked = draft.tokenized[row.id]
        response = draft.responses[row.id]
        words = response.words
        tokenized[row.id] = replace(
            asked,
            ids=(*asked.ids, *response.ids[: words.stop]),
            span=range(len(asked.ids) + words.start, len(asked.ids) + words.stop),
            texts=(*asked.texts, response.text),  # For the bag of words.
        )
    return replace(draft.with_rows(rows), tokenized=tokenized)


def _first_responses(draft: DraftPlan) -> list[str]:
    """For the first few prompts, a line with the texts and one with the response and its grade."""
    loaded = draft.loaded
    distinct = {draft.prompts[row.id]: row for row in reversed(loaded.rows)}
    rows = sorted(distinct.values(), key=lambda row: row.id)[:FIRST_RESPONSES]
    lines = []
    for row, question in zip(rows, loaded.described(rows, with_labels=False), strict=True):
        line = f'  answered "{shown(draft.responses[row.id].text, 36)}"'
        if draft.is_labelled:
            line += f': {loaded.classes[row.label]}, for "{shown(" | ".join(row.references), 24)}"'
        lines += [question, line]
    return lines


def _by_function(rows: LabelledRows, function: Callable[[str, Any], object]) -> Grade:
    """A user's `grade=`. It gets a row's reference as the data has it: a text, or a list."""
    table = rows.row_log.table
    as_lists = holds_lists(table, AnswerSettings.of(rows.settings).references)

    def grade(row: Example, response: str) -> bool | None:
        found = function(response, list(row.references) if as_lists else row.references[0])
        is_right = as_grade(found)
        if is_right is None and found is not None:
            raise InputError(
                f"grade gave {shown(repr(found))} for {table.place(row.id)}. Let it return True "
                "for a right response, False for a wrong one, or None to leave the row out."
            )
        return is_right

    return grade


def _by_references(draft: DraftPlan) -> Grade:
    rows = draft.loaded
    # All rows of the file decide what the options are, so that a sample is graded as the whole is.
    grader = Grader(references_in(rows.row_log.table, AnswerSettings.of(rows.settings).references))
    if grader.options:
        rows.row_log.notes.append(
            f"The references are a few options ({listed(grader.options)}), so the first that a "
            "response names counts."
        )
    prompts = map(draft.extractor.llm.tokenizer.decode, draft.prompts.values())
    is_reasoning = any(each.rfind("<think>") > each.rfind("</think>") for each in prompts)
    opening = "<think>" if is_reasoning else ""  # The prompts have opened it for the response.
    return lambda row, response: grader.is_right(opening + response, row.references)


def _by_column(rows: LabelledRows) -> Grade:
    column = str(rows.settings.label_column)
    grades = given_grades(rows.row_log.table, column)
    rows.row_log.notes.append(
        f'The grades are those in "{shown(column)}". --data.label_column none grades anew.'
    )
    return lambda row, _: grades[row.id]


def _with_same_responses(rows: LabelledRows, responses: Mapping[int, Response]) -> LabelledRows:
    """Leaves out the rows whose grade in the file is of another response than the LLM gives."""
    table = rows.row_log.table
    if not matching(table.columns, RESPONSE):
        return rows
    then = table.texts(matching(table.columns, RESPONSE)[0])
    changed = {
        row.id
        for row in rows.rows
        if comparable(then[row.id]) != comparable(responses[row.id].text)
    }
    if len(changed) > MOST_CHANGED * len(rows.rows):
        first = min(changed)
        raise InputError(
            f"The grades in {table.name} are of other responses than the LLM gives, in "
            f'{counted(len(changed), "row")}: {table.place(first)} has "{shown(then[first])}", and '
            f'the LLM says "{shown(responses[first].text)}". Pass the --data.llm, --data.template '
            "and --data.max_new_tokens that made the file, or --data.label_column none to grade "
            "the new responses."
        )
    rows.row_log.leave_out("whose grade is of another response", changed)
    return replace(rows, rows=[row for row in rows.rows if row.id not in changed])


def _cut_off_notices(answers: OwnAnswers) -> list[Notice]:
    """The warning that many responses may be graded wrong only because they were cut off."""
    wrong = [row for row in answers.rows.rows if not answers.is_right(row)]
    count = sum(answers.responses[row.id].is_cut_off for row in wrong)
    if answers.summary.grader == "column" or count <= MANY_CUT_OFF * len(wrong):
        return []
    message = (
        f"{count:,} of the {counted(len(wrong), 'wrong response')} were cut off at "
        f"{counted(answers.rows.settings.max_new_tokens, 'token')}, and may not have come to their "
        "answer. Look at responses.csv. Raise --data.max_new_tokens, or ask for short answers in "
        "--data.template."
    )
    return [Notice("responses_cut_off", message)]


def _cure(summary: ResponseSummary) -> str:
    if summary.share_right > 0.5:
        return "Add harder questions, or pass a smaller --data.llm."
    if summary.n_empty > summary.n_rows / 2:
        return f"{summary.n_empty:,} are empty. {_AGAINST_EMPTY}"
    cure = (
        "Check --data.reference_column, put a few solved examples into --data.template, add easier "
        "questions, or pass a larger --data.llm."
    )
    if summary.n_cut_off > summary.n_rows / 2:
        return f"{summary.n_cut_off:,} were cut off, so try a higher --data.max_new_tokens. {cure}"
    return cure


def _as_cell(references: Sequence[str]) -> str:
    return references[0] if len(references) == 1 else json.dumps(references, ensure_ascii=False)
