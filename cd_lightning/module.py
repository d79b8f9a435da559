"""The LightningModule: every layer's probe at once."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from cd_lightning.base.devices import widest_float
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import Curves
from cd_lightning.callbacks import ConceptDepth
from cd_lightning.checkpointing import is_last_iteration
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import picked, takes_flags
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.probes.batch import ALL, Ranks, StateBatch
from cd_lightning.probes.budget import over_budget
from cd_lightning.probes.design import Design
from cd_lightning.probes.logits import probabilities
from cd_lightning.probes.optimizers import build_optimizer, default_optimizer
from cd_lightning.probes.ridge_training import RidgeTraining
from cd_lightning.probes.stack import ProbeStack, stack_for
from cd_lightning.probes.tasks import task_for
from cd_lightning.probes.training import Training, new_stack, workload_of
from cd_lightning.reporting.logged import training_tag
from cd_lightning.runs.checkpoints import (
    CheckpointInfo,
    check_finished,
    find_checkpoint,
    store_info,
    stored_info,
)
from cd_lightning.runs.scored_probes import ScoredProbes
from cd_lightning.runs.scores import gathered_scores
from cd_lightning.trainer_checks import check_trainer

if TYPE_CHECKING:
    from cd_lightning.runs.plan import Plan


class LayerProbes(LightningModule):
    """One probe per layer, all trained at once.

    Attributes:
        trained: What a checkpoint says of the probes.
        scored: The test rows' scores, for callbacks: after training, `test` and `predict`.
        layer: The one that answers in `predict`. By default the run's choice, or its peak.
    """

    stack: ProbeStack
    trained: CheckpointInfo

    @takes_flags(ProbeSettings)
    def __init__(self, *, optimizer: OptimizerCallable | None = None, **flags: Any) -> None:
        super().__init__()
        settings = ProbeSettings(**flags)
        name = "none"
        if settings.probe != "mean_difference":
            # A trial, so that a faulty optimizer is refused before the LLM runs.
            factory = optimizer or default_optimizer(settings.probe, 1)
            name = type(build_optimizer(ProbeStack(1, 1, 1, 1), factory, 1)).__name__
        elif optimizer is not None:
            raise InputError("The difference of the class means needs no --model.optimizer.")
        self.settings = self._given = replace(settings, optimizer=name)
        self._optimizer_factory = optimizer
        self.automatic_optimization = False
        self.layer: int | None = None
        self.scored: ScoredProbes | None = None
        self._training: Training | RidgeTraining | None = None
        self._batch: StateBatch | None = None
        self._describes_next_weights: CheckpointInfo | None = None
        self.register_load_state_dict_pre_hook(_make_room)  # type: ignore[no-untyped-call]

    @classmethod
    def from_run(cls, run: str | os.PathLike[str]) -> Self:
        """The trained probes of a run's folder, or of a checkpoint, on the CPU."""
        path, trained = find_checkpoint(run)
        check_finished(path, trained)
        probes = cls.load_from_checkpoint(path, map_location="cpu", weights_only=True)
        probes.trained = trained
        return probes

    def forward(self, states: Tensor) -> Tensor:
        """states: [layers, rows, width] -> the positive class's logits: [layers, rows].

        With more than two classes, all of their logits: [layers, rows, classes]. In regression
        they are the predictions, and classes are targets.
        """
        self.stack.check_layout(states)
        return self.stack.answers(states)[0].transpose(1, 2).squeeze(2)

    def configure_callbacks(self) -> list[Callback]:
        check_trainer(self.trainer, getattr(self.trainer, "datamodule", None))  # The first hook.
        listed = self.trainer.callbacks  # type: ignore[attr-defined]
        return [] if any(isinstance(each, ConceptDepth) for each in listed) else [ConceptDepth()]

    def setup(self, stage: str) -> None:
        """Lays out the fits, and before the LLM runs refuses what does not suit the plan."""
        self.scored = self._training = None
        if stage == "fit":
            plan = self._plan
            group = ProcessGroup.of(self.trainer)
            self.settings = plan.resolved(self._given)
            group.check_same(vars(self.settings))
            self._design = Design(
                self.settings, plan.split, plan.task, plan.prompts, plan.settings.seed
            )
            plan.check_room(workload_of(self.settings, self._design), group)
            self.trained = plan.untrained(self.settings)
            self._build_stack(plan.extractor.width)
        self._narrow_to_device()

    def on_test_start(self) -> None:
        picked(ProbeSettings, self.trained.settings, metric=self.settings.metric).for_task(
            self.trained.settings
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        usual = default_optimizer(self.settings.probe, self.stack.weight.shape[-1])
        usual = torch.optim.SGD if self._plan.settings.is_regression else usual
        decay = self.settings.penalties[0] / len(self._plan.split.fitted)
        return build_optimizer(self.stack, self._optimizer_factory or usual, decay)

    def on_train_batch_start(self, batch: StateBatch, batch_idx: int) -> None:
        width = batch.states.shape[2]
        if width != self.stack.weight.shape[-1]:  # Some sites show their width only as they run.
            self._build_stack(width)
            self.trainer.strategy.setup_optimizers(self.trainer)

    def training_step(self, batch: StateBatch) -> None:
        """One iteration over all training rows."""
        optimizer = self.optimizers()
        assert isinstance(optimizer, LightningOptimizer)
        if self._training is None:
            self._training = self._start_training(batch, optimizer.optimizer)
            if isinstance(self._training, Training):
                self._record(self._training)
        # Through Lightning's wrapper, whose count of steps is what triggers a checkpoint.
        self._training.iterate(optimizer.step)
        self._record(self._training)
        if self._training.finished:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        if self._training is None or self._batch is None or self._batch.held_out is None:
            return
        self._training.close()
        held_out, repeats = self._batch.held_out, self._batch.repeats
        self._training = self._batch = None
        scored = self._score(held_out, notices=self._notices)
        group = ProcessGroup.of(self.trainer)
        others = [gathered_scores(self.stack, self._plan.task, each, group) for each in repeats]
        self.trained = self.trained.with_peak(scored.curves, self._plan.metric(self.settings))
        self.scored = replace(scored, info=self.trained, repeats=others)

    def test_step(self, batch: StateBatch) -> None:
        self._score(batch)

    def predict_step(self, batch: StateBatch) -> Tensor:
        """All ranks' rows in the input's order: [rows], or [rows, classes] or [rows, targets]."""
        layer = self.trained.layer_to_predict(self.layer)
        logits = self._score(batch, slice(layer, layer + 1)).scores.logits
        is_regression = self.trained.settings.is_regression
        return (logits[0] if is_regression else probabilities(logits[0])).T.squeeze(1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        has_ended = self._training is None or is_last_iteration(self.trainer)
        store_info(checkpoint, replace(self.trained, has_ended=has_ended))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._describes_next_weights = stored = stored_info(checkpoint)
        if self._trainer is None:
            self.settings = self._given = picked(
                ProbeSettings, stored.settings, optimizer=self.settings.optimizer
            )
        elif self.trainer.state.fn == "fit":
            stored.check_resumable(self._plan.facts | vars(self.settings))
            self._describes_next_weights = self.trained

    @property
    def _plan(self) -> "Plan":
        return cast("Plan", self.trainer.datamodule.plan)  # type: ignore[attr-defined]

    def _build_stack(self, width: int) -> None:
        plan, device = self._plan, self.trainer.strategy.root_device
        shape = (plan.cache.spec.layers, width)
        dtype = widest_float(device)
        self.stack = new_stack(self.settings, self._design, shape, dtype, plan.settings.seed).to(
            device
        )

    def _narrow_to_device(self) -> None:
        """Probes that were trained in float64 may be bound for a device without it."""
        is_bound = self._trainer is not None and hasattr(self, "stack")
        if is_bound and widest_float(self.trainer.strategy.root_device) == torch.float32:
            self.stack.float()

    def _start_training(
        self, batch: StateBatch, optimizer: torch.optim.Optimizer
    ) -> Training | RidgeTraining:
        plan = self._plan
        group = ProcessGroup.of(self.trainer)
        (_, rows, width) = batch.states.shape
        batch.budget = plan.memory_budget(
            rows, width, group.size, workload_of(self.settings, self._design)
        )
        least = max(group.gather(lambda: batch.budget.least_bytes))
        self._notices = [*self._design.notices, *over_budget(plan.given.memory_gb, least)]
        self._batch = batch
        ranks = Ranks(
            group.rank, group.size, partial(self.trainer.strategy.reduce, reduce_op="sum")
        )
        if plan.settings.is_regression:
            return RidgeTraining(self.settings, self._design, self.stack, batch, ranks)
        metric = plan.metric(self.settings)
        return Training(self.settings, self._design, self.stack, optimizer, batch, ranks, metric)

    def _record(self, training: Training | RidgeTraining) -> None:
        outcome = training.summary(self.global_step)
        self.trained = replace(self.trained, outcome=outcome, state_scale=training.state_scale)
        summary = {
            "objective": fmean(outcome.objective),
            "converged": float(sum(outcome.converged)),
        }
        self.log_dict(summary, logger=False)
        by_layer = {training_tag(layer): value for layer, value in enumerate(outcome.objective)}
        for logger in self.loggers:
            logger.log_metrics(by_layer, step=self.global_step)

    def _score(
        self, batch: StateBatch, layers: slice = ALL, notices: Iterable[Notice] = ()
    ) -> ScoredProbes:
        """Scores all ranks' test rows, given this rank's. The rows to predict get no curves."""
        task = task_for(self.trained.settings)
        scores = gathered_scores(self.stack, task, batch, ProcessGroup.of(self.trainer), layers)
        curves = Curves() if self.trainer.predicting else task.curves(scores.logits, scores.labels)
        self.scored = ScoredProbes(
            self.trained,
            scores,
            curves,
            self.stack.for_raw_states(task.export_tolerance),
            self.settings,
            [*notices],
        )
        return self.scored


def _make_room(probes: LayerProbes, stored: dict[str, Any], prefix: str, *_: Any) -> None:
    """Makes the stack that a state dictionary is about to be loaded into, if none fits it.

    Weights that come without their checkpoint, as from ddp_spawn, must not inherit an old account.
    """
    vars(probes).pop("trained", None)
    if probes._describes_next_weights is not None:
        probes.trained, probes._describes_next_weights = probes._describes_next_weights, None
    own = {name.removeprefix(f"{prefix}stack."): each for name, each in stored.items()}
    present = probes.stack.state_dict() if hasattr(probes, "stack") else {}
    if "weight" in own and (
        own.keys() != present.keys() or any(own[name].shape != present[name].shape for name in own)
    ):
        probes.stack = stack_for(own)
        probes._narrow_to_device()
