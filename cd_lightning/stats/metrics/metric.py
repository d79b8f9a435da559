"""What a metric declares. Results, tables, figures, logs and flags all follow from that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from cd_lightning.stats.arrays import Array
from cd_lightning.stats.bootstrap import Units
from cd_lightning.stats.scores import Labels, Scores


@dataclass(frozen=True)
class Ranking:
    """How to read a metric that judges only the order of the rows.

    Attributes:
        enough: The score from which the rows count as ranked well.
        ignores: What else a probe must get right, in words.
        needs_new_data: Whether that can be wrong only on another dataset than the probe's own.
    """

    enough: float
    ignores: str
    needs_new_data: bool


@dataclass(frozen=True)
class Metric:
    """A score of one layer's outputs against the labels.

    Attributes:
        name: Its key in results.json, and its attribute of a result.
        words: Its name in a sentence. `heading` is its name above a narrow column.
        compute: From one layer's weighted rows to the score in each resample: [draws].
        lowest: The lowest score that there can be. The highest is 1, unless `has_unit`.
        chance: From the test labels to the best score of an answer that ignores the prompt.
        least_error: The standard error at chance. Only a metric with one can be tested against
            chance, and so be a run's headline.
        counts_rows: Whether the score moves in steps of about one row's share.
        effective_rows: For a score that is a share, how many independent rows would make a plain
            share as uncertain. Near 0 and 1 its interval is widened by that.
        has_unit: Whether it is an error in the labels' own unit, which needs an axis of its own.
        is_macro: Whether, with more than two labels, it is the mean of their own scores.
        for_imbalance: Whether it is shown only where the labels are imbalanced, or on request.
    """

    # The class that `compute` takes. It is made from one layer's outputs, the labels and weights.
    weighted_rows: ClassVar[type[Any]]

    name: str
    words: str
    heading: str
    compute: Callable[[Any], Array]
    lowest: float = 0.0
    chance: Callable[[Labels], float] | None = None
    least_error: Callable[[Scores, Units], float | Array] | None = None
    counts_rows: bool = False
    effective_rows: Callable[[Labels], float] | None = None
    has_unit: bool = False
    is_macro: bool = False
    for_imbalance: bool = False
    ranking: Ranking | None = None
