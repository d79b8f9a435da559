"""Labelled texts, and the prompts made from them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from cd_lightning.base.errors import InputError

TEXT_FIELD = "{text}"


@dataclass(frozen=True)
class Example:
    """`id` is the row's place in its source, from 0. Rows of one `group` are never split up."""

    id: int
    text: str
    label: int
    group: str | None = None


def check_template(template: str) -> None:
    if TEXT_FIELD not in template:
        raise InputError(
            f"--data.template {template!r} has no {TEXT_FIELD}, so every prompt would be the same. "
            f"Put {TEXT_FIELD} where the text belongs."
        )


def render(template: str, text: str) -> str:
    """Other braces, in the template or the text, stay as they are."""
    return template.replace(TEXT_FIELD, text)


def fingerprint(*parts: Sequence[Example]) -> str:
    """Changes with any text, label or group, with their order, and with the part they are in."""
    content = [[(row.text, row.label, row.group) for row in part] for part in parts]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
