"""Reads twins as patching studies write them: a clean and a corrupted prompt, with answers."""

from collections.abc import Sequence
from dataclasses import replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.columns import matching
from cd_lightning.data.conversations import is_conversation
from cd_lightning.data.pairs import PAIR, each_twice
from cd_lightning.data.scripts import lacks_space
from cd_lightning.data.table import Table, as_text

SIDES = ("clean", "corrupted")
_SPELLINGS = {"clean": ("clean",), "corrupted": ("corrupted", "corrupt")}
COLUMNS = [name + end for side in SIDES for name in _SPELLINGS[side] for end in ("", "_answer")]


def split_clean_and_corrupted(table: Table, settings: DataSettings) -> Table | None:
    """The table with a row for each prompt, and with the answers. None if it has no such twins."""
    prompts = [_column(table, side, ("", "_prompt", "_text")) for side in SIDES]
    answers = [_column(table, side, ("_answer",)) for side in SIDES]
    if settings.text_column or settings.label_columns:
        return None
    if prompts.count(None) == 1 and None not in answers:
        lacking = SIDES[prompts.index(None)]
        raise InputError(f'{table.name} has only one column of prompts. Add "{lacking}".')
    if None in prompts:
        return None
    if answers.count(None) == 1:
        lacking = SIDES[answers.index(None)]
        raise InputError(f'{table.name} has only one column of answers. Add "{lacking}_answer".')
    clean, corrupted = (_prompts(table, str(column)) for column in prompts)
    texts: list[object] = []
    for both in zip(clean, corrupted, strict=True):
        texts += ("", "") if any(map(_is_blank, both)) else both  # A twin alone is of no use.
    made: dict[str, Sequence[object]] = {
        "text": texts,
        "label": list(SIDES) * len(table),
        PAIR: each_twice(map(str, clean)),  # By content, so that it is recognized in another file.
    }
    templates = {}
    for side, column in zip(SIDES, answers, strict=True):
        if column is not None:
            made[f"{side}_answer"] = each_twice(_answers(table, column, clean, settings))
            templates[side] = f"{{{side}_answer}}"
    others = {name: each_twice(table.cells_of(name)) for name in table.columns}
    first, second = (shown(str(column)) for column in prompts)
    note = f'Each row became two of one group: its "{first}" and its "{second}".'
    expanded = table.expanded(made, others, each_twice(range(len(table))), note)
    return replace(expanded, orders={"label": SIDES[::-1]}, group_column=PAIR, answers=templates)


def _column(table: Table, side: str, endings: tuple[str, ...]) -> str | None:
    names = (name + ending for name in _SPELLINGS[side] for ending in endings)
    return next((column for name in names for column in matching(table.columns, name)), None)


def _prompts(table: Table, column: str) -> Sequence[object]:
    """A column's texts, or its conversations."""
    cells = table.cells_of(column)
    if any(not isinstance(cell, str) and is_conversation(cell) for cell in cells):
        return cells
    return [text.strip() if table.padded else text for text in table.texts(column)]


def _is_blank(prompt: object) -> bool:
    text = as_text(prompt)
    return text is not None and not text.strip()


def _answers(
    table: Table, column: str, prompts: Sequence[object], settings: DataSettings
) -> list[str]:
    """A column's answers, each with a space before it where it is a word of its own.

    Digits after digits may go on with a number, so they stay as typed, and are refused if glued.
    """
    after_text = (settings.template or "").rpartition("}")[2]
    answers = []
    for prompt, cell in zip(prompts, table.texts(column), strict=True):
        end = prompt + after_text if isinstance(prompt, str) and not settings.chat_template else ""
        answer = cell.strip() if table.padded else cell
        is_number = end[-1:].isdigit() and answer[:1].isdigit()
        had_space = cell.startswith(" ") and not answer.startswith(" ") and bool(end[-1:].strip())
        needs_space = lacks_space(end, answer) and not is_number
        if answer and (had_space or needs_space) and not settings.answers_are_endings:
            answer = f" {answer}"
        answers.append(answer)
    return answers
