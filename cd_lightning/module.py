"""The LightningModule: every layer's probe at once."""

import os
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, ClassVar, Self, cast

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from cd_lightning.analysis.arrays import Array
from cd_lightning.analysis.metrics import measure
from cd_lightning.analysis.scores import Labels, Scores
from cd_lightning.assessment.scoring import ScoredProbes, gathered_scores
from cd_lightning.base.devices import widest_float
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.callbacks.checkpointing import is_last_iteration
from cd_lightning.callbacks.concept_depth import ConceptDepth
from cd_lightning.callbacks.edits import DirectionEdits
from cd_lightning.callbacks.gpu_memory import FreeGpu
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import settings_from, takes_flags
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.probes.batch import ALL, Ranks
from cd_lightning.probes.budget import over_budget
from cd_lightning.probes.design import Design
from cd_lightning.probes.optimizers import build_optimizer, default_optimizer
from cd_lightning.probes.stack import ProbeStack, stack_for
from cd_lightning.probes.training import Job, Training, new_stack
from cd_lightning.reporting.logged import training_tag
from cd_lightning.run_batch import RunBatch, RunDataModule, ScoringLoader, fit_batch
from cd_lightning.runs.checkpoints import (
    CheckpointInfo,
    check_finished,
    find_checkpoint,
    store_info,
    stored_info,
)
from cd_lightning.tasks import check_known_metric, task_for
from cd_lightning.trainer_checks import check_trainer


class LayerProbes(LightningModule):
    """One probe per layer, all trained at once.

    Attributes:
        trained: What a checkpoint says of the probes.
        layer: The one that answers in `predict`. By default the run's choice, or its peak.
    """

    needed_callbacks: ClassVar[tuple[type[Callback], ...]] = (ConceptDepth, DirectionEdits, FreeGpu)
    stack: ProbeStack
    trained: CheckpointInfo

    @takes_flags(ProbeSettings)
    def __init__(self, *, optimizer: OptimizerCallable | None = None, **flags: Any) -> None:
        super().__init__()
        settings = ProbeSettings(**flags)
        check_known_metric(settings.metric)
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
        self._training: Training | None = None
        # It describes the weights that are about to be loaded, and then becomes `trained`.
        self._pending_info: CheckpointInfo | None = None
        self.register_load_state_dict_pre_hook(_prepare_for_state_dict)  # type: ignore[no-untyped-call]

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
        """Adds the callbacks that the Trainer lacks, and checks it, since this hook runs first."""
        if not isinstance(getattr(self.trainer, "datamodule", None), RunDataModule):
            raise InputError(
                "LayerProbes needs its states: pass datamodule=HiddenStateDataModule()."
            )
        check_trainer(self.trainer)
        listed = self.trainer.callbacks  # type: ignore[attr-defined]
        kinds = self.needed_callbacks
        return [kind() for kind in kinds if not any(isinstance(each, kind) for each in listed)]

    def setup(self, stage: str) -> None:
        """Lays out the fits, and refuses settings that do not suit the plan before the LLM runs."""
        self._training = None
        if stage == "fit":
            plan = fit_batch(self.trainer).plan
            group = ProcessGroup.of(self.trainer)
            method = plan.task.training
            self.settings = plan.resolved(self._given)
            group.check_same(vars(self.settings))
            seed = plan.settings.seed
            self._design = Design(
                self.settings, plan.split, plan.task, plan.prompts, seed, method.needs_inner_folds
            )
            plan.check_room(method.workload(self.settings, self._design), group)
            self.trained = plan.untrained(self.settings)
            self._build_stack(plan.source.n_layers, plan.source.width)
        self._narrow_to_device()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        plan = fit_batch(self.trainer).plan
        usual = plan.task.training.default_optimizer(self.settings, self.stack.weight.shape[-1])
        decay = self.settings.penalties[0] / len(plan.split.fitted)
        return build_optimizer(self.stack, self._optimizer_factory or usual, decay)

    def on_train_batch_start(self, batch: RunBatch, batch_idx: int) -> None:
        width = batch.loader.coverage.width
        if width != self.stack.weight.shape[-1]:  # Some sites show their width only as they run.
            self._build_stack(batch.plan.source.n_layers, width)
            self.trainer.strategy.setup_optimizers(self.trainer)

    def training_step(self, batch: RunBatch) -> None:
        """One iteration over all training rows."""
        optimizer = self.optimizers()
        assert isinstance(optimizer, LightningOptimizer)
        if self._training is None:
            self._training = self._start_training(batch, optimizer.optimizer)
            self._record(self._training)
        # Through Lightning's wrapper, whose count of steps is what triggers a checkpoint.
        self._training.iterate(optimizer.step)
        self._record(self._training)
        if self._training.finished:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        """Scores the test rows, which nothing has read until now."""
        if self._training is None:
            return
        self._training.close()
        self._training = None
        batch = fit_batch(self.trainer)
        loader = batch.loader
        scored = self._score(batch)
        repeats = [
            gathered_scores(self.stack, rows, loader.group) for rows in loader.repeat_batches()
        ]
        curves = batch.plan.task.curves(scored.scores)
        self.trained = self.trained.with_peak(curves, batch.plan.metric(self.settings))
        batch.scored = replace(scored, info=self.trained, notices=self._notices, repeats=repeats)

    def on_test_start(self) -> None:
        self._check_trained()
        task_for(self.trained.settings).check_metric(self.settings.metric)
        cast(ScoringLoader, self.trainer.test_dataloaders).plan_for(self.trained)

    def on_predict_start(self) -> None:
        self._check_trained()
        cast(ScoringLoader, self.trainer.predict_dataloaders).plan_for(self.trained, self.layer)

    def test_step(self, batch: RunBatch) -> None:
        batch.scored = self._score(batch)

    def predict_step(self, batch: RunBatch) -> Tensor:
        """The predictions for all ranks' rows, in the input's order.

        They are [rows], or [rows, classes], or [rows, targets].
        """
        layer = self.trained.layer_to_predict(self.layer)
        batch.scored = self._score(batch, slice(layer, layer + 1))
        answers = task_for(self.trained.settings).answers(batch.scored.scores.outputs[0])
        return torch.from_numpy(answers).T.squeeze(1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        has_ended = self._training is None or is_last_iteration(self.trainer)
        store_info(checkpoint, replace(self.trained, has_ended=has_ended))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._pending_info = stored = stored_info(checkpoint)
        if self._trainer is None:
            self.settings = self._given = settings_from(
                ProbeSettings, stored.settings, optimizer=self.settings.optimizer
            )
        elif self.trainer.state.fn == "fit":
            stored.check_resumable(fit_batch(self.trainer).plan.facts | vars(self.settings))
            self._pending_info = self.trained

    def _check_trained(self) -> None:
        if not hasattr(self, "trained"):
            raise InputError(
                "There are no trained probes. Pass --ckpt_path, or in Python take them from "
                "LayerProbes.from_run."
            )

    def _build_stack(self, layers: int, width: int) -> None:
        device = self.trainer.strategy.root_device
        seed = self.trained.settings.seed
        stack = new_stack(self.settings, self._design, (layers, width), widest_float(device), seed)
        self.stack = stack.to(device)

    def _narrow_to_device(self) -> None:
        """Casts the probes to float32 if the Trainer's device has no float64."""
        is_bound = self._trainer is not None and hasattr(self, "stack")
        if is_bound and widest_float(self.trainer.strategy.root_device) == torch.float32:
            self.stack.float()

    def _start_training(self, batch: RunBatch, optimizer: torch.optim.Optimizer) -> Training:
        plan = batch.plan
        group = ProcessGroup.of(self.trainer)
        method = plan.task.training
        rows = batch.loader.train_batch()
        _, count, width = rows.states.shape
        workload = method.workload(self.settings, self._design)
        rows.budget = plan.memory_budget(count, width, group.size, workload)
        least = max(group.gather(lambda: rows.budget.least_bytes))
        self._notices = [*self._design.notices, *over_budget(plan.given.memory_gb, least)]
        add_up = partial(self.trainer.strategy.reduce, reduce_op="sum")
        job = Job(
            settings=self.settings,
            design=self._design,
            stack=self.stack,
            optimizer=optimizer,
            rows=rows,
            ranks=Ranks(group.rank, group.size, add_up),
            score_layers=partial(_layer_scores, plan.metric(self.settings)),
        )
        return method(job)

    def _record(self, training: Training) -> None:
        """Notes where training stands, for the checkpoint, the progress bar and the loggers."""
        outcome = training.summary(self.global_step)
        if outcome is None:
            return
        self.trained = replace(self.trained, outcome=outcome, state_scale=training.state_scale)
        summary = {
            "objective": fmean(outcome.objective),
            "converged": float(sum(outcome.converged)),
        }
        self.log_dict(summary, logger=False)
        by_layer = {training_tag(layer): value for layer, value in enumerate(outcome.objective)}
        for logger in self.loggers:
            logger.log_metrics(by_layer, step=self.global_step)

    def _score(self, batch: RunBatch, layers: slice = ALL) -> ScoredProbes:
        """Scores all ranks' test rows."""
        loader = batch.loader
        scores = gathered_scores(self.stack, loader.test_batch(), loader.group, layers)
        weights = self.stack.for_raw_states(task_for(self.trained.settings).export_tolerance)
        return ScoredProbes(self.trained, scores, weights, self.settings)


def _layer_scores(metric: str, outputs: Array, labels: Labels) -> Array:
    return measure(Scores.of(outputs, labels), [metric])[metric].array


def _prepare_for_state_dict(
    probes: LayerProbes, stored: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Before a state dictionary is loaded, gives the probes a stack of its shape.

    It also replaces `trained`. Weights that come without their checkpoint, as from ddp_spawn, must
    not keep the description of earlier weights.
    """
    vars(probes).pop("trained", None)
    if probes._pending_info is not None:
        probes.trained = probes._pending_info
        probes._pending_info = None
    own = {name.removeprefix(f"{prefix}stack."): each for name, each in stored.items()}
    present = probes.stack.state_dict() if hasattr(probes, "stack") else {}
    if "weight" not in own:
        return
    if own.keys() != present.keys() or any(own[name].shape != present[name].shape for name in own):
        probes.stack = stack_for(own)
        probes._narrow_to_device()
