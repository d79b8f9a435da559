"""Stops a run whose grades would make bad labels, and saves its responses to look at.

A check of only the first rows has some `slack`: it takes so many times the usual share to fail.
"""

import json
import re
import tempfile
from itertools import compress
from pathlib import Path
from typing import NoReturn

from cd_lightning.base.files import write_together
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import counted
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.examples import Example
from cd_lightning.experiments.own_answers.asking import generated
from cd_lightning.experiments.own_answers.graded import OwnAnswers
from cd_lightning.experiments.own_answers.judges import Judge
from cd_lightning.experiments.own_answers.record import BY_COLUMN, BY_FUNCTION, RESPONSES
from cd_lightning.experiments.own_answers.regraded import GRADES
from cd_lightning.runs.files import new_folder
from cd_lightning.runs.plan import DraftPlan

MANY_CUT_OFF = 0.1
MANY_UNCLEAR = 0.2
MANY_RIGHT_LATER = 0.1
CONTINUED_ROWS = 40
CONTINUED_TOKENS = 256  # Unless the user has set a limit.
# A run stops if one grade has fewer rows than this, or is both a small share and few.
FEWEST_ROWS = 5
SMALL_SHARE = 0.05
FEW_ROWS = 25
AGAINST_EMPTY = (
    'End --data.template where an answer begins, as in "Q: {question} A:", or for a chat model '
    "pass --data.chat_template true."
)


def check_grades(draft: DraftPlan, judge: Judge, answers: OwnAnswers, slack: int) -> None:
    """Refuses responses that were stopped too soon, or are unclear. All ranks must call it."""
    if judge.name == BY_COLUMN or judge.stored is not None:
        return
    rows = draft.loaded.rows
    settings = draft.extractor.llm.settings
    cut_off = _cut_off(answers)
    if draft.given.max_new_tokens is None and len(cut_off) > slack * MANY_CUT_OFF * len(rows):
        fault = (
            f"{len(cut_off):,} of {counted(len(rows), 'response')} were cut off at "
            f"{settings.max_new_tokens} tokens and are not right, so they may not have come to "
            "their answer."
        )
        cure = (
            "Pass --data.max_new_tokens: a higher limit, such as 256, or "
            f"{settings.max_new_tokens} if an answer must be that short."
        )
        _refuse(draft, answers, fault, cut_off[0], cure)
    if judge.name == "math" and settings.stop is None and not settings.chat_template:
        _check_line_end(draft, judge, answers)
    unclear = [row for row in rows if answers.grades[row.id] is None]
    if judge.name != BY_FUNCTION and len(unclear) > slack * MANY_UNCLEAR * len(rows):
        fault = (
            f"{len(unclear):,} of {counted(len(rows), 'response')} are unclear to the grader "
            f'"{judge.name}", too many to leave out.'
        )
        cure = (
            'Ask in --data.template for a last line such as "The answer is ...", or pass another '
            "--data.grader, or for multiple choice --data.choices_column. Or put your own grades "
            "into the file, and pass that as --data.dataset."
        )
        if sum(answers.responses[row.id].is_cut_off for row in unclear) > len(unclear) / 2:
            cure = "Most of them were cut off, so raise --data.max_new_tokens."
        _refuse(draft, answers, fault, unclear[0], cure)


def check_both_grades(draft: DraftPlan, answers: OwnAnswers) -> None:
    """Refuses to train where nearly all responses have one grade. All ranks must call it."""
    summary = answers.summary
    rarer = min(summary.n_right, summary.n_rows - summary.n_right)
    if rarer >= FEWEST_ROWS and (rarer >= FEW_ROWS or rarer >= SMALL_SHARE * summary.n_rows):
        return
    are_most_right = summary.share_right > 0.5
    fault = (
        f"{summary.n_right:,} of {counted(summary.n_rows, 'response')} are right, which leaves too "
        f"few {GRADES[not are_most_right]} ones for a probe to learn from."
    )
    cure = (
        "Check --data.reference_column, put a few solved examples into --data.template, add easier "
        "questions, or pass a larger --data.llm."
    )
    if are_most_right:
        cure = "Add harder questions, or pass a smaller --data.llm."
    elif summary.n_empty > summary.n_rows / 2:
        cure = f"{summary.n_empty:,} are empty. {AGAINST_EMPTY}"
    elif summary.n_cut_off > summary.n_rows / 2:
        cure = f"{summary.n_cut_off:,} were cut off, so try a higher --data.max_new_tokens. {cure}"
    example = next(row for row in answers.rows.rows if answers.grades[row.id] == are_most_right)
    _refuse(draft, answers, fault, example, cure)


def cut_off_notices(draft: DraftPlan, answers: OwnAnswers) -> list[Notice]:
    """The warning that many responses may be graded wrong only because they were cut off."""
    count = len(_cut_off(answers))
    if answers.summary.grader == BY_COLUMN or count <= MANY_CUT_OFF * len(answers.rows.rows):
        return []
    message = (
        f"{count:,} of {counted(len(answers.rows.rows), 'response')} were cut off at "
        f"{counted(draft.extractor.llm.settings.max_new_tokens, 'token')} and are not right. So "
        "the labels also tell whether an answer is short enough. If they should not, raise "
        "--data.max_new_tokens."
    )
    return [Notice("responses_cut_off", message)]


def _cut_off(answers: OwnAnswers) -> list[Example]:
    """The rows whose response was cut off, and is not right."""
    rows = (row for row in answers.rows.rows if not answers.grades[row.id])
    return [row for row in rows if answers.responses[row.id].is_cut_off]


def _check_line_end(draft: DraftPlan, judge: Judge, answers: OwnAnswers) -> None:
    """Refuses to end responses at their first line, where the LLM works on in the next ones."""
    settings = draft.extractor.llm.settings
    rows = (row for row in draft.loaded.rows if not answers.grades[row.id])
    wrong = [row for row in rows if not answers.responses[row.id].is_cut_off][:CONTINUED_ROWS]
    if not wrong:
        return
    # The template begins again with its last line before the first field, such as "Q:".
    last_line = draft.loaded.template.parts[0].strip().rpartition("\n")[2]
    stops = ["\n\n", *(f"\n{each}" for each in re.findall("^[^:]+:?", last_line))]
    longest = max(len(draft.prompts[row.id]) for row in wrong)
    room = min(CONTINUED_TOKENS, (settings.max_tokens or 10**9) - longest)
    limit = draft.given.max_new_tokens or max(room, settings.max_new_tokens)
    longer = generated(draft.with_rows(wrong), stops, limit).each
    right = list(compress(wrong, map(judge.grade, wrong, longer)))
    if len(right) > MANY_RIGHT_LATER * len(wrong):
        fault = (
            f"Responses end at their first line end, but {len(right)} of {len(wrong)} wrong ones "
            "come out right if they go on."
        )
        cure = (
            f"Say where a response ends, with --data.stop '{json.dumps(stops)}' and a high "
            "--data.max_new_tokens, or keep the first line alone, with --data.stop '\\n'."
        )
        _refuse(draft, answers, fault, right[0], cure)


def _refuse(draft: DraftPlan, answers: OwnAnswers, fault: str, row: Example, cure: str) -> None:
    """Saves the responses, and stops all ranks. `row` is an example of the fault."""

    def save_and_raise() -> NoReturn:
        if draft.context.logs is None:
            folder = Path(tempfile.mkdtemp(prefix="responses_"))
        else:
            folder = new_folder(draft.context.logs, "responses_")
        write_together(folder, {RESPONSES: answers.as_csv()})
        example = f"In {answers.rows.row_log.table.place(row.id)} the LLM {answers.in_words(row)}. "
        if is_confidential(answers.rows.settings.dataset):
            example = ""
        raise InputError(f"{fault} {example}{cure} The responses are in {folder / RESPONSES}.")

    draft.context.group.on_first(save_and_raise)
