"""The warnings that the tests of significance give rise to."""

from typing import Literal

import numpy as np

from cd_lightning.analysis.depths import Depths
from cd_lightning.analysis.notices import named_layers
from cd_lightning.analysis.significance import Flags, beats, falls_short
from cd_lightning.base.errors import Notice
from cd_lightning.base.words import counted

Rows = Literal["by row", "by group", "transfer"]
"""How the test rows were set apart from the training rows."""

ENOUGH_ROWS, ENOUGH_UNITS, WIDEST = 100, 30, 0.2
_CAUSES = {
    "by row": "Most likely, twins (similar rows with opposite labels) lie on both sides of the "
    "split. Name the column that they share as --data.group_column.",
    "by group": "Rows in different groups may share something that goes with opposite labels. "
    "Check that --data.group_column covers it.",
    "transfer": "What the probes have learned means the opposite here, or the labels are swapped.",
}


def doubts(
    depths: Depths, text_correct: Flags | None, classes: int, widest: float, rows: Rows
) -> list[Notice]:
    """text_correct: [rows], for the text baseline. `widest` is that of the accuracy's intervals."""
    units, whole, notices = depths.units, depths.units.as_they_are, []
    text = None if text_correct is None else units.sums(text_correct[None])
    count, suspects = int(units.sizes.sum()), depths.hits
    if text is not None and rows == "by row":  # Twins mislead the words' classifier most.
        suspects = np.concatenate([suspects, text])
    if low := np.flatnonzero(falls_short(suspects, units, 1 / classes, whole)[0]).tolist():
        layers = [layer for layer in low if layer < len(depths.hits)]
        who = f"Accuracy at {named_layers(layers)}" if layers else "The text baseline"
        message = f"{who} is significantly below chance. {_CAUSES[rows]}"
        notices.append(Notice("below_chance", message))
    if text is not None and not beats(depths.hits, text, whole).any():
        message = (
            f"No layer is significantly better than a classifier of the words alone, which scores "
            f"{text.sum() / count:.3f} against the peak's {depths.hits.sum(1).max() / count:.3f}. "
            "So the curve does not show that the LLM knows more than the words give away."
        )
        notices.append(Notice("text_baseline", message))
    if count < ENOUGH_ROWS or len(units) < ENOUGH_UNITS or widest > WIDEST:
        grouped = f" in {counted(len(units), 'group')}" if len(units) < count else ""
        cure = "Add rows" if rows == "transfer" else "Add rows, or test them all with --data.folds"
        message = f"Too few test rows to place a point well: {count:,}{grouped}. {cure}."
        notices.append(Notice("few_test_rows", message))
    return notices
