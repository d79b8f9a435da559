"""The experiments: all that goes beyond a plain `fit`, with a folder or a file for each.

Those in `EXPERIMENTS` extend `fit` or the report. Each has an `EXPERIMENT` in its `__init__.py`,
which every command imports, so slow libraries are imported only where they are used. The others
(transfer and sweep) only use `fit`, and have a command each.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from cd_lightning.config.settings import RecordedSettings
    from cd_lightning.report.chapters import Chapter
    from cd_lightning.runs.parts import Part
    from cd_lightning.runs.plan import DraftPlan, Plan
    from cd_lightning.runs.severity import WarningKind

EXPERIMENTS = [
    "own_answers",
    "edits",
    "positions",
    "trace",
    "predict",
    "paper",
]


class Record(Protocol):
    """A result that is no run. It has a folder of its own, in which `load` finds its `file`."""

    file: ClassVar[str]

    @classmethod
    def read(cls, file: Path) -> Self: ...


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """What an experiment adds to `fit`. Every field is optional.

    Attributes:
        settings: A subclass of `RecordedSettings` with the experiment's own `--data.*` flags, and
            the defaults that they change.
        step: From rows to rows. It runs on every rank, after the prompts are tokenized and before
            the rows are split.
        reads: From the plan of a `fit` to plans that read its prompts elsewhere, by name. They
            share the run's pass through the LLM.
        callback: Makes a callback, which `LayerProbes` adds to the Trainer.
        part: The type of the experiment's part of a run's record.
        methods: By name, functions and properties that a `Result` gets. They take the result first.
        record: The type of a result that is no run, and has a folder of its own.
        chapter: Gives what the experiment adds to a report, beyond what its part does.
        warnings: The severity and the label of each of the experiment's own warnings, by code.
    """

    settings: "type[RecordedSettings] | None" = None
    step: "Callable[[DraftPlan], DraftPlan] | None" = None
    reads: "Callable[[Plan], Mapping[str, Plan]] | None" = None
    callback: "Callable[[], Callback] | None" = None
    part: "type[Part] | None" = None
    methods: Mapping[str, Callable[..., Any] | property] = field(default_factory=dict)
    record: type[Record] | None = None
    chapter: "Callable[[], Chapter] | None" = None
    warnings: "Mapping[str, WarningKind]" = field(default_factory=dict)


def experiments() -> list[Experiment]:
    return [import_module(f"{__name__}.{name}").EXPERIMENT for name in EXPERIMENTS]
