"""Labelled texts."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

LONG_SENTENCE = 2000  # Characters. A fingerprint has a longer one once, and not for each word.


@dataclass(frozen=True)
class Mark:
    """A span's characters in one of a row's texts: a template's field, or a conversation's turn.

    It is empty if the row lacks its span.
    """

    field: int = 0
    start: int = 0
    stop: int = 0
    is_word: bool = False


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
        mark: Where its span is, if that is a column's value or a word.
        control: For a word, the random label that all words of its spelling have.
    """

    id: int
    texts: tuple[str, ...]
    label: Any
    group: str | None = None
    side: str | None = None
    bin: int | None = None
    mark: Mark | None = None
    control: Any = None

    @property
    def stratum(self) -> int:
        """Samples, splits and folds keep each stratum's share of the rows."""
        return int(self.label) if self.bin is None else self.bin

    @property
    def word(self) -> str | None:
        """Its spelling, if the row is a word of its text."""
        if self.mark is None or not self.mark.is_word:
            return None
        return self.texts[0][self.mark.start : self.mark.stop]

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


def fingerprint(*parts: Sequence[Example], longest: float = LONG_SENTENCE) -> str:
    """Changes with any text, label or group, with their order, and with the part they are in."""

    def entry(row: Example, before: Example | None) -> tuple[object, ...]:
        is_long = row.word is not None and len(row.texts[0]) > longest
        if is_long and before and (row.texts, row.group) == (before.texts, before.group):
            return (row.label,)
        return (*row.texts, row.label, row.group)

    content = [list(map(entry, part, [None, *part])) for part in parts]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
