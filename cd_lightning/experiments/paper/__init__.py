"""What only repeats Jin et al. 2025: its anchors, figures and tables, and its authors' files."""

from typing import TYPE_CHECKING

from cd_lightning.experiments import Experiment
from cd_lightning.runs.severity import Severity, WarningKind

if TYPE_CHECKING:
    from cd_lightning.report.chapters import Chapter


def chapter() -> "Chapter":
    from cd_lightning.experiments.paper.report import CHAPTER  # Slow to import.

    return CHAPTER


EXPERIMENT = Experiment(
    chapter=chapter,
    warnings={
        "no_question": WarningKind(Severity.MAY_BE_WRONG, "the prompt may ask no question"),
        "no_chat_template": WarningKind(Severity.MAY_BE_WRONG, "asked without a chat template"),
        "cut_off": WarningKind(Severity.MAY_BE_WRONG, "some replies were cut off"),
        "unreadable": WarningKind(Severity.MAY_BE_WRONG, "some replies are no clear answer"),
        "other_words": WarningKind(Severity.MAY_BE_WRONG, "the model prefers other answer words"),
        "one_answer": WarningKind(Severity.SHOWS_LESS, "nearly always gives the same answer"),
    },
)
