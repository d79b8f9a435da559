"""The LightningModule: every layer's probe at once."""

import os
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from cd_lightning.base.devices import widest_float
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.callbacks.checkpointing import is_last_iteration
from cd_lightning.callbacks.concept_depth import ConceptDepth
from cd_lightning.callbacks.loggers import training_tag
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import settings_from, takes_flags
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.datamodule import data_of
from cd_lightning.experiments import experiments
from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.stack import ProbeStack, stack_for
from cd_lightning.probes.training import Training
from cd_lightning.runs.checkpoints import (
    CheckpointInfo,
    check_finished,
    find_checkpoint,
    store_info,
    stored_info,
)
from cd_lightning.runs.settings import probe_settings
from cd_lightning.stats.metrics.by_layer import LayerMetrics
from cd_lightning.stats.scores import Scores
from cd_lightning.tasks import task_for
from cd_lightning.trainer import check_trainer

if TYPE_CHECKING:
    from cd_lightning.runs.fitting import ScoredProbes


class LayerProbes(LightningModule):
    """One probe per layer, all trained at once.

    It takes all training rows in each step, and stops by itself at the optimum.

    Attributes:
        stack: The probes: [fits, layers, outputs, width]. Folds and the control are further fits.
        metrics: torchmetrics' accuracy, F1 and AUC of each layer, on the last stage's test rows.
        scored: The probes with their scores, once a stage has ended.
        predicted: One layer's scores of the rows of the last `predict`.
        trained: What a checkpoint says of the probes.
        layer: The one that answers in `predict`. By default the run's choice, or its peak.
        window: If it is set, `predict` scores every row by its highest so many consecutive tokens.
    """

    stack: ProbeStack
    trained: CheckpointInfo
    predicted: Scores

    @takes_flags(ProbeSettings)
    def __init__(self, *, optimizer: OptimizerCallable | None = None, **flags: Any) -> None:
        super().__init__()
        self.settings = self._given = probe_settings(optimizer, **flags)
        self.optimizer_factory = optimizer
        self.automatic_optimization = False
        self.layer: int | None = None
        self.window: int | None = None
        self.metrics = LayerMetrics()
        self.scored: ScoredProbes | None = None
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

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the plan, which may hold an LLM. `setup` gets it again."""
        return {name: each for name, each in super().__getstate__().items() if name != "_fitting"}

    def forward(self, states: Tensor) -> Tensor:
        """states: [layers, rows, width] -> the positive class's logits: [layers, rows].

        With more than two classes, all of their logits: [layers, rows, classes]. In regression
        they are the predictions, and classes are targets.
        """
        self.stack.check_layout(states)
        return self.stack.answers(states)[0].transpose(1, 2).squeeze(2)

    def configure_callbacks(self) -> list[Callback]:
        """Adds the callbacks that the Trainer lacks, and checks it, since this hook runs first."""
        data_of(self.trainer)
        check_trainer(self.trainer)
        listed = self.trainer.callbacks  # type: ignore[attr-defined]
        needed = [ConceptDepth(), *(each.callback() for each in experiments() if each.callback)]
        return [new for new in needed if not any(isinstance(each, type(new)) for each in listed)]

    def setup(self, stage: str) -> None:
        """Lays out the fits, and refuses settings that do not suit the plan before the LLM runs."""
        from cd_lightning.runs.fitting import Fitting  # Slow to import.

        self._training = None
        self.scored = None
        self.metrics.clear()
        if stage == "fit":
            plan = data_of(self.trainer).plan
            self._fitting = Fitting(plan, self._given, self.optimizer_factory)
            self._fitting.check_room()
            self.settings = self._fitting.settings
            self.trained = plan.untrained(self.settings)
            self.stack = self._fitting.new_stack(plan.source.n_layers, plan.source.width)
        self._narrow_to_device()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """By default L-BFGS over all layers at once. The L2 penalty is its weight decay."""
        return self._fitting.new_optimizer(self.stack)

    def on_train_batch_start(self, batch: StateBatch, batch_idx: int) -> None:
        layers, _, width = batch.states.shape
        if width != self.stack.centre.shape[-1]:  # Some sites show their width only as they run.
            self.stack = self._fitting.new_stack(layers, width)
            self.trainer.strategy.setup_optimizers(self.trainer)

    def training_step(self, batch: StateBatch) -> None:
        """One iteration over all training rows."""
        optimizer = self.optimizers()
        assert isinstance(optimizer, LightningOptimizer)
        if self._training is None:
            self._training = self._fitting.start(batch, self.stack, optimizer.optimizer)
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
        states = data_of(self.trainer).extract()
        scored = self._score(states.test_batch())
        repeats = [self._scores_of(rows) for rows in states.repeat_batches()]
        self.trained = self.trained.with_peak(scored.curves, states.plan.metric(self.settings))
        notices = self._fitting.notices
        self.scored = replace(scored, info=self.trained, notices=notices, repeats=repeats)

    def test_step(self, batch: StateBatch) -> None:
        self.scored = self._score(batch)

    def predict_step(self, batch: StateBatch) -> Tensor:
        """The predictions for all ranks' rows, in the input's order.

        They are [rows], or [rows, classes], or [rows, targets].
        """
        from cd_lightning.runs.trained import predicted_scores

        layer = self.trained.layer_to_predict(self.layer)
        data = data_of(self.trainer)
        with data.stopping_at_once():
            self.predicted = predicted_scores(self.stack, batch, data.plan, layer)
        answers = task_for(self.trained.settings).answers(self.predicted.outputs[0])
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
            stored.check_resumable(self._fitting.plan.facts | vars(self.settings))
            self._pending_info = self.trained
            if len(checkpoint["state_dict"]["stack.gain"]) != len(self.stack.gain):
                # Its release laid out other fits. Training starts anew, and has the same optimum.
                checkpoint |= {"state_dict": self.state_dict(), "optimizer_states": []}

    def training_batch(self, rows: StateBatch) -> StateBatch:
        """The training rows with their weights in each fold. The DataModule asks for it."""
        return self._fitting.training_batch(rows)

    def checked_info(self) -> CheckpointInfo:
        """What is known of the probes, which must be trained, and suit any metric asked for."""
        if not hasattr(self, "trained"):
            raise InputError(
                "There are no trained probes. Pass --ckpt_path, or in Python take them from "
                "LayerProbes.from_run."
            )
        task_for(self.trained.settings).check_metric(self.settings.metric)
        return self.trained

    def _narrow_to_device(self) -> None:
        """Casts the probes to float32 if the Trainer's device has no float64."""
        is_bound = self._trainer is not None and hasattr(self, "stack")
        if is_bound and widest_float(self.trainer.strategy.root_device) == torch.float32:
            self.stack.float()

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

    def _score(self, batch: StateBatch) -> "ScoredProbes":
        """Scores all ranks' test rows by every metric of the task."""
        from cd_lightning.runs.fitting import ScoredProbes, with_fold_offsets

        task = task_for(self.trained.settings)
        plan = data_of(self.trainer).plan
        scores = replace(self._scores_of(batch), in_folds=bool(plan.settings.folds))
        if folds := plan.held_out_by:
            scores = with_fold_offsets(scores, self.stack, batch, plan.context.group, folds)
        curves = task.curves(scores, self.metrics.score(scores) if task.classes else {})
        weights = self.stack.for_raw_states(task.export_tolerance)
        return ScoredProbes(self.trained, scores, curves, weights, self.settings)

    def _scores_of(self, batch: StateBatch) -> Scores:
        from cd_lightning.runs.fitting import gathered_scores

        return gathered_scores(self.stack, batch, ProcessGroup.of(self.trainer))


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
    described = probes.trained.settings if hasattr(probes, "trained") else probes.settings
    own = {name.removeprefix(f"{prefix}stack."): each for name, each in stored.items()}
    present = probes.stack.state_dict() if hasattr(probes, "stack") else {}
    if "centre" not in own:
        return
    if own.keys() != present.keys() or any(own[name].shape != present[name].shape for name in own):
        probes.stack = stack_for(own, described.probe)
        probes._narrow_to_device()
