"""The DataModule: streams prompts through the frozen LLM, and serves the cached states."""

import os
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from cd_lightning.base.devices import CPU
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.signals import handling_sigterm, terminate
from cd_lightning.callbacks.device_lines import show_device
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import takes_flags
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.run_batch import FitLoader, RunBatch, RunDataModule, ScoringLoader
from cd_lightning.runs.checkpoints import CheckpointInfo, find_checkpoint
from cd_lightning.runs.files import save_responses
from cd_lightning.tasks import task_for
from cd_lightning.trainer_checks import check_device_map

if TYPE_CHECKING:  # The planning is imported when it is used, so that `--help` is quick.
    from cd_lightning.planning.pending import PendingPlan, PlanDraft
    from cd_lightning.planning.plan import Plan


class HiddenStateDataModule(RunDataModule):
    """The LLM, the dataset, and which hidden states are read.

    Attributes:
        in_memory: A notebook's rows, model or states, in place of those that the settings name.
        companions: A sweep's later runs, whose states the same pass over the prompts can give.
    """

    @takes_flags(DataSettings)
    def __init__(self, **flags: Any) -> None:
        super().__init__()
        self.settings = DataSettings(**flags)
        task_for(self.settings).check_data_settings(self.settings)
        self.in_memory = InMemory()
        self.companions: list[DataSettings] = []
        self._on_sigterm: Any = None

    @classmethod
    def from_run(cls, run: str | os.PathLike[str], **options: Any) -> Self:
        """A DataModule with a run's LLM and template, and unless `dataset` is another, its rows."""
        _, trained = find_checkpoint(run)
        return cls(**trained.flags_for(options.get("dataset"), options.get("subset")) | options)

    @staticmethod
    def plan_fit(given: DataSettings, device: torch.device, in_memory: InMemory) -> "PlanDraft":
        """Settles the rows, the prompts and the split of `fit`, as far as that needs no LLM."""
        from cd_lightning.planning.planner import draft_fit

        return draft_fit(given, device, in_memory)

    def setup(self, stage: str) -> None:
        """Plans `fit`. The LLM runs only if its responses are the labels, and else later."""
        handler = signal.getsignal(signal.SIGTERM)
        self._on_sigterm = terminate if handler == signal.SIG_DFL else handler
        if self.trainer is not None:
            check_device_map(self.trainer, self.settings)
        if stage == "fit":
            from cd_lightning.assessment.twins import check_twins

            plan = self._agreed_plan(self.plan_fit)
            ProcessGroup.of(self.trainer).gather(lambda: check_twins(plan))
            self._fit_batch = self._batch(plan)

    def train_dataloader(self) -> FitLoader:
        """All training rows as one batch, so that an epoch is an iteration."""
        return FitLoader(self._fit_batch)

    def test_dataloader(self) -> ScoringLoader:
        """The run's own test rows, or those of another dataset that the probes have not seen."""
        return ScoringLoader(self._test_batch)

    def predict_dataloader(self) -> ScoringLoader:
        """All rows, whose states reach only as deep as the layer that predicts."""
        return ScoringLoader(self._predict_batch)

    def _test_batch(self, trained: CheckpointInfo, _: int | None) -> RunBatch:
        from cd_lightning.planning.trained import draft_test

        return self._batch(self._agreed_plan(partial(draft_test, trained=trained)))

    def _predict_batch(self, trained: CheckpointInfo, asked: int | None) -> RunBatch:
        from cd_lightning.planning.trained import down_to, draft_predict

        layer = trained.layer_to_predict(asked)
        plan = self._agreed_plan(partial(draft_predict, trained=trained))
        batch = self._batch(down_to(plan, layer, ProcessGroup.of(self.trainer)))
        batch.layer = asked
        return batch

    @property
    def _shows_progress(self) -> bool:
        return self.trainer is None or self.trainer.progress_bar_callback is not None

    def _batch(self, plan: "Plan") -> RunBatch:
        group = ProcessGroup.of(self.trainer)
        return RunBatch(plan, group, self._shows_progress, self._on_sigterm, self.companions)

    def _agreed_plan(self, make: Callable[..., "PlanDraft"]) -> "Plan":
        """Makes the plan on every rank, and refuses ranks whose plans differ."""
        from cd_lightning.planning.pending import PendingPlan

        group = ProcessGroup.of(self.trainer)
        device = self.trainer.strategy.root_device if self.trainer else CPU
        plans = []

        def plan_if(is_turn: bool) -> None:
            if is_turn:
                plans.append(make(self.settings, device, self.in_memory))

        # One rank of each machine downloads and hashes, and the others then find that done.
        group.gather(lambda: plan_if(group.leads_machine))
        group.gather(lambda: plan_if(not group.leads_machine))
        (draft,) = plans
        plan = self._answered(draft, group) if isinstance(draft, PendingPlan) else draft
        group.check_same(plan.facts)
        return plan

    def _answered(self, draft: "PendingPlan", group: ProcessGroup) -> "Plan":
        """Lets the LLM answer on all ranks, and finishes the plan. A run that stops there saves."""
        from cd_lightning.planning.own_answers import OneSidedError

        group.check_same(draft.facts)
        if self.trainer is not None and group.rank == 0 and self._shows_progress:
            show_device(self.trainer, draft.extractor.llm)  # Before the longest wait.
        with handling_sigterm(self._on_sigterm):
            responses = draft.responses(group, self._shows_progress)
        plans = []

        def finish() -> None:
            try:
                plans.append(draft.finish(responses))
            except OneSidedError as error:
                if group.rank == 0:  # All ranks raise the error of the first.
                    path = save_responses(self._folder_of_runs(), error.responses_csv)
                    raise InputError(f"{error} The responses are in {path}.") from None

        try:
            group.gather(finish)
        except InputError:
            draft.extractor.llm.release()
            raise
        return plans[0]

    def _folder_of_runs(self) -> Path | None:
        """The folder that holds this run's folder, if it has one."""
        logger = self.trainer.logger if self.trainer else None
        return Path(logger.log_dir).parent if logger and logger.log_dir else None
