"""Labelled texts."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Example:
    """One row.

    Attributes:
        id: Its place among the rows of its source, from 0.
        texts: One for each field of the template.
        label: Its class's number. Rows to predict all have 0.
        group: Rows of one group are never split up.
        side: `train` or `test`, if the user has split the rows.
    """

    id: int
    texts: tuple[str, ...]
    label: int
    group: str | None = None
    side: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


def fingerprint(*parts: Sequence[Example]) -> str:
    """Changes with any text, label or group, with their order, and with the part they are in."""
    content = [[(*row.texts, row.label, row.group) for row in part] for part in parts]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
