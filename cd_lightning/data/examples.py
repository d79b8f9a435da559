"""Labelled texts."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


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
    """

    id: int
    texts: tuple[str, ...]
    label: Any
    group: str | None = None
    side: str | None = None
    bin: int | None = None

    @property
    def stratum(self) -> int:
        """Samples, splits and folds keep each stratum's share of the rows."""
        return int(self.label) if self.bin is None else self.bin

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


def fingerprint(*parts: Sequence[Example]) -> str:
    """Changes with any text, label or group, with their order, and with the part they are in."""
    content = [[(*row.texts, row.label, row.group) for row in part] for part in parts]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
