"""The one batch of a run, through which the DataModule, the module and the callbacks meet.

All rows are one batch, and Lightning hands it to each of them in turn. The DataModule makes it with
the plan. The module takes its states, and adds the probes' scores. An intervention adds findings.
`ConceptDepth` makes the result of all that. None of them reads an attribute of another.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from lightning.pytorch import LightningDataModule, Trainer

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.signals import handling_sigterm
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings

if TYPE_CHECKING:  # They are imported when they are used, so that `--help` is quick.
    from cd_lightning.assessment.scoring import ScoredProbes
    from cd_lightning.planning.loader import StateLoader
    from cd_lightning.planning.plan import Plan
    from cd_lightning.runs.checkpoints import CheckpointInfo

Record = TypeVar("Record")


class Findings(Protocol[Record]):
    """What an intervention has found, for the record of a run or of a trace."""

    def added_to(self, record: Record, /) -> Record: ...


class RunBatch:
    """A run under way. It is no dataclass, which Lightning would take apart and copy in each epoch.

    Attributes:
        scored: The probes with their scores, once the module has made those.
        findings: Those of the interventions.
        layer: In `predict`, the one that the user asked for, if any.

    Args:
        on_sigterm: The handler of SIGTERM during long work, in place of Lightning's.
        companions: A sweep's later runs, whose states the same pass over the prompts can give.
    """

    def __init__(
        self,
        plan: "Plan",
        group: ProcessGroup,
        progress: bool,
        on_sigterm: Any,
        companions: Sequence[DataSettings] = (),
    ) -> None:
        self.plan = plan
        self.scored: ScoredProbes | None = None
        self.findings: list[Findings[Any]] = []
        self.layer: int | None = None
        self._group = group
        self._progress = progress
        self._on_sigterm = on_sigterm
        self._companions = companions

    @cached_property
    def loader(self) -> "StateLoader":
        """The way to the rows' states. Its first use runs the LLM, and must be on all ranks."""
        from cd_lightning.planning.loader import StateLoader

        with self.stopping_at_once():
            return StateLoader(self.plan, self._group, self._progress, self._companions)

    def scored_probes(self) -> "ScoredProbes":
        """The probes with their scores, at the end of a stage."""
        if self.scored is None:
            raise InputError(
                "No iteration was left to run. Raise --trainer.max_epochs or --trainer.max_steps."
            )
        return self.scored

    def stopping_at_once(self) -> AbstractContextManager[None]:
        """A context for long work. Lightning would put SIGTERM off until a step ends, for hours."""
        return handling_sigterm(self._on_sigterm)


class FitLoader:
    """The loader of `fit`. A DataLoader would get a sampler that repeats rows among ranks."""

    def __init__(self, batch: RunBatch) -> None:
        self.batch = batch

    def __iter__(self) -> Iterator[RunBatch]:
        self.batch.loader  # noqa: B018 - Lightning fetches ahead, so the LLM runs before training.
        yield self.batch


class ScoringLoader:
    """The loader of `test` and `predict`, whose rows depend on the probes that they are for.

    The module calls `plan_for` as the stage starts. Lightning fetches the batch only after that,
    since it knows the loader's length.
    """

    def __init__(self, make_batch: Callable[["CheckpointInfo", int | None], RunBatch]) -> None:
        self._make_batch = make_batch

    def plan_for(self, trained: "CheckpointInfo", layer: int | None = None) -> None:
        """Plans the rows for some probes, and for any `layer` that the user asked for."""
        self._batch = self._make_batch(trained, layer)

    def __iter__(self) -> Iterator[RunBatch]:
        yield self._batch

    def __len__(self) -> int:
        return 1


class RunDataModule(LightningDataModule):
    """A DataModule whose loaders are those of this file."""

    def train_dataloader(self) -> FitLoader:
        raise NotImplementedError


def fit_batch(trainer: Trainer) -> RunBatch:
    """The batch of `fit`, for the hooks that Lightning calls without it."""
    data: RunDataModule = trainer.datamodule  # type: ignore[attr-defined]
    return data.train_dataloader().batch
