"""The LightningModule: every layer's probe at once."""

import math
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from cd_lightning import checkpoints
from cd_lightning.base.errors import InputError
from cd_lightning.callbacks import ConceptDepth
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.probes.features import Features
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import CrossEntropy
from cd_lightning.probes.rows import Ranks, Rows, widest_float
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.probes.training import Outcome, Training, build_optimizer
from cd_lightning.reporting.tensorboard import training_tag
from cd_lightning.trainer_checks import check_trainer


class LayerProbes(LightningModule):
    """One logistic probe per layer, all trained at once to the optimum."""

    stack: ProbeStack

    def __init__(self, *, l2: float = 1.0, optimizer: OptimizerCallable | None = None) -> None:
        """One logistic probe per layer, all trained at once to the optimum.

        Args:
            l2: The paper's lambda, in mean cross-entropy + lambda/(2n) * |weights|^2. It equals
                1/C in scikit-learn.
            optimizer: A torch optimizer to use in place of the built-in L-BFGS, such as
                torch.optim.Adam. The objective stays the same, but may take far more epochs.
        """
        super().__init__()
        if not 0 < l2 < math.inf:
            raise InputError(
                f"--model.l2 is {l2}. Pass a positive number (the paper's is 1): without a "
                "penalty, rows that can be separated have no optimum."
            )
        self.automatic_optimization = False
        self.l2 = float(l2)
        self._optimizer_factory = optimizer or StackedLBFGS
        # A trial, so that a faulty optimizer is refused before the LLM runs.
        trial = build_optimizer(ProbeStack(1, 1, 1, 1), self._optimizer_factory, self.l2)
        self.optimizer_name = type(trial).__name__
        self._training: Training | None = None
        self._settings: dict[str, object] = {}
        self.outcome: Outcome | None = None
        self.state_scale: list[float] = []
        self.register_load_state_dict_pre_hook(_shape_like_stored)  # type: ignore[no-untyped-call]

    def forward(self, states: Tensor) -> Tensor:
        """states: [layers, rows, width] -> the positive class's logits: [layers, rows]."""
        logits: Tensor = self.stack(states)
        return logits[0, :, 0]

    @property
    def settings(self) -> dict[str, object]:
        return {"l2": self.l2, "optimizer": self.optimizer_name}

    def configure_callbacks(self) -> list[Callback]:
        # The one hook that precedes extraction, which nobody should sit through to be refused.
        check_trainer(self.trainer, getattr(self.trainer, "datamodule", None))
        listed = self.trainer.callbacks  # type: ignore[attr-defined]
        return [] if any(isinstance(each, ConceptDepth) for each in listed) else [ConceptDepth()]

    def setup(self, stage: str) -> None:
        data: HiddenStateDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        layers, width = data.plan.cache.spec.layers, data.supply.width
        self.stack = ProbeStack(
            1, layers, 1, width, widest_float(self.trainer.strategy.root_device)
        )
        self._weight_decay = self.l2 / len(data.plan.split.train)
        data.team.check_same(self.settings)
        self._settings = {**data.settings, **self.settings}
        self._training = self.outcome = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.stack, self._optimizer_factory, self._weight_decay)

    def training_step(self, rows: Rows) -> None:
        """One iteration over all training rows."""
        optimizer = self.optimizers()
        assert isinstance(optimizer, LightningOptimizer)
        if self._training is None:
            self._started = time.perf_counter()
            self._training = self._start(rows, optimizer.optimizer)
            self._log_objective(self._training)
        # Through Lightning's wrapper, whose count of steps is what triggers a checkpoint.
        self._training.iterate(optimizer.step)
        self._log_objective(self._training)
        if self._training.finished:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        if self._training is not None:
            seconds = time.perf_counter() - self._started
            self.outcome = self._training.outcome(self.global_step, seconds)
            self._training.close()
        self._training = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.store_settings(checkpoint, self._settings)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.stored_settings(checkpoint)
        if self._trainer is not None:
            checkpoints.check_resumable(stored, self._settings)
        else:
            self.l2, self._settings = stored["l2"], stored

    def _start(self, rows: Rows, optimizer: torch.optim.Optimizer) -> Training:
        def add_up(total: Tensor) -> Tensor:
            result: Tensor = self.trainer.strategy.reduce(total, reduce_op="sum")
            return result

        ranks = Ranks(self.global_rank, self.trainer.world_size, add_up)
        features = Features(rows, self.device, ranks)
        self.state_scale = features.scale.tolist()
        labels = rows.labels[None].to(self.device)
        loss = CrossEntropy(features, labels, row_weights=torch.ones_like(labels))
        return Training(self.stack, loss, optimizer, self._weight_decay)

    def _log_objective(self, training: Training) -> None:
        values, converged = training.evaluation.value[0], training.evaluation.converged[0]
        self.log_dict(
            {"objective": values.mean(), "converged": converged.sum().float()}, logger=False
        )
        by_layer = {training_tag(layer): value for layer, value in enumerate(values.tolist())}
        for logger in self.loggers:
            logger.log_metrics(by_layer, step=self.global_step)


def _shape_like_stored(probes: LayerProbes, stored: dict[str, Any], prefix: str, *_: Any) -> None:
    """Outside `fit`, and in the process that ddp_spawn starts from, `setup` has made no stack."""
    weight = stored.get(f"{prefix}stack.weight")
    if weight is not None and (
        not hasattr(probes, "stack") or probes.stack.weight.shape != weight.shape
    ):
        fits, layers, classes, width = weight.shape
        probes.stack = ProbeStack(fits, layers, classes, width, weight.dtype)
