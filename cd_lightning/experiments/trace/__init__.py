"""Trace: on which tokens, at which layers and by which heads does the LLM use the concept?

`run.py` has the order of a trace.
"""

from typing import TYPE_CHECKING

from cd_lightning.experiments import Experiment
from cd_lightning.experiments.trace.record import Trace
from cd_lightning.runs.severity import Severity

if TYPE_CHECKING:
    from cd_lightning.report.chapters import Chapter


def chapter() -> "Chapter":
    from cd_lightning.experiments.trace.report import CHAPTER  # Slow to import.

    return CHAPTER


EXPERIMENT = Experiment(
    record=Trace,
    chapter=chapter,
    warnings={
        "twins_drawn": Severity.SHOWS_LESS,
        "prompts_recur": Severity.SHOWS_LESS,
        "no_heads": Severity.SHOWS_LESS,
        "rows_without_twin": Severity.HARMLESS,
    },
)
