"""The interface between the LightningModule and each way of training probes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch.optim import Optimizer

from cd_lightning.base.records import TrainingSummary
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.probes.batch import Ranks, StateBatch
from cd_lightning.probes.budget import Workload
from cd_lightning.probes.design import Design
from cd_lightning.probes.features import Features
from cd_lightning.probes.stack import OptimizerFactory, ProbeStack

LayerScorer = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]
"""From outputs, [layers, outputs, rows], and the rows' labels to each layer's score."""


@dataclass(frozen=True)
class Job:
    """Everything that training is given. It includes no test row.

    Attributes:
        stack: The probes, which training changes in place.
        rows: This rank's share of the training rows, with their weights.
        score_layers: The run's metric, by which cross-validation may pick a layer.
    """

    settings: ProbeSettings
    design: Design
    stack: ProbeStack
    optimizer: Optimizer
    rows: StateBatch
    ranks: Ranks
    score_layers: LayerScorer


class Training(ABC):
    """Trains all fits of a design on one rank's rows, an iteration at a time.

    Attributes:
        needs_inner_folds: Whether choosing λ or a layer takes further fits in the design.
        state_scale: Per layer, the root mean square of the centred training states.
    """

    needs_inner_folds: ClassVar[bool]

    def __init__(self, job: Job) -> None:
        if len(job.rows.weights) != len(job.design.fits):  # Each fold would train on all rows.
            raise ValueError("The rows lack their weights in each fit. See `Design.weighted`.")
        self._started = time.perf_counter()
        self._settings = job.settings
        self._design = job.design
        self._stack = job.stack
        self._features = Features(job.rows, job.stack.centre.device, job.ranks)
        self.state_scale: list[float] = self._features.scale.tolist()

    @staticmethod
    @abstractmethod
    def workload(settings: ProbeSettings, design: Design) -> Workload:
        """What the memory budget must make room for."""

    @staticmethod
    def default_optimizer(settings: ProbeSettings, width: int) -> OptimizerFactory:
        factory: OptimizerFactory = settings.kind.stack.default_optimizer(width)
        return factory

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether every probe is at its optimum."""

    @abstractmethod
    def iterate(self, step: Callable[[], object] | None = None) -> None:
        """Takes one iteration. `step` replaces the optimizer's own, if a trainer wraps that."""

    @abstractmethod
    def summary(self, iterations: int) -> TrainingSummary | None:
        """Where training stands, or None if it has no probes yet. It sets the stack's `chosen`."""

    def close(self) -> None:
        """Frees the states."""
        del self._features

    @property
    def _seconds(self) -> float:
        return time.perf_counter() - self._started


def new_stack(
    settings: ProbeSettings, design: Design, shape: tuple[int, int], dtype: torch.dtype, seed: int
) -> ProbeStack:
    """Untrained probes for all fits of the design. shape: [layers, width]."""
    layers, width = shape
    fits = len(design.fits)
    build = settings.kind.stack
    stack: ProbeStack = build(fits, layers, design.outputs, width, dtype, design.parts, seed)
    return stack
