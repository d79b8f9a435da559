"""What a task decides, from a cell of the file to the figure.

A probe's outputs are [..., task.outputs, rows]. Loading a result imports the tasks, so they import
torch, scikit-learn and matplotlib only where they use them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import ClassWeight, DataSettings, ProbeSettings, RecordedSettings
from cd_lightning.data.label_kinds import LabelKind
from cd_lightning.data.writers import Cell
from cd_lightning.stats.arrays import Array, Flags
from cd_lightning.stats.by_class import ClassScores
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import METRICS, curve_of, measure
from cd_lightning.stats.points import Points
from cd_lightning.stats.scores import Labels, Scores
from cd_lightning.stats.warnings import TestRows

if TYPE_CHECKING:
    from cd_lightning.base.style import Picture
    from cd_lightning.probes.training import Training
    from cd_lightning.stats.baselines import Document


@dataclass(frozen=True)
class LabelSummary:
    """What a checkpoint keeps of the training labels. A task fills in the list that suits it."""

    class_counts: list[int]
    target_means: list[float]


class Task(ABC):
    """A kind of label, with all that follows from it.

    Attributes:
        name: Its value of `--data.task`.
        metrics: The names of the curves that a run gets.
        plain_metric: The one in which the baselines and the selectivity are given.
        ranking_metric: One that judges only the order of the rows.
        twins_metric: The one in which twins show, if the task has twins.
        constant_baseline: Words for the answer that ignores the prompt.
        output_word: What one of a probe's outputs is of, in the columns of test_scores.csv.
        export_tolerance: How far rounding may move an exported probe's output.
        takes_many_columns: Whether a row's label may come from several columns.
        classes: The labels' names, if they are classes.
        outputs: The number of a probe's outputs.
    """

    name: ClassVar[str]
    label_kind: ClassVar[LabelKind]
    metrics: ClassVar[tuple[str, ...]]
    plain_metric: ClassVar[str]
    ranking_metric: ClassVar[str]
    twins_metric: ClassVar[str | None] = None
    constant_baseline: ClassVar[str]
    output_word: ClassVar[str]
    export_tolerance: ClassVar[float]
    takes_many_columns: ClassVar[bool] = False
    classes: list[str]
    outputs: int

    @abstractmethod
    def __init__(self, settings: RecordedSettings) -> None: ...

    # Settings.

    @abstractmethod
    def check_data_settings(self, settings: DataSettings) -> None:
        """Refuses the `--data.*` flags that do not suit the task."""

    @abstractmethod
    def require_classes(self, refusal: str) -> None:
        """Raises `refusal` unless the labels are classes."""

    @abstractmethod
    def with_defaults(self, probes: ProbeSettings) -> ProbeSettings:
        """The probes' settings with the task's defaults. What does not suit it is refused."""

    @abstractmethod
    def default_metric(self, class_counts: Sequence[int]) -> str:
        """The curve that `--model.metric auto` stands for, with so many rows in each class."""

    @classmethod
    def headline_metrics(cls) -> list[str]:
        """The metrics that can be tested against chance, which `--model.metric` takes."""
        return [name for name in cls.metrics if METRICS[name].least_error]

    def check_metric(self, metric: str) -> None:
        if metric not in ("auto", *self.headline_metrics()):
            raise InputError(
                f"--model.metric {metric} is no metric of --data.task {self.name}. Pass one of "
                f"{', '.join(self.headline_metrics())}, or change the task."
            )

    # Training.

    @abstractmethod
    def array(self, labels: Sequence[Any]) -> Labels:
        """Some rows' labels as one array."""

    @property
    @abstractmethod
    def training(self) -> type["Training"]:
        """What trains the task's probes."""

    def row_weights(self, given: ClassWeight | None, labels: Labels, training: Flags) -> Array:
        """How much each row counts in the loss. `training` marks the rows that are trained on."""
        return np.ones(len(labels))

    @abstractmethod
    def summarize(self, labels: Labels) -> LabelSummary:
        """What the constant baseline needs to know of the training labels."""

    # Baselines.

    @abstractmethod
    def constant_outputs(self, summary: LabelSummary) -> Array:
        """[outputs]: the best answer that ignores the prompt."""

    @abstractmethod
    def text_outputs(
        self,
        train: Sequence["Document"],
        labels: Labels,
        test: Sequence["Document"],
        class_weight: ClassWeight | None,
    ) -> Array:
        """[outputs, test rows]: those of a linear model of the texts' words."""

    @abstractmethod
    def lookup_outputs(
        self, labels: Labels, class_weight: ClassWeight | None, look_up: Callable[[Array], Array]
    ) -> Array:
        """[outputs, test rows]: those of a table of each word's training labels.

        `look_up` takes values of the training rows, [rows, any], and gives each test row the mean
        of those that have its word.
        """

    @abstractmethod
    def score_outputs(
        self, train: Array, labels: Labels, test: Array, class_weight: ClassWeight | None
    ) -> Array:
        """[outputs, test rows]: those of a model of one number, which each row has: [rows]."""

    # Findings.

    def curves(self, scores: Scores, known: Mapping[str, list[float | None]]) -> dict[str, Curve]:
        """The curves of all metrics. Those whose values are `known` are not computed again."""
        others = measure(scores, [name for name in self.metrics if name not in known])
        return {
            name: others[name] if name in others else curve_of(name, known[name], scores)
            for name in self.metrics
        }

    def point_names(self, tested: bool) -> list[str]:
        """The points that a run shows beside its concept depth. `tested` adds those from tests."""
        return []

    @abstractmethod
    def points(self, plain: Curve, constant_layers: Collection[int]) -> Points:
        """The points that follow from the values of the plain metric's curve alone."""

    def tested_points(
        self, plain: Curve, constant_layers: Collection[int]
    ) -> tuple[Points, list[Points]]:
        """The points with those that need tests: on the rows as they are, and in each resample."""
        return self.points(plain, constant_layers), []

    def class_scores(self, scores: Scores, layer: int) -> ClassScores:
        return ClassScores()

    def label_warnings(
        self, counts: Sequence[int], tested: Labels, majority: float, metric: str, weighted: bool
    ) -> list[Notice]:
        """Warnings about the labels. `counts` are all rows by class, and `tested` the scored."""
        return []

    def chance_warnings(self, plain: Curve, text: Curve | None, rows: TestRows) -> list[Notice]:
        """Warnings about scores below chance. `text` is the curve of the bag of words."""
        return []

    # Files and figures.

    @abstractmethod
    def label_columns(self, labels: Labels) -> list[list[Cell]]:
        """The labels as columns of a file."""

    @abstractmethod
    def labels_from(self, columns: Array) -> Labels:
        """The inverse of `label_columns`. columns: [columns, rows]."""

    @abstractmethod
    def answers(self, outputs: Array) -> Array:
        """What `Trainer.predict` gives for one layer's outputs, in their shape."""

    @abstractmethod
    def answer_columns(self, outputs: Array) -> dict[str, list[Cell]]:
        """The columns that `predict` writes for one layer's outputs."""

    @property
    @abstractmethod
    def answer_words(self) -> str:
        """What `predict` writes, in words that can follow "The"."""

    @abstractmethod
    def probe_words(self, probes: ProbeSettings) -> str:
        """What a probe is, in words that can follow "We fitted"."""

    @property
    def about_outputs(self) -> dict[str, object]:
        """What probes.safetensors says of the outputs, beside the classes."""
        return {}

    def pictures(self, scores: Callable[[], Scores], layer: int, title: str) -> Iterator["Picture"]:
        """The task's own figures of one layer. `scores` reads the test rows' scores."""
        yield from ()
