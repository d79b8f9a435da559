"""The rows that probes train on, and a fingerprint of them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

LONG_SENTENCE = 2000  # Characters.


@dataclass(frozen=True)
class Mark:
    """The character range of a span, in one field of a template or one turn of a conversation.

    The range is empty if the row lacks its span.
    """

    field: int = 0
    start: int = 0
    stop: int = 0
    is_word: bool = False


@dataclass(frozen=True)
class Example:
    """One row of a dataset.

    Attributes:
        id: Its index among the rows of its source, from 0.
        texts: A text for each field of the template.
        label: A class's number, or in regression a tuple with a number for each target. Rows to
            predict have 0.
        group: Rows of one group are never split up.
        side: `train` or `test`, if the user has split the rows.
        bin: Its stratum, if the labels are not classes.
        mark: Where its span is, if the span is a column's value or a word.
        control: If the row is a word, the random label shared by all words of the same spelling.
        references: Its right answers, if it is a question.
        baseline: Its score in --data.baseline_column.
    """

    id: int
    texts: tuple[str, ...]
    label: Any
    group: str | None = None
    side: str | None = None
    bin: int | None = None
    mark: Mark | None = None
    control: Any = None
    references: tuple[str, ...] = ()
    baseline: float | None = None

    @property
    def stratum(self) -> int:
        """The row's class or bin. Samples, splits and folds keep each stratum's share of rows."""
        return int(self.label) if self.bin is None else self.bin

    @property
    def word(self) -> str | None:
        """The word, if the row stands for one word of its text."""
        if self.mark is None or not self.mark.is_word:
            return None
        return self.texts[0][self.mark.start : self.mark.stop]

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


def data_fingerprint(rows: Sequence[Example]) -> str:
    """The rows' `fingerprint`, which also takes in any references and scores for a baseline."""
    others = [(row.references, row.baseline) for row in rows]
    if set(others) <= {((), None)}:
        return fingerprint(rows)
    return hashlib.sha256(json.dumps([fingerprint(rows), others]).encode()).hexdigest()


def fingerprint(*parts: Sequence[Example], longest: float = LONG_SENTENCE) -> str:
    """A hash of the rows' texts, labels and groups, their order, and the part that each is in.

    Where rows are words, a sentence of more than `longest` characters is hashed once, and not
    again for each of its words.
    """

    def entry(row: Example, before: Example | None) -> tuple[object, ...]:
        is_long = row.word is not None and len(row.texts[0]) > longest
        if is_long and before and (row.texts, row.group) == (before.texts, before.group):
            return (row.label,)
        return (*row.texts, row.label, row.group)

    content = [list(map(entry, part, [None, *part])) for part in parts]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
