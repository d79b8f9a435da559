"""Columns of conversations, in OpenAI's or ShareGPT's spelling, as lists or as JSON strings."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import shown
from cd_lightning.data.table import Table, as_text

ROLES = ("user", "assistant")
_SPELLINGS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_AS_JSON = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")
Message = dict[str, Any]


def holds_conversations(table: Table, column: str, or_strings: bool = True) -> bool:
    cells = [_listed(cell) for cell in table.values(table.columns.index(column))]
    filled = [cell for cell in cells if isinstance(cell, list) or as_text(cell)]
    if any(isinstance(cell, list) and cell and isinstance(cell[0], Mapping) for cell in filled):
        return True
    strings = sum(isinstance(cell, str) and bool(_AS_JSON.match(cell)) for cell in filled)
    return or_strings and strings > len(filled) / 2


def with_conversations(table: Table, column: str) -> Table:
    """The table with each conversation as JSON in OpenAI's spelling. An empty one is ""."""
    at, texts = table.columns.index(column), []
    for row, cell in enumerate(table.values(at)):
        try:
            messages = list(map(_message, _parsed(_listed(cell))))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(
                f'"{shown(column)}" in {table.place(row)} of {table.name} is no conversation of '
                'text. Write it in JSON, as [{"role": "user", "content": "..."}, ...].'
            ) from error
        has_words = any(each["content"].strip() for each in messages)
        texts.append(json.dumps(messages, ensure_ascii=False, default=str) if has_words else "")
    return replace(table, cells=[*table.cells[:at], texts, *table.cells[at + 1 :]])


def _listed(cell: Any) -> Any:
    return list(cell) if isinstance(cell, tuple) or getattr(cell, "ndim", 0) > 0 else cell


def _parsed(cell: Any) -> Any:
    if isinstance(cell, list):
        return cell
    if not (text := as_text(cell)) and text is not None:
        return []
    try:
        return json.loads(cell, strict=False)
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
    return {"role": _SPELLINGS.get(role, role), "content": content, **rest}
