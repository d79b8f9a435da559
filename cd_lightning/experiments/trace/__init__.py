"""Trace: on which tokens, at which layers and by which parts does the LLM use the concept?

`run.py` has the order of a trace.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from cd_lightning.config.fields import Tag, setting
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.experiments import Experiment
from cd_lightning.experiments.trace.record import Trace
from cd_lightning.runs.severity import Severity

if TYPE_CHECKING:
    from cd_lightning.report.chapters import Chapter


@dataclass(frozen=True, kw_only=True)
class TraceSettings(RecordedSettings):
    unequal_spans: Literal["leave_out", "last"] = setting(
        "leave_out",
        Tag.ROWS | Tag.SPLIT,
        "In a trace, what becomes of twins whose spans differ in their number of tokens. They are "
        "left out, or with last, as many last tokens are patched as both have.",
    )


def chapter() -> "Chapter":
    from cd_lightning.experiments.trace.report import CHAPTER  # Slow to import.

    return CHAPTER


EXPERIMENT = Experiment(
    settings=TraceSettings,
    record=Trace,
    chapter=chapter,
    warnings={
        "spans_cut": Severity.MAY_BE_WRONG,
        "twins_drawn": Severity.SHOWS_LESS,
        "unequal_spans": Severity.SHOWS_LESS,
        "later_tokens": Severity.SHOWS_LESS,
        "prompts_recur": Severity.SHOWS_LESS,
        "no_heads": Severity.SHOWS_LESS,
        "no_parts": Severity.SHOWS_LESS,
        "rows_without_twin": Severity.HARMLESS,
    },
)
