"""Reads twins as patching studies write them: a clean and a corrupted prompt, with answers."""

from collections.abc import Sequence
from dataclasses import replace

from cd_lightning.config.errors import InputError
from cd_lightning.data.columns import all_matching
from cd_lightning.data.conversations import is_conversation
from cd_lightning.data.pairs import PAIR, doubled, each_twice
from cd_lightning.data.scripts import lacks_space
from cd_lightning.data.table import Table, as_text

SIDES = ("clean", "corrupted")
_SPELLINGS = (["clean"], ["corrupted", "corrupt"])


def split_clean_and_corrupted(
    table: Table, template: str, spaced: bool, as_chat: bool
) -> Table | None:
    """The table with a row for each prompt, and with the answers. None if it has no such twins.

    If they are `spaced`, answers that are words of their own get a space before them.
    """
    prompts = _columns(table, ("", "_prompt", "_text"))
    answers = _columns(table, ("_answer",))
    if len(prompts) == 1 and len(answers) == 2:
        (lacking,) = answers.keys() - prompts
        raise InputError(f'{table.name} has only one column of prompts. Add "{lacking}".')
    if len(prompts) < 2:
        return None
    if len(answers) == 1:
        (lacking,) = prompts.keys() - answers
        raise InputError(f'{table.name} has only one column of answers. Add "{lacking}_answer".')
    clean, corrupted = (_prompts(table, column) for column in prompts.values())
    texts: list[object] = []
    for both in zip(clean, corrupted, strict=True):
        texts += ("", "") if any(map(_is_blank, both)) else both  # A twin alone is of no use.
    made = {"text": texts, "label": SIDES * len(table), PAIR: each_twice(map(str, clean))}
    after_text = template.rpartition("}")[2]
    ends = [each + after_text if isinstance(each, str) and not as_chat else "" for each in clean]
    for side, column in answers.items():
        made[f"{side}_answer"] = each_twice(_answers(table, column, ends, spaced))
    templates = {side: f"{{{side}_answer}}" for side in answers}
    return replace(doubled(table, made, list(prompts.values())), answers=templates)


def _columns(table: Table, endings: Sequence[str]) -> dict[str, str]:
    """For each side that has one, its first column with one of the `endings`."""
    columns = {}
    for side, names in zip(SIDES, _SPELLINGS, strict=True):
        if found := all_matching(table.columns, (name + end for name in names for end in endings)):
            columns[side] = found[0]
    return columns


def _prompts(table: Table, column: str) -> Sequence[object]:
    """A column's texts, or its conversations."""
    cells = table.cells_of(column)
    if any(not isinstance(cell, str) and is_conversation(cell) for cell in cells):
        return cells
    return [text.strip() if table.padded else text for text in table.texts(column)]


def _is_blank(prompt: object) -> bool:
    text = as_text(prompt)
    return text is not None and not text.strip()


def _answers(table: Table, column: str, ends: Sequence[str], spaced: bool) -> list[str]:
    """A column's answers, each with a space before it where it is a word of its own.

    Digits after digits may go on with a number, so they stay as typed, and are refused if glued.
    """
    answers = []
    for end, cell in zip(ends, table.texts(column), strict=True):
        answer = cell.strip() if table.padded else cell
        is_number = end[-1:].isdigit() and answer[:1].isdigit()
        had_space = cell.startswith(" ") and not answer.startswith(" ") and bool(end[-1:].strip())
        needs_space = lacks_space(end, answer) and not is_number
        if answer and (had_space or needs_space) and spaced:
            answer = f" {answer}"
        answers.append(answer)
    return answers
