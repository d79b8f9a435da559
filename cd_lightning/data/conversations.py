"""Reads columns of conversations, in OpenAI's or ShareGPT's format, as lists or JSON strings."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.data.columns import cells_or_none
from cd_lightning.data.table import JsonNumber, JsonObject, Table, array_as_list, as_text

ROLES = ("user", "assistant")
TOOLS = "tools"
_ROLE_SYNONYMS = {
    **dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}
_MESSAGES_AS_STRING = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")
Message = dict[str, Any]


def holds_conversations(table: Table, column: str, or_strings: bool) -> bool:
    """Whether a column has lists of messages. With `or_strings`, mostly JSON strings count too."""
    cells = [array_as_list(cell) for cell in table.cells_of(column)]
    filled = [cell for cell in cells if isinstance(cell, list) or as_text(cell)]
    if any(isinstance(cell, list) and is_conversation(cell) for cell in filled):
        return True
    strings = [cell for cell in filled if isinstance(cell, str) and _MESSAGES_AS_STRING.match(cell)]
    return or_strings and len(strings) > len(filled) / 2


def with_conversations(table: Table, column: str) -> Table:
    """The table with each conversation as a JSON string in OpenAI's format, or "" if it is empty.

    The functions in a column `tools` are stored in the first message.
    """
    texts = []
    tools = cells_or_none(table, TOOLS)
    for row, cell in enumerate(table.cells_of(column)):
        with reading_conversation(table, column, row):
            messages = messages_in(cell)
            functions = _parsed_list(tools[row]) if messages else []
            if functions:
                messages[0][TOOLS] = _as_json(functions)
        has_words = any(each["content"].strip() for each in messages)
        texts.append(json.dumps(messages, ensure_ascii=False, default=str) if has_words else "")
    return table.with_cells(column, texts)


def is_conversation(cell: object) -> bool:
    """Whether a cell holds messages, or one message."""
    cell = array_as_list(cell)
    if isinstance(cell, str):
        return bool(_MESSAGES_AS_STRING.match(cell))
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, Mapping)


def messages_in(cell: object) -> list[Message]:
    """A cell's messages in OpenAI's format."""
    given = [cell] if isinstance(cell, Mapping) else _parsed_list(cell)
    return [_message(each) for each in given]


@contextmanager
def reading_conversation(table: Table, column: str, row: int) -> Iterator[None]:
    """Turns any failure to parse a cell's messages into an InputError that names the cell."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{table.cell_name(column, row)} is no conversation of text. Write it in JSON, as "
            '[{"role": "user", "content": "..."}, ...].'
        ) from error


def _parsed_list(cell: Any) -> Any:
    """The list that a cell is, or that it spells in JSON or Python. An empty cell gives []."""
    cell = array_as_list(cell)
    if isinstance(cell, list):
        return cell
    if as_text(cell) == "":
        return []
    try:
        return json.loads(cell, strict=False, object_hook=JsonObject)
    except ValueError:  # pandas writes a list into CSV in Python's syntax.
        try:
            return ast.literal_eval(cell)
        except SyntaxError as error:
            raise ValueError from error


def _message(given: Mapping[str, Any]) -> Message:
    rest = {key: value for key, value in given.items() if value is not None}
    role = (rest.pop("role", None) or rest.pop("from")).strip().lower()
    content = array_as_list(rest.pop("content", rest.pop("value", "")))
    if isinstance(content, list):
        content = "".join(part if isinstance(part, str) else part["text"] for part in content)
    if not isinstance(content, str):
        raise TypeError
    if role == "function_call":  # ShareGPT has the call as the turn's text.
        calls = json.loads(content, object_hook=JsonObject)
        rest["tool_calls"] = calls if isinstance(calls, list) else [calls]
        content = ""
    if calls := _parsed_list(rest.pop("tool_calls", None)):
        rest["tool_calls"] = list(map(_tool_call, _as_json(calls)))
    return {"role": _ROLE_SYNONYMS.get(role, role), "content": content, **rest}


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """A tool call as chat templates expect it: with arguments as an object, and not a string.

    OpenAI's API has a string there.
    """
    if "function" not in call:
        call = {"type": "function", "function": call}
    arguments = call["function"].get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_json(value: Any) -> Any:
    """The value with its numbers as numbers, and without the nulls that Arrow fills gaps with."""
    value = array_as_list(value)
    if isinstance(value, JsonNumber):
        return json.loads(value)
    if isinstance(value, list):
        return list(map(_as_json, value))
    if not isinstance(value, Mapping):
        return value
    keeps_nulls = isinstance(value, JsonObject)
    kept = ((key, each) for key, each in value.items() if keeps_nulls or each is not None)
    return JsonObject((key, _as_json(each)) for key, each in kept)
