"""Labelled texts."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Mark = str | tuple[int, int] | None
"""A column's value to look for in the prompt, or a word's characters in the text."""


@dataclass(frozen=True)
class Example:
    """One row.

    Attributes:
        id: Its place among the rows of its source, from 0.
        texts: One for each field of the template.
        label: What its task has made of the label: a class's number, or a tuple with a number
            for each target. Rows to predict have 0.
        group: Rows of one group are never split up.
        side: `train` or `test`, if the user has split the rows.
        bin: Its stratum, where the labels are no classes.
        mark: What its span is found by.
        control: For a word, the random label that all words of its spelling have.
    """

    id: int
    texts: tuple[str, ...]
    label: Any
    group: str | None = None
    side: str | None = None
    bin: int | None = None
    mark: Mark = None
    control: Any = None

    @property
    def stratum(self) -> int:
        """Samples, splits and folds keep each stratum's share of the rows."""
        return int(self.label) if self.bin is None else self.bin

    @property
    def word(self) -> str | None:
        """Its spelling, if the row is a word of its text."""
        return self.texts[0][slice(*self.mark)] if isinstance(self.mark, tuple) else None

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


def fingerprint(*parts: Sequence[Example]) -> str:
    """Changes with any text, label or group, with their order, and with the part they are in."""
    content = [[(*row.texts, row.label, row.group) for row in part] for part in parts]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
