"""Contrast pairs and preference data: a good and a bad text in each row, maybe after a prompt."""

import re
from dataclasses import dataclass, replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE, DataSettings
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.columns import matching, named_column
from cd_lightning.data.conversations import (
    Message,
    is_conversation,
    messages_in,
    reading_conversation,
)
from cd_lightning.data.scripts import has_no_spaces
from cd_lightning.data.table import Table, as_text, name_key
from cd_lightning.data.template import braced

PAIR = "pair"  # The column that ties a pair's two rows together.
_POLES = (
    *[("good", "bad"), ("chosen", "rejected"), ("positive", "negative"), ("pos", "neg")],
    *[("true", "false"), ("correct", "incorrect"), ("grammatical", "ungrammatical")],
    *[("matching", "not_matching"), ("matching", "non_matching")],
)
_PROMPTS = ("prompt", "question", "instruction", "conversations", "messages", "query", "input")
_TURN_KEYS = ("role", "content", "from", "value")


def by_side(table: Table, settings: DataSettings) -> Table:
    """Two rows for each contrast pair, if the columns' names show such pairs."""
    whole = _with_whole_turns(table)
    if (found := _pair_of_columns(whole, settings.text_column)) is None:
        return table
    table, (pair, labels) = whole, found
    sides = [list(map(_one_answer, table.cells_of(name))) for name in pair]
    note = f'Each row became two of one group: its "{shown(pair[0])}" and its "{shown(pair[1])}"'
    if (prompt_column := _prompt_column(table, settings)) is not None:
        sides = _after_prompts(table, prompt_column, sides, settings.chat_template)
        note += f', after its "{shown(prompt_column)}"'
    rows = range(2 * len(table))
    made: dict[str, list[object]] = {
        "text": [sides[at % 2][at // 2] for at in rows],
        "label": [labels[at % 2] for at in rows],
    }
    # By content, so that a pair is known again in another file.
    names = [as_text(good) or repr(good) for good in sides[0]]
    for column in _named_in_template(table, settings):
        names = [
            f"{cell}\n{name}" for cell, name in zip(table.cells_of(column), names, strict=True)
        ]
    made[PAIR] = [names[at // 2] for at in rows]
    others = {name: [cell for cell in table.cells_of(name) for _ in pair] for name in table.columns}
    others |= dict.fromkeys(pair, made["text"])
    expanded = table.expanded(made, others, [at // 2 for at in rows], f"{note}.")
    return replace(expanded, orders={"label": labels[::-1]}, group_column=PAIR)


def _with_whole_turns(table: Table) -> Table:
    """Rejoins a message that a reader took apart, as into chosen.from and chosen.value."""
    columns: dict[str, object] = dict(zip(table.columns, table.cells, strict=True))
    for outer in {name.rpartition(".")[0] for name in table.columns} - {""}:
        keys = [key for key in _TURN_KEYS if f"{outer}.{key}" in columns]
        if len(keys) == 2:
            rows = zip(*(table.cells_of(f"{outer}.{key}") for key in keys), strict=True)
            columns[outer] = [dict(zip(keys, row, strict=True)) for row in rows]
    return replace(table, columns=list(columns), cells=list(columns.values()))


def _pair_of_columns(
    table: Table, given: str | None
) -> tuple[tuple[str, str], tuple[str, str]] | None:
    """The good and the bad column, and their labels."""
    names = {name_key(name): name for name in table.columns}
    pairs = {
        (name, names[other]): (good, bad)
        for key, name in names.items()
        for good, bad in _POLES
        if (other := re.sub(rf"(?<![^_]){good}(?![^_])", bad, key)) != key and other in names
    }
    named = [pair for pair in pairs if given and matching(pair, given)]
    whole = [pair for pair in pairs if re.fullmatch("(sentence|text)?_?[a-z]+", name_key(pair[0]))]
    if not (chosen := named or ([] if given else whole or list(pairs))):
        return None
    if len(chosen) > 1:
        raise InputError(
            f"{table.name} has several pairs of columns. Pass the first of one as "
            f"--data.text_column: {listed(good for good, _ in chosen)}."
        )
    return chosen[0], pairs[chosen[0]]


def _one_answer(cell: object) -> object:
    """Of a list of texts, such as a question's several wrong answers, the first."""
    return cell[0] if isinstance(cell, list) and cell and isinstance(cell[0], str) else cell


def _named_in_template(table: Table, settings: DataSettings) -> list[str]:
    """The columns of prompts that the user's template puts before the texts itself."""
    names = (name for name in braced(settings.template or "") if matching(_PROMPTS, name))
    return [column for name in names for column in matching(table.columns, name)]


def _prompt_column(table: Table, settings: DataSettings) -> str | None:
    if (given := settings.prompt_column) is not None:
        cure = "Pass one as --data.prompt_column, or none"
        return None if given in NONE else named_column(table, given, cure)
    if _named_in_template(table, settings):
        return None
    return next((column for name in _PROMPTS for column in matching(table.columns, name)), None)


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
        turns = [{"role": "user", "content": self.text}] if self.text else []
        if is_conversation(self.content):
            turns = messages_in(self.content)
        has_system = any(turn["role"] == "system" for turn in turns)
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*([] if has_system else system), *self.history, *turns]


def _after_prompts(
    table: Table, column: str, sides: list[list[object]], as_chat: bool
) -> list[list[object]]:
    """Each answer after its prompt, unless it repeats the prompt itself."""
    prompts = _prompts(table, column)
    cells = [*(each.content for each in prompts), *sides[0]]
    as_chat = as_chat or any(each.history for each in prompts) or any(map(is_conversation, cells))
    if not as_chat:
        pairs = [zip(prompts, side, strict=True) for side in sides]
        if all(p.text.strip() in (as_text(cell) or "") for own in pairs for p, cell in own):
            return sides
        return [list(map(_as_one_text, prompts, side)) for side in sides]
    joined: list[list[object]] = [[], []]
    for row, prompt in enumerate(prompts):
        with reading_conversation(table, column, row):
            for own, side in zip(joined, sides, strict=True):
                own.append(_as_conversation(prompt, side[row]))
    return joined


def _prompts(table: Table, column: str) -> list[_Prompt]:
    """With LLaMA-Factory's further columns: system, history, and the input of an instruction."""

    def optional(name: str) -> list[object]:
        found = matching(table.columns, name)
        return table.cells_of(found[0]) if found else [None] * len(table)

    contents = table.cells_of(column)
    if matching([column], "instruction"):
        parts = zip(contents, optional("input"), strict=True)
        contents = ["\n".join(filter(None, map(as_text, each))) for each in parts]
    prompts = []
    for system, history, content in zip(
        optional("system"), optional("history"), contents, strict=True
    ):
        turns = [
            {"role": role, "content": text}
            for exchange in (history if isinstance(history, list) else [])
            for role, text in zip(("user", "assistant"), exchange, strict=False)
        ]
        prompts.append(_Prompt(as_text(system) or "", turns, content))
    return prompts


def _as_one_text(prompt: _Prompt, cell: object) -> object:
    before = prompt.text
    answer = as_text(cell)
    if not before.strip():
        return None  # So the pair is left out, as one without a text.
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
    repeats_prompt = bool(answer) and answer[0]["role"] != "assistant"
    if repeats_prompt or not answer:
        return answer
    before = prompt.turns()
    return [*before, *answer] if before else []
