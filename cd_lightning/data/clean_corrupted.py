"""Reads twins as patching studies write them: a clean and a corrupted prompt, with answers."""

import re
from collections.abc import Sequence
from dataclasses import replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.columns import all_matching
from cd_lightning.data.conversations import is_conversation
from cd_lightning.data.nested import options_in
from cd_lightning.data.pairs import PAIR, doubled, each_twice
from cd_lightning.data.scripts import awaits_space
from cd_lightning.data.table import Table, as_text

SIDES = ("clean", "corrupted")
_SPELLINGS = (["clean"], ["corrupted", "corrupt"])
# An answer that gets no space: it has whitespace, is closing punctuation, or is an ending like 's.
_CLINGS = re.compile(r"""\s|[.,;:!?)\]}%"”]\W*$|['\u2019]\w{1,2}$""")


def split_clean_and_corrupted(table: Table, settings: DataSettings) -> Table | None:
    """The table with a row for each prompt, and with the answers. None if it has no such twins."""
    prompts = _columns(table, ("", "_prompt", "_text"))
    answers = _columns(table, ("_answer",))
    if len(prompts) == 1 and len(answers) == 2:
        raise _lacking_column(table, "prompts", *(answers.keys() - prompts))
    if len(prompts) < 2:
        return None
    if len(answers) == 1:
        (lacking,) = prompts.keys() - answers
        raise _lacking_column(table, "answers", f"{lacking}_answer")
    for old, new in (settings.rename or {}).items():
        if new in answers.values() and re.search(r"(?i)[_ ](idx|ids?)$", old):
            raise InputError(
                f'"{shown(old)}" seems to hold the numbers of tokens, and answers must be texts. '
                "Decode them with the tokenizer that they were made for."
            )
    clean, corrupted = (_prompts(table, column) for column in prompts.values())
    texts: list[object] = []
    for both in zip(clean, corrupted, strict=True):
        texts += ("", "") if any(map(_is_blank, both)) else both  # A twin alone is of no use.
    names = (str(each).strip() if table.padded else str(each) for each in clean)
    made = {"text": texts, "label": SIDES * len(table), PAIR: each_twice(names)}
    ends = [_end(text, table, settings) for text in texts]
    for side, column in answers.items():
        cells = zip(ends, each_twice(options_in(table, column)), strict=True)
        spaced = [[_spaced(end, each, table.padded) for each in own] for end, own in cells]
        made[f"{side}_answer"] = [own if len(own) > 1 else own[0] for own in spaced]
    templates = {side: f"{{{side}_answer}}" for side in answers}
    return replace(doubled(table, made, list(prompts.values())), answers=templates)


def _lacking_column(table: Table, content: str, name: str) -> InputError:
    return InputError(
        f'{table.name} has only one column of {content}. Add "{name}", or give a column that name '
        "with --data.rename."
    )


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
    return table.texts(column)


def _is_blank(prompt: object) -> bool:
    text = as_text(prompt)
    return text is not None and not text.strip()


def _end(prompt: object, table: Table, settings: DataSettings) -> str:
    """The text that decides on the space before a prompt's answers. Empty where none is added."""
    if not isinstance(prompt, str) or settings.chat_template or settings.answers_are_endings:
        return ""
    after_text = (settings.template or "").rpartition("}")[2]
    return (prompt.strip() if table.padded else prompt) + after_text


def _spaced(end: str, typed: str, is_padded: bool) -> str:
    """An answer as it follows a prompt's `end`: with a space before it, if it is a new word."""
    answer = typed.strip() if is_padded else typed
    if not answer or not end[-1:].strip():
        return answer
    if typed.startswith(" "):
        return f" {answer}" if is_padded else answer
    if not (end[-1].isdigit() and answer[0].isdigit()):
        return f" {answer}" if awaits_space(end) and not _CLINGS.match(answer) else answer
    if re.search(r"\d[,;]?\s+\d+$", end[-40:]):
        raise InputError(
            f'The answer "{shown(answer)}" may be the next number after "{shown(end[-20:])}", or '
            "go on with the last one. Put a space before it, or pass --data.answers_are_endings "
            "true."
        )
    return answer
