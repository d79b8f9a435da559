"""The DataModule: streams prompts through the frozen LLM, and serves the cached states."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from lightning.pytorch import LightningDataModule

from cd_lightning.base.devices import CPU
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.signals import handling_sigterm, terminate
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import takes_flags
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.probes.batch import StateBatch
from cd_lightning.runs.checkpoints import CheckpointInfo, find_checkpoint

if TYPE_CHECKING:  # They are imported when they are used, so that `--help` is quick.
    from cd_lightning.runs.loader import StateLoader
    from cd_lightning.runs.plan import Plan


class HiddenStateDataModule(LightningDataModule):
    """The LLM, the dataset, and which hidden states are read.

    Attributes:
        plan: The rows, their prompts and the split, before the LLM has run.
        loader: Of the states, once the cache has them.
        companions: A sweep's later runs, whose states the same pass over the prompts can give.
    """

    plan: "Plan"
    loader: "StateLoader"

    @takes_flags(DataSettings)
    def __init__(self, **flags: Any) -> None:
        super().__init__()
        self.settings = DataSettings(**flags)
        self.in_memory = InMemory()
        self.companions: list[DataSettings] = []
        self._on_sigterm: Any = None

    @classmethod
    def from_run(cls, run: str | os.PathLike[str], **options: Any) -> Self:
        """With the LLM and template of a run, and unless `dataset` is another, with its rows."""
        _, trained = find_checkpoint(run)
        return cls(**trained.flags_for(options.get("dataset"), options.get("subset")) | options)

    def setup(self, stage: str) -> None:
        """Plans `fit`. Under a Trainer the LLM runs later, when all hooks have seen the plan."""
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        if stage == "fit":
            from cd_lightning.runs.plan import plan_fit
            from cd_lightning.runs.twins import check_twins

            plan = self._agree_on(plan_fit)
            ProcessGroup.of(self.trainer).gather(lambda: check_twins(plan))
            if self.trainer is None:
                self._extract()

    def train_dataloader(self) -> Iterable[StateBatch]:
        """This rank's share of the training rows as one batch, so that an epoch is an iteration."""
        batch = self._extract().train_batch()
        return _OneBatch(lambda: batch)

    def test_dataloader(self) -> Iterable[StateBatch]:
        """This rank's share of the run's test rows, or of another dataset's unseen rows."""
        from cd_lightning.runs.reuse import plan_test

        self._agree_on(partial(plan_test, trained=self._trained()))
        return _OneLateBatch(lambda: self._extract().test_batch())

    def predict_dataloader(self) -> Iterable[StateBatch]:
        """This rank's share of all rows, whose states reach only as deep as they must."""
        from cd_lightning.runs.reuse import plan_predict

        trained = self._trained()
        group = ProcessGroup.of(self.trainer)
        layer = trained.layer_to_predict(self._of_probes("layer"))
        plan = self._agree_on(partial(plan_predict, trained=trained))
        if not all(group.gather(lambda: all(plan.cache.holds(plan.keys.values())))):
            self.plan = replace(plan, extractor=plan.extractor.down_to(layer))
        return _OneLateBatch(lambda: self._extract().test_batch())

    def _of_probes(self, name: str) -> Any:
        return getattr(self.trainer and self.trainer.lightning_module, name, None)

    def _trained(self) -> CheckpointInfo:
        if not isinstance(trained := self._of_probes("trained"), CheckpointInfo):
            raise InputError(
                "There are no trained probes. Pass --ckpt_path, or in Python take them from "
                "LayerProbes.from_run."
            )
        return trained

    def _agree_on(self, make: Callable[..., "Plan"]) -> "Plan":
        """Makes the plan, and sees that it is the same on all ranks."""
        group = ProcessGroup.of(self.trainer)
        device = self.trainer.strategy.root_device if self.trainer else CPU
        vars(self).pop("loader", None)

        def plan_if(wanted: bool) -> None:
            if wanted:
                self.plan = make(self.settings, device, self.in_memory)

        # One rank of each machine downloads and hashes, and the others then find that done.
        group.gather(lambda: plan_if(group.leads_machine))
        group.gather(lambda: plan_if(not group.leads_machine))
        group.check_same(self.plan.facts)
        return self.plan

    def _extract(self) -> "StateLoader":
        from cd_lightning.runs.loader import StateLoader

        if not hasattr(self, "loader"):
            progress = self.trainer is None or self.trainer.progress_bar_callback is not None
            # Lightning's own handler would put SIGTERM off until the batch is there, for hours.
            own = terminate if self._on_sigterm == signal.SIG_DFL else self._on_sigterm
            with handling_sigterm(own):
                group = ProcessGroup.of(self.trainer)
                self.loader = StateLoader(self.plan, group, progress, self.companions)
        return self.loader


class _OneBatch:
    """A loader of one batch. A DataLoader would get a sampler that repeats rows among ranks."""

    def __init__(self, batch: Callable[[], StateBatch]) -> None:
        self._batch = batch

    def __iter__(self) -> Iterator[StateBatch]:
        yield self._batch()


class _OneLateBatch(_OneBatch):
    """One that Lightning fetches only after its starting hooks, since it knows the length."""

    def __len__(self) -> int:
        return 1
