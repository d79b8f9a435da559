"""The warnings about a curve: from its training, its labels and its tests of significance."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import numpy as np

from cd_lightning.analysis.depths import PointFinder
from cd_lightning.analysis.significance import Flags, beats, falls_short
from cd_lightning.config.errors import Notice
from cd_lightning.config.wording import counted, listed

TestRows = Literal["by row", "by group", "transfer"]
"""How the test rows were set apart from the training rows."""

IMBALANCE = 1.5  # The commonest label's rows over the rarest's: 60:40.
ENOUGH_ROWS, ENOUGH_UNITS, WIDEST = 100, 30, 0.2
_CAUSES = {
    "by row": "Most likely, twins (similar rows with opposite labels) lie on both sides of the "
    "split. Name the column that they share as --data.group_column.",
    "by group": "Rows in different groups may share something that goes with opposite labels. "
    "Check that --data.group_column covers it.",
    "transfer": "What the probes have learned means the opposite here, or the labels are swapped.",
}


def significance_warnings(
    depths: PointFinder, text_correct: Flags | None, classes: int, widest: float, rows: TestRows
) -> list[Notice]:
    """Warns of scores below chance, of no gain over the words alone, and of few rows.

    text_correct: [rows], for the text baseline. `widest` is that of the accuracy's intervals.
    """
    units, whole, notices = depths.units, depths.units.unit_weights, []
    text = None if text_correct is None else units.sums(text_correct[None])
    count, suspects = int(units.sizes.sum()), depths.hits
    if text is not None and rows == "by row":  # Twins mislead the words' classifier most.
        suspects = np.concatenate([suspects, text])
    if low := np.flatnonzero(falls_short(suspects, units, 1 / classes, whole)[0]).tolist():
        layers = [layer for layer in low if layer < len(depths.hits)]
        who = f"Accuracy at {layer_ranges(layers)}" if layers else "The text baseline"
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


def training_warnings(converged: Sequence[bool], constant_layers: Sequence[int]) -> list[Notice]:
    notices = []
    if short := [layer for layer, done in enumerate(converged) if not done]:
        notices.append(
            Notice(
                "not_converged",
                f"Training stopped short of the optimum at {layer_ranges(short)}, so the curve "
                "there partly measures the optimizer. Raise --trainer.max_epochs or --model.l2, or "
                "leave out --model.optimizer if you set one.",
            )
        )
    if constant_layers:
        notices.append(
            Notice(
                "constant_layer",
                f"Every prompt has the same state at {layer_ranges(constant_layers)}, so a rise "
                "from there is not counted as a jump. Try --data.site residual.",
            )
        )
    return notices


def label_warnings(
    names: Sequence[str], counts: Sequence[int], tested: Sequence[int], majority: float
) -> list[Notice]:
    """Warns of untested and of imbalanced labels.

    Each class has `counts` rows, of which `tested` are scored. `majority` is that baseline.
    """
    notices = []
    if absent := [name for name, count in zip(names, tested, strict=True) if not count]:
        message = f"No test row has the label {listed(absent)}, so the scores say little of it."
        notices.append(Notice("label_untested", message))
    if max(counts) >= IMBALANCE * min(filter(None, counts)):
        message = (
            f"The labels are imbalanced: always answering the commonest scores {majority:.3f}. "
            "The points use plain accuracy, so read the balanced accuracy too. "
            "--model.class_weight balanced trains for that."
        )
        notices.append(Notice("imbalanced", message))
    return notices


def layer_ranges(layers: Sequence[int]) -> str:
    """[0, 1, 2, 5] -> "layers 0-2, 5"."""
    runs = [
        [layer for _, layer in run]
        for _, run in groupby(enumerate(layers), key=lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"layer{'s' if len(layers) > 1 else ''} {', '.join(spans)}"
