"""Plain text: one `<label> <text>` a line, or for `predict` one text a line."""

import re
from collections.abc import Sequence

from cd_lightning.data.spellings import correspond
from cd_lightning.data.table import Table

# fastText's prefix is no part of a label.
_LINE = re.compile(r"\s*(?:__label__)?(\S*)[^\S\n]?(.*)")


def read(text: str, name: str, classes: Sequence[str] | None) -> Table:
    """The table of the lines.

    With `classes`, a first word is a label only if every line begins with one of them.
    """
    # Not splitlines, which also breaks at U+0085, a character that some IMDb reviews hold.
    numbered = list(enumerate(text.rstrip("\n").split("\n"), 1))
    filled = {number: line for number, line in numbered if line.strip()}
    parts = [match.groups() for line in filled.values() if (match := _LINE.match(line))]
    labels, texts = map(list, zip(*parts, strict=True))
    columns, notes = {"label": labels, "text": texts}, []
    if classes is not None:
        if len(correspond(set(labels), classes)) == len(set(labels)):
            notes.append("The first word of each line is a label, and no part of the text.")
        else:
            columns = {"text": list(filled.values())}
    blank = [number for number, _ in numbered if number not in filled]
    return Table(
        name,
        list(columns),
        list(columns.values()),
        list(filled),
        "line",
        padded=True,
        skipped={"blank": blank} if blank else {},
        notes=notes,
    )
