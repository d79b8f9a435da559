"""Reads contrast pairs and preference data: a good and a bad text a row, maybe after a prompt."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.columns import all_matching, cells_or_none, matching, named_column
from cd_lightning.data.conversations import (
    ROLES,
    Message,
    is_conversation,
    messages_in,
    reading_conversation,
)
from cd_lightning.data.scripts import has_no_spaces
from cd_lightning.data.table import Table, as_text, name_key
from cd_lightning.data.template import braced

PAIR = "pair"  # The column that ties a pair's two rows together.
_GOOD_AND_BAD = (
    *[("good", "bad"), ("chosen", "rejected"), ("positive", "negative"), ("pos", "neg")],
    *[("true", "false"), ("correct", "incorrect"), ("grammatical", "ungrammatical")],
    *[("matching", "not_matching"), ("matching", "non_matching")],
)
_PROMPT_NAMES = ("prompt", "question", "instruction", "conversations", "messages", "query", "input")
PAIR_NAMES = (
    *("sentence_good", "sentence_bad", "chosen", "rejected", "clean", "corrupted", "corrupt"),
    *("clean_answer", "corrupted_answer", "corrupt_answer"),
)
"""The column names by which the header of a file of pairs is recognized."""
_WHOLE_TEXT = re.compile("(sentence|text)?_?[a-z]+")
_TURN_KEYS = ("role", "content", "from", "value")


def split_pairs(
    table: Table, text_column: str | None, prompt_column: str | None, template: str, as_chat: bool
) -> Table:
    """The table with two rows for each contrast pair, if its column names show such pairs."""
    rejoined = _with_whole_turns(table)
    found = _pair_of_columns(rejoined, text_column)
    if found is None:
        return table
    table = rejoined
    pair, labels = found
    sides = [list(map(_first_answer, table.cells_of(name))) for name in pair]
    # The prompt columns that the user's template names, and so places itself.
    placed = [name for name in braced(template) if matching(_PROMPT_NAMES, name)]
    placed = all_matching(table.columns, placed)
    if prompt_column is None and not placed:
        prompt_column = next(iter(all_matching(table.columns, _PROMPT_NAMES)), None)
    after = ""
    if prompt_column is not None and prompt_column not in NONE:
        cure = "Pass one as --data.prompt_column, or none"
        prompt_column = named_column(table, prompt_column, cure)
        sides = _after_prompts(table, prompt_column, sides, as_chat)
        after = f', after its "{shown(prompt_column)}"'
    names = [as_text(good) or repr(good) for good in sides[0]]
    for column in placed:
        prompts = table.cells_of(column)
        names = [f"{cell}\n{name}" for cell, name in zip(prompts, names, strict=True)]
    texts = list(chain(*zip(*sides, strict=True)))
    made = {"text": texts, "label": labels * len(table), PAIR: each_twice(names)}
    table = doubled(table, made, pair, after)
    for column in pair:
        table = table.with_cells(column, texts)
    return table


def doubled(table: Table, made: dict[str, Any], pair: Sequence[str], after: str = "") -> Table:
    """The table with two rows of one group for each row, and the columns that were `made` for them.

    Those are the text, the label with the positive one first, and the group. A group is named by
    its content, so that it is recognized in another file. `pair` are the two columns of texts.
    """
    others = {name: each_twice(table.cells_of(name)) for name in table.columns}
    table = table.expanded(made, others, each_twice(range(len(table))))
    first, second = map(shown, pair)
    table = table.noting(
        f'Each row became two of one group: its "{first}" and its "{second}"{after}.'
    )
    return replace(table, orders={"label": made["label"][1::-1]}, group_column=PAIR)


def each_twice(values: Iterable[Any]) -> list[Any]:
    return [value for value in values for _ in range(2)]


def _with_whole_turns(table: Table) -> Table:
    """Rejoins messages that a reader flattened into columns like chosen.from and chosen.value."""
    columns: dict[str, object] = dict(zip(table.columns, table.cells, strict=True))
    for outer in sorted({name.rpartition(".")[0] for name in table.columns} - {""}):
        keys = [key for key in _TURN_KEYS if f"{outer}.{key}" in columns]
        if len(keys) == 2:
            rows = zip(*(table.cells_of(f"{outer}.{key}") for key in keys), strict=True)
            columns[outer] = [dict(zip(keys, row, strict=True)) for row in rows]
    return replace(table, columns=list(columns), cells=list(columns.values()))


def _pair_of_columns(
    table: Table, given: str | None
) -> tuple[tuple[str, str], tuple[str, str]] | None:
    """The good and the bad column, and their two labels. None if the table has no such pair."""
    names = {name_key(name): name for name in table.columns}
    pairs = {}
    for key, name in names.items():
        for good, bad in _GOOD_AND_BAD:
            opposite = re.sub(rf"(?<![^_]){good}(?![^_])", bad, key)
            if opposite != key and opposite in names:
                pairs[name, names[opposite]] = (good, bad)
    if given:
        chosen = [pair for pair in pairs if matching(pair, given)]
    else:
        # Columns of whole texts, such as sentence_good, win over others, such as word_good.
        whole_texts = [pair for pair in pairs if _WHOLE_TEXT.fullmatch(name_key(pair[0]))]
        chosen = whole_texts or list(pairs)
    if not chosen:
        return None
    if len(chosen) > 1:
        raise InputError(
            f"{table.name} has several pairs of columns. Pass the first of one as "
            f"--data.text_column: {listed(good for good, _ in chosen)}."
        )
    return chosen[0], pairs[chosen[0]]


def _first_answer(cell: object) -> object:
    """The first text of a list, such as a question's several wrong answers. Other cells stay."""
    return cell[0] if isinstance(cell, list) and cell and isinstance(cell[0], str) else cell


@dataclass(frozen=True)
class _Prompt:
    """What comes before both answers: a system prompt, earlier turns, and a text or more turns."""

    system: str
    history: list[Message]
    content: object

    @property
    def text(self) -> str:
        return as_text(self.content) or ""

    def turns(self) -> list[Message]:
        turns = []
        if is_conversation(self.content):
            turns = messages_in(self.content)
        elif self.text:
            turns = [{"role": "user", "content": self.text}]
        has_system = any(turn["role"] == "system" for turn in turns)
        if self.system and not has_system:
            return [{"role": "system", "content": self.system}, *self.history, *turns]
        return [*self.history, *turns]


def _after_prompts(
    table: Table, column: str, sides: list[list[object]], as_chat: bool
) -> list[list[object]]:
    """The good and the bad answers, each joined to its prompt unless it repeats the prompt."""
    prompts = _prompts(table, column)
    cells = [*(each.content for each in prompts), *sides[0]]
    as_chat = as_chat or any(each.history for each in prompts) or any(map(is_conversation, cells))
    if not as_chat:
        if all(_all_repeat_prompts(side, prompts) for side in sides):
            return sides
        return [list(map(_as_one_text, prompts, side)) for side in sides]
    joined: list[list[object]] = [[], []]
    for row, prompt in enumerate(prompts):
        with reading_conversation(table, column, row):
            for conversations, side in zip(joined, sides, strict=True):
                conversations.append(_as_conversation(prompt, side[row]))
    return joined


def _all_repeat_prompts(answers: list[object], prompts: list[_Prompt]) -> bool:
    rows = zip(prompts, answers, strict=True)
    return all(prompt.text.strip() in (as_text(answer) or "") for prompt, answer in rows)


def _prompts(table: Table, column: str) -> list[_Prompt]:
    """Each row's prompt, with LLaMA-Factory's columns: system, history, an instruction's input."""

    contents = table.cells_of(column)
    if matching([column], "instruction"):
        parts = zip(contents, cells_or_none(table, "input"), strict=True)
        contents = ["\n".join(filter(None, map(as_text, each))) for each in parts]
    systems = (as_text(each) or "" for each in cells_or_none(table, "system"))
    histories = map(_history_turns, cells_or_none(table, "history"))
    return list(map(_Prompt, systems, histories, contents))


def _history_turns(history: object) -> list[Message]:
    """The messages of a history, which is a list of [user's text, assistant's text] pairs."""
    if not isinstance(history, list):
        return []
    return [
        {"role": role, "content": text}
        for exchange in history
        for role, text in zip(ROLES, exchange, strict=False)
    ]


def _as_one_text(prompt: _Prompt, cell: object) -> object:
    before = prompt.text
    answer = as_text(cell)
    if not before.strip():
        return None  # The pair is then left out, like any row without a text.
    if not answer or not answer.strip() or answer.startswith(before):
        return cell
    seam = before[-1] + answer[0]
    gap = "" if any(each.isspace() or has_no_spaces(each) for each in seam) else " "
    return "\n".join(filter(None, [prompt.system, before + gap + answer]))


def _as_conversation(prompt: _Prompt, cell: object) -> list[Message]:
    text = as_text(cell)
    answer = [{"role": "assistant", "content": text}] if text and text.strip() else []
    if is_conversation(cell):
        answer = messages_in(cell)
    if not answer or answer[0]["role"] != "assistant":  # Any other first turn repeats the prompt.
        return answer
    before = prompt.turns()
    return [*before, *answer] if before else []
