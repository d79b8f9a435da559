"""The step that lets the LLM respond, and turns the grades of its responses into a run's labels."""

import random
from collections.abc import Mapping
from dataclasses import replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import RESPONSE
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.class_labels import FEWEST_ROWS
from cd_lightning.data.columns import matching
from cd_lightning.data.examples import Example
from cd_lightning.data.loading import LabelledRows
from cd_lightning.experiments.own_answers.asking import responses_to
from cd_lightning.experiments.own_answers.doubts import (
    AGAINST_EMPTY,
    check_both_grades,
    check_grades,
    cut_off_notices,
)
from cd_lightning.experiments.own_answers.graded import OwnAnswers
from cd_lightning.experiments.own_answers.grading.words import spelled
from cd_lightning.experiments.own_answers.judges import GRADER_KEY, GRADES_KEY, Judge, judge_of
from cd_lightning.experiments.own_answers.record import BY_COLUMN, ResponseSummary
from cd_lightning.llm.generation.endings import Response
from cd_lightning.runs.plan import DraftPlan

FIRST_LOOK = 100  # So many rows are answered and checked first, if there are twice as many.
FIRST_RESPONSES = 5
MOST_CHANGED = 0.2  # If more of a file's responses differ from the LLM's, they are another LLM's.


def answered(draft: DraftPlan) -> DraftPlan:
    """Lets the LLM respond, and labels the rows by the grades. All ranks must call it together."""
    reads_response = draft.given.reads_response
    if not draft.is_labelled and not reads_response:
        return draft
    try:
        found = _labelled(draft) if draft.is_labelled else _with_responses(draft)[0]
        if reads_response:
            return draft.context.group.on_each(lambda: _with_responses_read(found))
        return found
    except InputError:
        draft.extractor.llm.release()
        raise


def _labelled(draft: DraftPlan) -> DraftPlan:
    group = draft.context.group
    judge = group.on_each(lambda: judge_of(draft))
    draft = group.on_each(lambda: _without_cut_prompts(draft, judge))
    rows = random.Random(0).sample(draft.loaded.rows, len(draft.loaded.rows))
    answers = None
    if len(rows) > 2 * FIRST_LOOK and judge.name != BY_COLUMN:
        first, answers = _graded(draft.with_rows(rows[:FIRST_LOOK]), judge, None)
        check_grades(first, judge, answers, slack=2)
        draft = replace(draft, notices=first.notices)
    draft, answers = _graded(draft.with_rows(rows), judge, answers)
    check_grades(draft, judge, answers, slack=1)
    labelled = group.on_each(lambda: _with_labels(answers))
    if draft.splitter:
        check_both_grades(draft, answers)
    grades = None if judge.name == BY_COLUMN else dict(answers.grades)
    return replace(
        draft.with_rows(labelled),
        notices=draft.notices + cut_off_notices(draft, answers),
        described=_first_responses(answers),
        remarks=[*draft.remarks, answers.summary.tally],
        extras={**draft.extras, ResponseSummary.key: answers},
        kept={**draft.kept, GRADES_KEY: grades, GRADER_KEY: judge.name},
    )


def _without_cut_prompts(draft: DraftPlan, judge: Judge) -> DraftPlan:
    """Leaves out the rows whose question had to be cut, unless an earlier run has graded them."""
    cut = {row.id for row in draft.loaded.rows if draft.tokenized[row.id].is_cut}
    cut.difference_update(judge.stored or ())
    if not cut:
        return draft
    rows = [row for row in draft.loaded.rows if row.id not in cut]
    if len(rows) < FEWEST_ROWS:
        raise InputError(
            f"All prompts but {len(rows)} are too long to be asked whole. Lower "
            "--data.max_new_tokens, raise any --data.max_tokens, or shorten --data.template."
        )
    draft.loaded.row_log.leave_out("whose prompt is too long to be asked whole", cut)
    notices = [each for each in draft.notices if each.code != "truncated"]
    return replace(draft.with_rows(rows), notices=notices)


def _with_responses(draft: DraftPlan) -> tuple[DraftPlan, int, float]:
    """The draft with its rows' responses, the number that were not stored, and their seconds."""
    made = responses_to(draft)
    responses = {row.id: each for row, each in zip(draft.loaded.rows, made.each, strict=True)}
    notices = list(dict.fromkeys(draft.notices + made.notices))
    return replace(draft, responses=responses, notices=notices), made.generated, made.seconds


def _graded(
    draft: DraftPlan, judge: Judge, earlier: OwnAnswers | None
) -> tuple[DraftPlan, OwnAnswers]:
    """Answers and grades the draft's rows. Those of an `earlier` look are not graded again."""
    draft, generated, seconds = _with_responses(draft)
    known = {**(judge.stored or {}), **(earlier.grades if earlier else {})}

    def grade_all() -> OwnAnswers:
        rows = replace(draft.loaded, rows=sorted(draft.loaded.rows, key=lambda row: row.id))
        if judge.name == BY_COLUMN:
            rows = _with_same_responses(rows, draft.responses)
        grades = {
            row.id: known[row.id] if row.id in known else judge.grade(row, draft.responses[row.id])
            for row in rows.rows
        }
        used = [draft.responses[row] for row in grades if grades[row] is not None]
        summary = ResponseSummary(
            n_rows=len(used),
            n_right=sum(map(bool, grades.values())),
            n_unclear=len(grades) - len(used),
            n_cut_off=sum(each.is_cut_off for each in used),
            n_empty=sum(not each.text for each in used),
            grader=judge.name,
            chance=judge.chance,
            generated=generated + (earlier.summary.generated if earlier else 0),
            seconds=seconds + (earlier.summary.seconds if earlier else 0),
        )
        return OwnAnswers(rows, draft.responses, grades, summary)

    return draft, draft.context.group.on_each(grade_all)


def _with_labels(answers: OwnAnswers) -> list[Example]:
    """The rows that are right or wrong, with that as their label."""
    rows = answers.rows
    unclear = {row for row, grade in answers.grades.items() if grade is None}
    rows.row_log.leave_out("whose response is unclear", sorted(unclear))
    if len(unclear) == len(rows.rows):
        name = rows.row_log.table.name
        raise InputError(f"No row of {name} has a grade. Give each right or wrong.")
    clear = (row for row in rows.rows if row.id not in unclear)
    return [replace(row, label=rows.classes.index(answers.label(row))) for row in clear]


def _with_responses_read(draft: DraftPlan) -> DraftPlan:
    """Appends each response to its prompt, as the span that is read. Empty ones are left out."""
    rows = draft.loaded.rows
    empty = [row.id for row in rows if not draft.responses[row.id].words]
    draft.loaded.row_log.leave_out("whose response is empty", empty)
    rows = [row for row in rows if draft.responses[row.id].words]
    if not rows:
        raise InputError(f"Every response is empty. {AGAINST_EMPTY}")
    tokenized = {}
    for row in rows:
        asked = draft.tokenized[row.id]
        response = draft.responses[row.id]
        start = len(response.prompt)
        tokenized[row.id] = replace(
            asked,
            ids=(*response.prompt, *response.ids[: response.words.stop]),
            span=range(start + response.words.start, start + response.words.stop),
            texts=(*asked.texts, response.text),  # For the bag of words.
        )
    return replace(draft.with_rows(rows), tokenized=tokenized)


def _first_responses(answers: OwnAnswers) -> list[str]:
    """For the first few prompts, a line with the texts and one with the response and its grade."""
    distinct = {answers.responses[row.id].prompt: row for row in reversed(answers.rows.rows)}
    rows = sorted(distinct.values(), key=lambda row: row.id)[:FIRST_RESPONSES]
    lines = []
    for row, question in zip(rows, answers.rows.described(rows, with_labels=False), strict=True):
        lines += [question, f"  {answers.in_words(row)}"]
    return lines


def _with_same_responses(rows: LabelledRows, responses: Mapping[int, Response]) -> LabelledRows:
    """Leaves out the rows whose grade in the file is of another response than the LLM gives."""
    table = rows.row_log.table
    if not matching(table.columns, RESPONSE):
        return rows
    then = table.texts(matching(table.columns, RESPONSE)[0])
    changed = {
        row.id for row in rows.rows if spelled(then[row.id]) != spelled(responses[row.id].text)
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
