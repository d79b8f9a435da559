"""Reads --data.baseline_column: a score of the user's own, which the probes are compared with."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import shown
from cd_lightning.data.examples import Example
from cd_lightning.data.spellings import label_key
from cd_lightning.data.table import Table

_TRUTHS = {"false": "0", "true": "1"}


def with_baseline_scores(table: Table, rows: Sequence[Example], column: str) -> list[Example]:
    """The rows with their scores. Each needs one, since the comparison is on the same rows."""
    cells = table.texts(column)
    texts = [label_key(cells[row.id]) for row in rows]
    # A spreadsheet writes decimal commas in much of the world. Thousands have three digits.
    commas = [text.partition(",")[2] for text in texts if "," in text]
    has_decimal_commas = not any("." in text for text in texts) and set(map(len, commas)) != {3}
    has_decimal_commas |= any(text.lstrip("+-").startswith("0,") for text in texts)
    scored = []
    for row, text in zip(rows, texts, strict=True):
        number = _number(text.replace(",", ".") if has_decimal_commas else text)
        if not math.isfinite(number):
            raise InputError(
                f'"{shown(column)}" is "{shown(cells[row.id])}" in {table.place(row.id)} of '
                f"{table.name}. --data.baseline_column needs a plain number in every row, such as "
                "-0.25. Mend that row, or remove it."
            )
        scored.append(replace(row, baseline=number))
    return scored


def _number(text: str) -> float:
    try:
        return float(_TRUTHS.get(text, text))
    except ValueError:
        return math.nan
