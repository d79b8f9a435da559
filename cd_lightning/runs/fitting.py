"""Trains a plan's probes, and applies them to the test rows of all ranks."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor
from torch.optim import Optimizer

from cd_lightning.base.devices import exact_products, widest_float
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.llm.saved import unload_from_gpu
from cd_lightning.probes.batch import ALL, Ranks, StateBatch
from cd_lightning.probes.budget import over_budget
from cd_lightning.probes.design import CONTROL, REAL, Design
from cd_lightning.probes.optimizers import build_optimizer
from cd_lightning.probes.stack import OptimizerFactory, ProbeStack
from cd_lightning.probes.training import Job, Training, new_stack
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.terminal import iteration_bar
from cd_lightning.stats.arrays import Array
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import measure
from cd_lightning.stats.scores import Labels, Scores

MOST_ITERATIONS = 1000


class Fitting:
    """The fits that some settings ask for on a plan's rows, and their training.

    `LayerProbes` takes the steps one by one, under a Trainer. `trained_on` takes them all without
    one. All ranks must create it together, and it refuses what does not suit the plan.

    Attributes:
        settings: The probes' settings, with the defaults of the plan's task and labels.
        notices: The warnings about the training, once its batch has been made.
    """

    def __init__(
        self, plan: Plan, settings: ProbeSettings, optimizer: OptimizerFactory | None = None
    ) -> None:
        self.plan = plan
        self.settings = plan.resolved(settings)
        self._group = plan.context.group
        self._group.check_same(vars(self.settings))
        self._method = plan.task.training
        self._optimizer = optimizer
        seed = plan.settings.seed
        inner_folds = self._method.needs_inner_folds
        self.design = Design(self.settings, plan.split, plan.task, plan.prompts, seed, inner_folds)
        self._workload = self._method.workload(self.settings, self.design)
        self.notices: list[Notice] = []

    def check_room(self) -> None:
        """Refuses a disk that is too small for the states, before the LLM runs."""
        plan = self.plan
        rows = math.ceil(len(plan.split.fitted) / self._group.size)
        budget = plan.memory_budget((plan.source.n_layers, rows, plan.source.width), self._workload)
        plan.source.check_room(list(plan.keys.values()), self._group, budget.spill_bytes)

    def new_stack(self, layers: int, width: int) -> ProbeStack:
        device = self.plan.context.device
        dtype = widest_float(device)
        seed = self.plan.settings.seed
        return new_stack(self.settings, self.design, (layers, width), dtype, seed).to(device)

    def new_optimizer(self, stack: ProbeStack) -> Optimizer:
        """The optimizer of the probes, with λ / rows as its weight decay."""
        usual = self._method.default_optimizer(self.settings, stack.centre.shape[-1])
        decay = self.settings.penalties[0] / len(self.plan.split.fitted)
        return build_optimizer(stack, self._optimizer or usual, decay)

    def training_batch(self, rows: StateBatch) -> StateBatch:
        """This rank's training rows with their weights, and with the memory that they may take."""
        unload_from_gpu()  # The budget is by the memory that is free.
        budget = self.plan.memory_budget(rows.states.shape, self._workload)
        least = max(self._group.gather(lambda: budget.least_bytes))
        self.notices = [*self.design.notices, *over_budget(self.plan.given.memory_gb, least)]
        return self.design.weighted(rows).but(budget=budget)

    def start(self, rows: StateBatch, stack: ProbeStack, optimizer: Optimizer) -> Training:
        """The training of `stack` on a `training_batch`, ready for its first iteration."""
        group = self._group
        job = Job(
            settings=self.settings,
            design=self.design,
            stack=stack,
            optimizer=optimizer,
            rows=rows,
            ranks=Ranks(group.rank, group.size, group.add_up),
            score_layers=self._layer_scores,
        )
        return self._method(job)

    def trained_on(
        self, rows: StateBatch, most_iterations: int = MOST_ITERATIONS
    ) -> tuple[ProbeStack, TrainingSummary]:
        """New probes, trained to their optimum on this rank's rows, and how the training ended."""
        layers, _, width = rows.states.shape
        stack = self.new_stack(layers, width)
        training = self.start(self.training_batch(rows), stack, self.new_optimizer(stack))
        with closing(training), iteration_bar(self.plan.context.shows_progress) as bar:
            for iteration in count(1):
                training.iterate()
                bar.update()
                if training.finished or iteration >= most_iterations:
                    break
            outcome = training.summary(iteration)
        assert outcome is not None
        return stack, outcome

    def _layer_scores(self, outputs: Array, labels: Labels) -> Array:
        metric = self.plan.metric(self.settings)
        return measure(Scores.of(outputs, labels), [metric])[metric].array


@dataclass(frozen=True)
class ScoredProbes:
    """Trained probes, and their scores on the rows of this run.

    Attributes:
        weights: The probes for raw states, by their names in probes.safetensors.
        curves: The task's metrics of those scores, without resamples.
        settings: This run's settings, which may ask for other statistics than `fit` did.
        notices: Warnings about the training.
        repeats: The scores of any further splits.
    """

    info: CheckpointInfo
    scores: Scores
    curves: dict[str, Curve]
    weights: dict[str, Tensor]
    settings: ProbeSettings
    notices: Sequence[Notice] = ()
    repeats: Sequence[Scores] = ()


def gathered_scores(
    stack: ProbeStack, batch: StateBatch, group: ProcessGroup, layers: slice = ALL
) -> Scores:
    """The scores of all ranks' test rows, ordered by id. All ranks must call it together.

    Each row is scored by probes that did not train on it.
    """

    def own_columns() -> list[Tensor]:
        """This rank's ids, labels, units, parts and outputs, with the rows as the last axis."""
        ids = torch.tensor(batch.ids, dtype=torch.long)
        labels = batch.labels.movedim(0, -1)
        return [ids, labels, batch.units, batch.parts, _outputs(stack, batch, layers)]

    columns = [torch.cat(each, dim=-1) for each in zip(*group.gather(own_columns), strict=True)]
    order = columns[0].argsort()
    ids, labels, units, parts, (real, control) = (each[..., order].numpy() for each in columns)
    scores = Scores(ids.tolist(), labels.T, units, real)
    has_control = (stack.chosen[:, CONTROL, 0] >= 0).cpu().numpy()[parts]
    if not has_control.any():
        return scores
    of_control = replace(scores, outputs=control).only(set(ids[has_control].tolist()))
    return replace(scores, control=of_control)


@torch.no_grad()
def with_fold_offsets(
    scores: Scores,
    stack: ProbeStack,
    batch: StateBatch,
    group: ProcessGroup,
    folds: Mapping[int, int],
) -> Scores:
    """Another dataset's scores with their `offsets`. All ranks must call it together.

    That dataset's states have another mean, which moves each fold's outputs by an amount of its
    own, often by more than the labels do. Pooled as they are, the rows would be ordered by their
    folds. `folds` has, by id, the fold that scored a row.
    """
    mean = torch.stack(group.gather(batch.total)).sum(0) / len(scores.ids)
    parts = torch.arange(len(stack.chosen), device=stack.centre.device)
    at_mean, at_centre = (
        stack.answers(state.to(stack.centre)[:, None].expand(-1, len(parts), -1), parts)[REAL]
        for state in (mean, stack.centre)
    )
    by_part = (at_mean - at_centre).cpu().double().numpy()
    by_row = by_part[..., [folds.get(row, -1) + 1 for row in scores.ids]]
    return replace(scores, offsets=by_row - by_row.mean(-1, keepdims=True))


@torch.no_grad()
@exact_products()
def _outputs(stack: ProbeStack, batch: StateBatch, layers: slice) -> Tensor:
    """The real and the control probes' outputs for one rank's rows: [2, layers, outputs, rows]."""
    device = stack.centre.device
    n_layers = len(stack.centre[layers])
    # Made beforehand, since small tensors kept between the blocks stop memory being reused.
    outputs = torch.empty(2, n_layers, stack.outputs, len(batch.ids), dtype=torch.float64)
    for block in batch.blocks(layers=layers):
        states = batch.states[layers, block].to(device)
        outputs[..., block] = stack.answers(states, batch.parts[block].to(device), layers).cpu()
    return outputs
