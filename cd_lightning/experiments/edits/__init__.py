"""Edits: from which layer does the LLM use the concept? `fit --data.answers`, and steering."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.experiments import Experiment
from cd_lightning.experiments.edits.record import Use
from cd_lightning.runs.record import RunRecord

if TYPE_CHECKING:
    from lightning.pytorch import Callback


class EditSettings(RecordedSettings):
    """With answers, a run reads the residual stream, since only there an edit is carried on."""

    @property
    def usual_site(self) -> str:
        return "residual" if self.answers else super().usual_site

    def check_flags(self) -> None:
        super().check_flags()
        if self.answers and (self.random_weights or self.site != "residual"):
            if self.random_weights:
                why = "--data.random_weights has no answers"
            else:
                why = f"an edit at --data.site {self.site} is not carried on"
            raise InputError(
                "--data.answers edits a trained LLM's residual stream between labels, and "
                f"{why}. Leave out one of the two."
            )


def callback() -> "Callback":
    from cd_lightning.experiments.edits.editing import DirectionEdits  # Slow to import.

    return DirectionEdits()


def steer(
    run: RunRecord, model: Any, *, layer: int, towards: object, strength: float = 1.0
) -> AbstractContextManager[None]:
    """A context in which `model` adds a label's direction to one layer's output, at all tokens.

    The direction leads from the other labels' mean state to that of `towards`, and `strength`
    counts in its length. The run must have read the residual stream.
    """
    from cd_lightning.experiments.edits.steering import steering  # Slow to import.

    return steering(run, model, layer, str(towards), strength)


EXPERIMENT = Experiment(
    settings=EditSettings, callback=callback, part=Use, methods={"steer": steer}
)
