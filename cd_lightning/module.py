"""The LightningModule: every layer's probe at once."""

import math
import os
import time
from collections import Counter
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from cd_lightning import checkpoints
from cd_lightning.base.errors import InputError
from cd_lightning.base.records import Outcome
from cd_lightning.callbacks import ConceptDepth
from cd_lightning.checkpoints import ROW_FLAGS, Trained
from cd_lightning.data.options import locate
from cd_lightning.data.overlap import remember
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.probes.features import Features
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.logits import logit_count, probabilities
from cd_lightning.probes.objective import CrossEntropy
from cd_lightning.probes.rows import ALL, Ranks, Rows, widest_float
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.probes.training import Training, build_optimizer
from cd_lightning.probes.weighting import ClassWeight, checked_weight, class_weights
from cd_lightning.reporting.settings import ProbeSettings, Settings
from cd_lightning.reporting.tensorboard import training_tag
from cd_lightning.trainer_checks import check_trainer

if TYPE_CHECKING:
    from cd_lightning.planning import Plan
    from cd_lightning.reporting.files import Scores
    from cd_lightning.serving import Server


class LayerProbes(LightningModule):
    """One logistic probe per layer, all trained at once to the optimum."""

    stack: ProbeStack
    trained: Trained
    scores: "Scores"

    def __init__(
        self,
        *,
        l2: float = 1.0,
        class_weight: ClassWeight | None = None,
        optimizer: OptimizerCallable | None = None,
    ) -> None:
        """One logistic probe per layer, all trained at once to the optimum.

        Args:
            l2: The paper's lambda, in mean cross-entropy + lambda/(2n) * |weights|^2. It equals
                1/C in scikit-learn.
            class_weight: How much each label's rows count in the loss: balanced, so that all labels
                count alike, or weights by label. By default all rows count alike.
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
        self._optimizer_factory = optimizer or StackedLBFGS
        # A trial, so that a faulty optimizer is refused before the LLM runs.
        trial = build_optimizer(ProbeStack(1, 1, 1, 1), self._optimizer_factory, l2)
        self.settings = ProbeSettings(float(l2), checked_weight(class_weight), type(trial).__name__)
        self.layer: int | None = None  # Of `predict`. By default the run's peak.
        self.has_iterated = False
        self._training: Training | None = None
        self.register_load_state_dict_pre_hook(_shape_like_stored)  # type: ignore[no-untyped-call]

    @classmethod
    def from_run(cls, run: str | os.PathLike[str]) -> Self:
        """The trained probes of a run's folder, or of a checkpoint, on the CPU."""
        path, trained = checkpoints.find_checkpoint(run)
        probes = cls.load_from_checkpoint(path, map_location="cpu", weights_only=True)
        probes.trained = trained
        return probes

    def forward(self, states: Tensor) -> Tensor:
        """states: [layers, rows, width] -> the positive class's logits: [layers, rows].

        With more than two classes, all of their logits: [layers, rows, classes].
        """
        logits: Tensor = self.stack(states)[0]
        return logits.transpose(1, 2).squeeze(2)

    @property
    def server(self) -> "Server":
        return self._data.server

    def configure_callbacks(self) -> list[Callback]:
        # The one hook that precedes extraction, which nobody should sit through to be refused.
        check_trainer(self.trainer, getattr(self.trainer, "datamodule", None))
        listed = self.trainer.callbacks  # type: ignore[attr-defined]
        return [] if any(isinstance(each, ConceptDepth) for each in listed) else [ConceptDepth()]

    def logits_for(self, plan: "Plan") -> int:
        """How many a row has at a layer. Asked before extraction, so a misfit is refused here."""
        names = plan.settings.classes
        class_weights(self.settings.class_weight, names, torch.ones(len(names)))
        return logit_count(len(names))

    def chosen_layer(self) -> int:
        layer, layers = (
            self.trained.peak if self.layer is None else self.layer,
            len(self.stack.centre),
        )
        if layer is None or not 0 <= layer < layers:
            fault = "The run's peak is not known" if layer is None else f"--layer is {layer}"
            raise InputError(f"{fault}. Pass a --layer from 0 to {layers - 1}.")
        return layer

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        plan, dtype = self.server.plan, widest_float(self.trainer.strategy.root_device)
        layers, width = plan.cache.spec.layers, self.server.supply.width
        self.stack = ProbeStack(1, layers, self.logits_for(plan), width, dtype)
        self._weight_decay = self.settings.l2 / len(plan.split.train)
        self.server.team.check_same(asdict(self.settings))
        counts, data = Counter(row.label for row in plan.split.train), self._data
        self.trained = Trained(
            settings=Settings(**vars(plan.settings), **vars(self.settings)),
            fingerprints=plan.fingerprints,
            row_flags={name: getattr(data.data_options, name) for name in ROW_FLAGS},
            llm_location=data.llm_options.location,
            dataset_location=locate(data.data_options.dataset),
            class_counts=[counts[label] for label in range(len(plan.settings.classes))],
            seen=remember(plan.split.train, plan.prompts),
            state_scale=[],
            outcome=Outcome([], [], [], 0, 0),
        )
        self._training, self.has_iterated = None, False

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
        outcome = self._training.outcome(self.global_step, time.perf_counter() - self._started)
        self.trained, self.has_iterated = replace(self.trained, outcome=outcome), True
        if self._training.finished:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        if self._training is not None:
            self._training.close()
        self._training = None

    def test_step(self, rows: Rows) -> None:
        self.scores = self.score(rows)

    def predict_step(self, rows: Rows) -> Tensor:
        """All ranks' rows in the input's order: [rows], or for more than two [rows, classes]."""
        layer = self.chosen_layer()
        self.scores = self.score(rows, slice(layer, layer + 1))
        return probabilities(self.scores.logits[0]).T.squeeze(1)

    def score(self, rows: Rows, layers: slice = ALL) -> "Scores":
        """Of all ranks' test rows, given this rank's."""

        @torch.no_grad()
        def own_logits() -> Tensor:
            bias = self.stack.bias[0, layers]
            # Made beforehand, since small tensors kept between the blocks stop memory being reused.
            logits = torch.empty(*bias.shape, len(rows.labels), dtype=bias.dtype)
            for block in rows.blocks(layers=layers):
                logits[..., block] = self.stack(rows.states[layers, block].to(bias.device), layers)[
                    0
                ]
            return logits

        return self.server.test_scores(own_logits)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.store(checkpoint, self.trained)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.stored(checkpoint)
        if self._trainer is not None and self.trainer.state.fn == "fit":
            stored.check_resumable(self.server.plan.facts | asdict(self.settings))
        else:
            self.trained = stored

    @property
    def _data(self) -> HiddenStateDataModule:
        data: HiddenStateDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        return data

    def _start(self, rows: Rows, optimizer: torch.optim.Optimizer) -> Training:
        def add_up(total: Tensor) -> Tensor:
            result: Tensor = self.trainer.strategy.reduce(total, reduce_op="sum")
            return result

        ranks = Ranks(self.global_rank, self.trainer.world_size, add_up)
        features = Features(rows, self.device, ranks)
        self.trained = replace(self.trained, state_scale=features.scale.tolist())
        names, counts = self.trained.settings.classes, torch.tensor(self.trained.class_counts)
        weights = class_weights(self.settings.class_weight, names, counts)[rows.labels]
        labels, weights = rows.labels[None].to(self.device), weights[None].to(features.dtype)
        loss = CrossEntropy(features, labels, weights.to(self.device), len(names))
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
