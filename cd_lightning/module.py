"""The LightningModule: every layer's probe at once."""

import os
from collections import Counter
from dataclasses import asdict, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from cd_lightning.base.errors import InputError
from cd_lightning.base.precision import exact_products
from cd_lightning.base.records import Outcome
from cd_lightning.callbacks import ConceptDepth
from cd_lightning.data.options import locate
from cd_lightning.data.overlap import remember
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.harness.checks import check_trainer
from cd_lightning.pipeline import checkpoints
from cd_lightning.pipeline.checkpoints import ROW_FLAGS, Trained
from cd_lightning.probes.budget import Load
from cd_lightning.probes.design import Design
from cd_lightning.probes.fitting import Fitting, load_of, new_stack
from cd_lightning.probes.logits import logit_count, probabilities
from cd_lightning.probes.options import Kind, ProbeSettings, checked_l2
from cd_lightning.probes.rows import ALL, Ranks, Rows, widest_float
from cd_lightning.probes.stack import ProbeStack, stack_for
from cd_lightning.probes.training import build_optimizer, default_optimizer
from cd_lightning.probes.weighting import ClassWeight, checked_weight
from cd_lightning.reporting.settings import Settings
from cd_lightning.reporting.tensorboard import training_tag

if TYPE_CHECKING:
    from cd_lightning.pipeline.planning import Plan
    from cd_lightning.pipeline.serving import Server
    from cd_lightning.reporting.scores import Scores


class LayerProbes(LightningModule):
    """One probe per layer, all trained at once."""

    stack: ProbeStack
    trained: Trained
    scores: "Scores"

    def __init__(
        self,
        *,
        probe: Kind = "logistic",
        l2: float | list[float] = 1.0,
        standardize: bool = False,
        class_weight: ClassWeight | None = None,
        choose_layer: bool = False,
        statistics: bool = True,
        optimizer: OptimizerCallable | None = None,
    ) -> None:
        """One probe per layer, all trained at once.

        Args:
            probe: Logistic regression, as in the paper; an MLP with one hidden layer; or the
                difference of the class means.
            l2: The paper's lambda, in mean cross-entropy + lambda/(2n) * |weights|^2. It equals
                1/C in scikit-learn. From a list, each layer takes the one that does best in
                cross-validation on the training rows.
            standardize: Scale every feature to unit variance on the training rows.
            class_weight: How much each label's rows count in the loss: balanced, so that all labels
                count alike, or weights by label. By default all rows count alike.
            choose_layer: Choose the layer for predict by cross-validation on the training rows, as
                a list of l2 does too.
            statistics: Add intervals, the significant jump, the onset, a text baseline, a control
                with shuffled labels, and a verdict.
            optimizer: A torch optimizer to use in place of the built-in L-BFGS, such as
                torch.optim.Adam. The objective stays the same, but may take far more epochs.
        """
        super().__init__()
        if optimizer is not None and probe == "mean_difference":
            raise InputError("The difference of the class means needs no --model.optimizer.")
        self.automatic_optimization = False
        self._optimizer_factory = optimizer
        # A trial, so that a faulty optimizer is refused before the LLM runs.
        trial = build_optimizer(ProbeStack(1, 1, 1, 1), optimizer or default_optimizer(probe, 1), 1)
        self.settings = ProbeSettings(
            probe=probe,
            l2=checked_l2(l2),
            standardize=standardize,
            class_weight=checked_weight(class_weight),
            choose_layer=choose_layer,
            statistics=statistics,
            optimizer="none" if probe == "mean_difference" else type(trial).__name__,
        )
        self.layer: int | None = None  # Of `predict`.
        self.has_iterated = False
        self._fitting: Fitting | None = None
        self._describes_next_weights: Trained | None = None
        self.register_load_state_dict_pre_hook(_make_room)  # type: ignore[no-untyped-call]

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
        return self.stack.answers(states)[0].transpose(1, 2).squeeze(2)

    @property
    def server(self) -> "Server":
        return self._data.server

    def configure_callbacks(self) -> list[Callback]:
        # The one hook that precedes extraction, which nobody should sit through to be refused.
        check_trainer(self.trainer, getattr(self.trainer, "datamodule", None))
        listed = self.trainer.callbacks  # type: ignore[attr-defined]
        return [] if any(isinstance(each, ConceptDepth) for each in listed) else [ConceptDepth()]

    def prepare_for(self, plan: "Plan") -> Load:
        """Called before extraction, so that what does not suit the rows is refused at once."""
        classes, seed = plan.settings.classes, plan.settings.seed
        self._design = Design(self.settings, plan.split, classes, plan.prompts, seed)
        return load_of(self.settings, self._design, len(classes))

    def chosen_layer(self) -> int:
        choices = (self.layer, self.trained.outcome.best_layer, self.trained.peak)
        layer, layers = next((n for n in choices if n is not None), None), len(self.stack.centre)
        if layer is None or not 0 <= layer < layers:
            fault = "The run's peak is not known" if layer is None else f"--layer is {layer}"
            raise InputError(f"{fault}. Pass a --layer from 0 to {layers - 1}.")
        return layer

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        plan, dtype = self.server.plan, widest_float(self.trainer.strategy.root_device)
        shape = (plan.cache.spec.layers, len(plan.settings.classes), self.server.supply.width)
        self.stack = new_stack(self.settings, self._design, shape, dtype, plan.settings.seed)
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
            outcome=Outcome([], [], [], [], None, 0, 0),
        )
        self._fitting, self.has_iterated = None, False

    def configure_optimizers(self) -> torch.optim.Optimizer:
        usual = default_optimizer(self.settings.probe, self.stack.weight.shape[-1])
        decay = self.settings.penalties[0] / sum(self.trained.class_counts)
        return build_optimizer(self.stack, self._optimizer_factory or usual, decay)

    def training_step(self, rows: Rows) -> None:
        """One iteration over all training rows."""
        optimizer = self.optimizers()
        assert isinstance(optimizer, LightningOptimizer)
        if self._fitting is None:
            ranks = Ranks(self.global_rank, self.trainer.world_size, self._add_up)
            self._fitting = Fitting(
                self.settings, self._design, self.stack, optimizer.optimizer, rows, ranks
            )
            self._record(self._fitting)
        # Through Lightning's wrapper, whose count of steps is what triggers a checkpoint.
        self._fitting.iterate(optimizer.step)
        self._record(self._fitting)
        self.has_iterated = True
        if self._fitting.finished:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        if self._fitting is not None:
            self._fitting.close()
        self._fitting = None

    def test_step(self, rows: Rows) -> None:
        self.scores = self.score(rows)

    def predict_step(self, rows: Rows) -> Tensor:
        """All ranks' rows in the input's order: [rows], or for more than two [rows, classes]."""
        layer = self.chosen_layer()
        self.scores = self.score(rows, slice(layer, layer + 1))
        return probabilities(self.scores.logits[0]).T.squeeze(1)

    def score(self, rows: Rows, layers: slice = ALL) -> "Scores":
        """Of all ranks' test rows, given this rank's. In folds, by the probes that lacked them."""
        folds, device = self.server.plan.split.folds, self.stack.weight.device
        parts = torch.tensor([folds.get(each, -1) + 1 for each in rows.ids], device=device).long()

        @torch.no_grad()
        @exact_products()
        def own_logits() -> Tensor:
            shape = (len(self.stack.centre[layers]), logit_count(len(self.trained.class_counts)))
            # Made beforehand, since small tensors kept between the blocks stop memory being reused.
            logits = torch.empty(2, *shape, len(parts), dtype=torch.float64)
            for block in rows.blocks(layers=layers):
                states = rows.states[layers, block].to(device)
                logits[..., block] = self.stack.answers(states, parts[block], layers).cpu()
            return logits

        has_control = bool(self.stack.chosen[int(bool(folds)), 1, 0] >= 0)
        return self.server.test_scores(own_logits, has_control)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.store(checkpoint, self.trained)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.stored(checkpoint)
        if self._trainer is not None and self.trainer.state.fn == "fit":
            stored.check_resumable(self.server.plan.facts | asdict(self.settings))
            self._describes_next_weights = self.trained
        else:
            self._describes_next_weights = stored
        if self._trainer is None:
            self.settings = replace(stored.probe_settings, optimizer=self.settings.optimizer)

    @property
    def _data(self) -> HiddenStateDataModule:
        data: HiddenStateDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        return data

    def _add_up(self, total: Tensor) -> Tensor:
        result: Tensor = self.trainer.strategy.reduce(total, reduce_op="sum")
        return result

    def _record(self, fitting: Fitting) -> None:
        outcome = fitting.outcome(self.global_step)
        self.trained = replace(self.trained, outcome=outcome, state_scale=fitting.state_scale)
        summary = {
            "objective": fmean(outcome.objective),
            "converged": float(sum(outcome.converged)),
        }
        self.log_dict(summary, logger=False)
        by_layer = {training_tag(layer): value for layer, value in enumerate(outcome.objective)}
        for logger in self.loggers:
            logger.log_metrics(by_layer, step=self.global_step)


def _make_room(probes: LayerProbes, stored: dict[str, Any], prefix: str, *_: Any) -> None:
    """Outside `fit`, and in the process that ddp_spawn starts from, `setup` has made no stack.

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
