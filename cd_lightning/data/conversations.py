"""Columns of conversations, in OpenAI's or ShareGPT's spelling, as lists or as JSON strings."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import shown
from cd_lightning.data.columns import matching
from cd_lightning.data.table import JsonNumber, JsonObject, Table, as_text

ROLES = ("user", "assistant")
TOOLS = "tools"
_SPELLINGS = {
    **dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}
_AS_JSON = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")
Message = dict[str, Any]


def holds_conversations(table: Table, column: str, or_strings: bool = True) -> bool:
    cells = [_listed(cell) for cell in table.cells_of(column)]
    filled = [cell for cell in cells if isinstance(cell, list) or as_text(cell)]
    if any(isinstance(cell, list) and cell and isinstance(cell[0], Mapping) for cell in filled):
        return True
    strings = sum(isinstance(cell, str) and bool(_AS_JSON.match(cell)) for cell in filled)
    return or_strings and strings > len(filled) / 2


def with_conversations(table: Table, column: str) -> Table:
    """The table with each conversation as JSON in OpenAI's spelling. An empty one is "".

    The functions in a column `tools` go with the first message.
    """
    at = table.columns.index(column)
    texts = []
    tools: list[object] = [None] * len(table)
    if names := matching(table.columns, TOOLS):
        tools = table.cells_of(names[-1])
    for row, cell in enumerate(table.values(at)):
        with reading_conversation(table, column, row):
            messages = messages_in(cell)
            if messages and (functions := _parsed(_listed(tools[row]))):
                messages[0][TOOLS] = _as_json(functions)
        has_words = any(each["content"].strip() for each in messages)
        texts.append(json.dumps(messages, ensure_ascii=False, default=str) if has_words else "")
    return replace(table, cells=[*table.cells[:at], texts, *table.cells[at + 1 :]])


def is_conversation(cell: object) -> bool:
    """Whether a cell holds messages, or one message."""
    cell = _listed(cell)
    if isinstance(cell, str):
        return bool(_AS_JSON.match(cell))
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, Mapping)


def messages_in(cell: object) -> list[Message]:
    return list(map(_message, [cell] if isinstance(cell, Mapping) else _parsed(_listed(cell))))


@contextmanager
def reading_conversation(table: Table, column: str, row: int) -> Iterator[None]:
    """Words whatever fails in a cell's messages."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f'"{shown(column)}" in {table.place(row)} of {table.name} is no conversation of '
            'text. Write it in JSON, as [{"role": "user", "content": "..."}, ...].'
        ) from error


def _listed(cell: Any) -> Any:
    return list(cell) if isinstance(cell, tuple) or getattr(cell, "ndim", 0) > 0 else cell


def _parsed(cell: Any) -> Any:
    if isinstance(cell, list):
        return cell
    if not (text := as_text(cell)) and text is not None:
        return []
    try:
        return json.loads(cell, strict=False, object_hook=JsonObject)
    except ValueError:  # pandas writes a list into CSV as Python does.
        try:
            return ast.literal_eval(cell)
        except SyntaxError as error:
            raise ValueError from error


def _message(given: Mapping[str, Any]) -> Message:
    rest = {key: value for key, value in given.items() if value is not None}
    role = (rest.pop("role", None) or rest.pop("from")).strip().lower()
    content = _listed(rest.pop("content", rest.pop("value", "")))
    if isinstance(content, list):
        content = "".join(part if isinstance(part, str) else part["text"] for part in content)
    if not isinstance(content, str):
        raise TypeError
    if role == "function_call":  # ShareGPT has the call as the turn's text.
        calls = json.loads(content, object_hook=JsonObject)
        rest["tool_calls"] = calls if isinstance(calls, list) else [calls]
        content = ""
    if calls := _parsed(_listed(rest.pop("tool_calls", None))):
        rest["tool_calls"] = list(map(_tool_call, _as_json(calls)))
    return {"role": _SPELLINGS.get(role, role), "content": content, **rest}


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """As chat templates expect it: its arguments are an object, where OpenAI's API has a string."""
    call = call if "function" in call else {"type": "function", "function": call}
    arguments = call["function"].get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_json(value: Any) -> Any:
    """The value with its numbers as numbers, and without the nulls that Arrow fills gaps with."""
    value = _listed(value)
    if isinstance(value, JsonNumber):
        return json.loads(value)
    if isinstance(value, list):
        return list(map(_as_json, value))
    if not isinstance(value, Mapping):
        return value
    keeps_nulls = isinstance(value, JsonObject)
    kept = ((key, each) for key, each in value.items() if keeps_nulls or each is not None)
    return JsonObject((key, _as_json(each)) for key, each in kept)
