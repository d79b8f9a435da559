"""A task owns the labels: how they are read, the loss, the metrics, and what chance is.

A probe's outputs are [..., task.outputs, rows], and labels are [rows], or [rows, targets].
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cd_lightning.base.records import Curves
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import ClassWeight, DataSettings, ProbeSettings, RecordedSettings
from cd_lightning.config.wording import listed
from cd_lightning.data.class_labels import read_classes
from cd_lightning.data.examples import Example
from cd_lightning.data.imbalance import is_imbalanced
from cd_lightning.data.numbers import read_targets
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.spellings import correspond
from cd_lightning.probes.losses import Logistic, RowLoss, Softmax
from cd_lightning.probes.metrics import layer_curves, regression_curves
from cd_lightning.probes.stack import LOGIT_TOLERANCE


class Task(ABC):
    """What probes are to predict. Training and scoring know of the labels only through it."""

    outputs: int
    classes: Sequence[str] = ()
    export_tolerance = LOGIT_TOLERANCE  # How far rounding may move an exported probe's output.

    @staticmethod
    @abstractmethod
    def read_labels(
        row_log: RowLog,
        rows: list[Example],
        settings: DataSettings,
        trained_on: Sequence[str] | None,
    ) -> tuple[list[Example], list[str]]:
        """The rows with their labels and strata, and the names of any classes."""

    @abstractmethod
    def tensor(self, labels: Sequence[Any]) -> Tensor:
        """The labels of some rows."""

    @abstractmethod
    def curves(self, outputs: Tensor, labels: Tensor) -> Curves:
        """Each layer's scores. outputs: [layers, outputs, rows]; labels: [rows]."""

    @abstractmethod
    def chance(self, labels: Tensor) -> float:
        """The best score of an answer that ignores the prompt."""

    @abstractmethod
    def default_metric(self, class_counts: Sequence[int]) -> str:
        """The curve that `--model.metric auto` stands for, with so many rows in each class."""

    def row_weights(self, settings: ProbeSettings, labels: Tensor, training: Tensor) -> Tensor:
        """How much each row counts in the loss, given the mask of the `training` rows."""
        return torch.ones(len(labels), dtype=torch.float64)


class Regression(Task):
    """Labels that are numbers, one for each target. `ridge.py` solves it exactly."""

    read_labels = staticmethod(read_targets)
    export_tolerance = 0.0  # Targets have any unit, and may lie far from 0, as times do.

    def __init__(self, targets: int) -> None:
        self.outputs = targets

    def tensor(self, labels: Sequence[Any]) -> Tensor:
        whole = [each if isinstance(each, tuple) else (each,) * self.outputs for each in labels]
        return torch.tensor(whole, dtype=torch.float64).reshape(-1, self.outputs)

    def curves(self, outputs: Tensor, labels: Tensor) -> Curves:
        return regression_curves(outputs, labels)

    def chance(self, labels: Tensor) -> float:
        return 0.0

    def default_metric(self, class_counts: Sequence[int]) -> str:
        return "r2"


class Classification(Task):
    """Labels that number some classes."""

    read_labels = staticmethod(read_classes)

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes

    @abstractmethod
    def loss(self, labels: Tensor, dtype: torch.dtype) -> RowLoss:
        """The loss of each row. labels: [fits, rows]."""

    def tensor(self, labels: Sequence[Any]) -> Tensor:
        return torch.tensor(labels, dtype=torch.long)

    def curves(self, outputs: Tensor, labels: Tensor) -> Curves:
        return layer_curves(outputs, labels)

    def chance(self, labels: Tensor) -> float:
        return int(labels.bincount().max()) / len(labels)

    def default_metric(self, class_counts: Sequence[int]) -> str:
        return "balanced_accuracy" if is_imbalanced(class_counts) else "accuracy"

    def row_weights(self, settings: ProbeSettings, labels: Tensor, training: Tensor) -> Tensor:
        counts = labels[training].bincount(minlength=len(self.classes))
        return class_weights(settings.class_weight, self.classes, counts)[labels]


class Binary(Classification):
    """Two classes, which share one logit: that of the second, positive one."""

    outputs = 1

    def loss(self, labels: Tensor, dtype: torch.dtype) -> RowLoss:
        return Logistic(labels, dtype)


class MultiClass(Classification):
    """More classes, with a logit each."""

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self.outputs = len(classes)

    def loss(self, labels: Tensor, dtype: torch.dtype) -> RowLoss:
        return Softmax(labels, self.outputs)


def task_for(settings: RecordedSettings) -> Task:
    """The task of a run. Until its labels have been read, only `read_labels` is settled."""
    if settings.is_regression:
        return Regression(max(1, len(settings.label_columns)))
    classes = settings.classes or []
    return MultiClass(classes) if len(classes) > 2 else Binary(classes)


def class_weights(given: ClassWeight | None, names: Sequence[str], counts: Tensor) -> Tensor:
    """Each class's weight, as scikit-learn's `class_weight` gives it. counts: [..., classes]."""
    weights = torch.ones_like(counts, dtype=torch.float64)
    if given == "balanced":
        return weights * counts.sum(-1, keepdim=True) / (len(names) * counts.clamp(min=1))
    if isinstance(given, dict):
        places = correspond(given, names)
        if unknown := [label for label in given if label not in places]:
            raise InputError(
                f"--model.class_weight names {listed(unknown)}, but the labels are {listed(names)}."
            )
        for label, place in places.items():
            weights[..., place] = given[label]
    return weights
