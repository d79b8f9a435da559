"""The warnings about a curve: from its training and its tests of significance."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

import numpy as np

from cd_lightning.config.errors import Notice
from cd_lightning.config.wording import counted
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import METRICS
from cd_lightning.stats.metrics.of_classes import error_of_share
from cd_lightning.stats.significance import above_layer, below_chance

TestRows = Literal["by row", "by group", "transfer"]
"""How the test rows were set apart from the training rows."""

ENOUGH_ROWS = 100
ENOUGH_UNITS = 30
WIDEST = 0.2  # A wider interval of a score means too few rows.
_CAUSES = {
    "by row": "Most likely, similar rows with opposite labels are split between training and test. "
    "Name the column that such rows share as --data.group_column.",
    "by group": "That happens if each word is equally common with every label, or if similar rows "
    "with opposite labels are in different groups. If they are, pass another --data.group_column.",
    "transfer": "What the probes have learned means the opposite here, or the labels are swapped.",
}


def chance_warnings(
    accuracy: Curve, text: Curve | None, classes: int, rows: TestRows
) -> list[Notice]:
    """Warns of an accuracy below that of random guesses. `text` is the text baseline's curve."""
    suspects = [accuracy]
    if text is not None and rows == "by row":  # Twins mislead the words' classifier most.
        suspects.append(text)
    resamples = replace(
        accuracy.bootstrap,
        draws=np.concatenate([each.bootstrap.draws for each in suspects], axis=1),
        least_error=error_of_share(1 / classes, accuracy.bootstrap.units.n_rows),
    )
    values = [value for each in suspects for value in each.values]
    together = Curve(accuracy.name, values, 1 / classes, resamples=resamples)
    low = np.flatnonzero(below_chance(together)).tolist()
    if not low:
        return []
    layers = [layer for layer in low if layer < len(accuracy)]
    who = f"Accuracy at {layer_ranges(layers)}" if layers else "The bag of words"
    return [Notice("below_chance", f"{who} is significantly below chance. {_CAUSES[rows]}")]


def curve_warnings(curve: Curve, text: Curve | None, all_tested: bool) -> list[Notice]:
    """Warns of no gain over a bag of words, and of too few test rows."""
    units = curve.bootstrap.units
    notices = []
    if text is not None and not above_layer(curve, text).any():
        message = (
            f"No layer is significantly better than both chance and a bag of words, whose "
            f"{METRICS[curve.name].words} is {text.array[0]:.3f} against the peak's "
            f"{curve.array[curve.peak or 0]:.3f}. So the probes may detect only which words "
            "occur."
        )
        notices.append(Notice("text_baseline", message))
    count = units.n_rows
    if count < ENOUGH_ROWS or len(units) < ENOUGH_UNITS or _widest_interval(curve) > WIDEST:
        grouped = f" in {counted(len(units), 'group')}" if len(units) < count else ""
        cure = "Add rows of new groups" if grouped else "Add rows"
        if not all_tested:
            cure += ", or test them all with --data.folds 5"
        message = f"Too few test rows for a precise concept depth: {count:,}{grouped}. {cure}."
        notices.append(Notice("few_test_rows", message))
    return notices


def _widest_interval(curve: Curve) -> float:
    band = curve.interval or []
    if np.isinf(METRICS[curve.name].lowest):
        # A score without a floor has wide intervals at poor layers, however many rows there are.
        band = [band[curve.peak or 0]]
    return max((high - low for low, high in filter(None, band)), default=0)


def training_warnings(converged: Sequence[bool], constant_layers: Sequence[int]) -> list[Notice]:
    notices = []
    if short := [layer for layer, done in enumerate(converged) if not done]:
        notices.append(
            Notice(
                "not_converged",
                f"The probes did not converge at {layer_ranges(short)}, so the scores there are "
                "unreliable. Raise --trainer.max_epochs or --model.l2, or leave out "
                "--model.optimizer if you set one.",
            )
        )
    if constant_layers:
        notices.append(
            Notice(
                "constant_layer",
                f"Every prompt has the same state at {layer_ranges(constant_layers)}, so a rise "
                "from there shows nothing about the concept. Try --data.site residual.",
            )
        )
    return notices


def layer_ranges(layers: Sequence[int]) -> str:
    """[0, 1, 2, 5] -> "layers 0-2, 5"."""
    runs = [
        [layer for _, layer in run]
        for _, run in groupby(enumerate(layers), key=lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"layer{'s' if len(layers) > 1 else ''} {', '.join(spans)}"
