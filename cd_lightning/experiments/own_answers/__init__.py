"""The model's own answers: from which layer does it know that it will be wrong?

With `--data.reference_column` the LLM responds to each prompt, and the grades become the labels.
"""

from typing import TYPE_CHECKING

from cd_lightning.experiments import Experiment
from cd_lightning.experiments.own_answers.record import ResponseSummary
from cd_lightning.experiments.own_answers.settings import AnswerSettings
from cd_lightning.runs.severity import Severity, WarningKind

if TYPE_CHECKING:
    from cd_lightning.runs.plan import DraftPlan


def step(draft: "DraftPlan") -> "DraftPlan":
    if not AnswerSettings.of(draft.given).reference_column:
        return draft
    from cd_lightning.experiments.own_answers.labels import answered  # Slow to import.

    return answered(draft)


EXPERIMENT = Experiment(
    settings=AnswerSettings,
    step=step,
    part=ResponseSummary,
    warnings={
        "responses_cut_off": WarningKind(Severity.MAY_BE_WRONG, "many responses were cut off"),
    },
)
