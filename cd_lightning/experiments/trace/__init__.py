"""Trace: on which tokens, at which layers and by which parts does the LLM use the concept?

`run.py` has the order of a trace.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from cd_lightning.config.fields import Tag, setting
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.experiments import Experiment
from cd_lightning.experiments.trace.record import Trace
from cd_lightning.runs.severity import Severity, WarningKind

if TYPE_CHECKING:
    from cd_lightning.report.chapters import Chapter


@dataclass(frozen=True, kw_only=True)
class TraceSettings(RecordedSettings):
    unequal_spans: Literal["leave_out", "last"] = setting(
        "leave_out",
        Tag.ROWS | Tag.SPLIT,
        "What a trace does if a span's length differs between a prompt and its twin: leave_out "
        "drops the pair, and last patches as many final tokens as both have.",
    )


def chapter() -> "Chapter":
    from cd_lightning.experiments.trace.report import CHAPTER  # Slow to import.

    return CHAPTER


EXPERIMENT = Experiment(
    settings=TraceSettings,
    record=Trace,
    chapter=chapter,
    warnings={
        "spans_cut": WarningKind(Severity.MAY_BE_WRONG, "spans were patched only in part"),
        "twins_drawn": WarningKind(
            Severity.SHOWS_LESS, "paired prompts differ in more than the label"
        ),
        "unequal_spans": WarningKind(Severity.SHOWS_LESS, "pairs of unequal length were left out"),
        "later_tokens": WarningKind(
            Severity.SHOWS_LESS, "much of the effect is on later answer tokens"
        ),
        "prompts_recur": WarningKind(Severity.SHOWS_LESS, "prompts recur in many pairs"),
        "no_heads": WarningKind(Severity.SHOWS_LESS, "attention heads could not be patched"),
        "no_parts": WarningKind(Severity.SHOWS_LESS, "attention and MLP could not be patched"),
        "rows_without_twin": WarningKind(Severity.HARMLESS, "unpaired rows were left out"),
    },
)
