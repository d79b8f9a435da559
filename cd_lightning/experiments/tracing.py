"""A trace is a `fit` of the probes of all spans at once, with callbacks of its own."""

from typing import TYPE_CHECKING, Any, cast

import torch

from cd_lightning.callbacks.tracing import TwinPatching
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, tagged, takes_flags
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.module import LayerProbes
from cd_lightning.run_batch import RunBatch
from cd_lightning.tasks import task_for

if TYPE_CHECKING:
    from cd_lightning.planning.plan import Plan
    from cd_lightning.planning.trace_plan import TracePlan

DATA_DEFAULTS: dict[str, Any] = {"site": "residual"}
PROBE_DEFAULTS: dict[str, Any] = {"statistics": False}  # A trace has no use for the control.
_TRACED_READ = {"site": "residual", "span": "prompt", "pooling": "last"}


class SpanDataModule(HiddenStateDataModule):
    """The LLM, the dataset and the twins, with the states of every span."""

    @takes_flags(DataSettings)
    def __init__(self, **flags: Any) -> None:
        check_traceable(DataSettings(**flags))
        super().__init__(**flags)

    @staticmethod
    def plan_fit(given: DataSettings, device: torch.device, in_memory: InMemory) -> "Plan":
        from cd_lightning.planning.trace_plan import plan_trace  # Slow to import.

        return plan_trace(given, device, in_memory)


class SpanProbes(LayerProbes):
    """One probe per span and layer, all trained at once. Its Trainer needs a `TraceWriter`."""

    needed_callbacks = (TwinPatching,)

    def training_step(self, batch: RunBatch) -> None:
        if cast("TracePlan", batch.plan).has_probes:
            super().training_step(batch)
        else:
            self.trainer.should_stop = True


def check_traceable(given: DataSettings) -> None:
    """Refuses the settings that a trace cannot follow."""
    task_for(given).require_classes(
        "A trace patches between answers, and a regression has none. Use `fit` with --data.span "
        "to find where numbers can be read."
    )
    for each in tagged(given, Tag.READ):
        if getattr(given, each.name) not in (None, _TRACED_READ[each.name]):
            raise InputError(
                "A trace reads the residual stream at the last token of every span. Leave out "
                f"--data.{each.name}, or use `fit` to read one span in that way."
            )
    if given.reference_column:
        raise InputError(
            "A trace patches between fixed answers. Use `fit` with --data.reference_column."
        )
    if given.repeats:
        raise InputError("A trace has one split. Use --data.folds in place of --data.repeats.")
    if given.random_weights:
        raise InputError("An untrained LLM has no answers. Use `fit` with --data.random_weights.")
