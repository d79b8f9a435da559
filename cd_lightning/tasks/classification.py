"""Classification: each row's label is one of some classes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import (
    PAPERS_L2,
    ClassWeight,
    DataSettings,
    ProbeSettings,
    RecordedSettings,
)
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.imbalance import is_imbalanced
from cd_lightning.data.label_kinds import CLASSES
from cd_lightning.data.spellings import match_labels
from cd_lightning.data.writers import Cell
from cd_lightning.stats import warnings
from cd_lightning.stats.arrays import Array, Flags, Integers
from cd_lightning.stats.by_class import ClassScores, class_scores
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import METRICS
from cd_lightning.stats.metrics.of_classes import CLASS_METRICS
from cd_lightning.stats.points import TESTED_POINTS, Points, depth_points
from cd_lightning.stats.scores import Scores, predictions, probabilities
from cd_lightning.stats.tested_points import points_with_tests
from cd_lightning.tasks.task import LabelSummary, Task

if TYPE_CHECKING:
    from cd_lightning.probes.training import Training
    from cd_lightning.stats.baselines import Document


class Classification(Task):
    """Labels that number some classes. Two share one logit, that of the second, positive class."""

    name = "classification"
    label_kind = CLASSES
    metrics = tuple(each.name for each in CLASS_METRICS)
    plain_metric = "accuracy"
    ranking_metric = "auc"
    twins_metric = "balanced_accuracy"
    constant_baseline = "majority class"
    output_word = "class"
    export_tolerance = 1e-3  # Of a logit, which moves no probability by more than 0.00025.

    def __init__(self, settings: RecordedSettings) -> None:
        self.classes = settings.classes or []
        self.outputs = len(self.classes) if len(self.classes) > 2 else 1

    def check_data_settings(self, settings: DataSettings) -> None:
        pass

    def require_classes(self, refusal: str) -> None:
        pass

    def with_defaults(self, probes: ProbeSettings) -> ProbeSettings:
        self.check_metric(probes.metric)
        return replace(probes, l2=probes.l2 or PAPERS_L2, l2_per_target=True)

    def default_metric(self, class_counts: Sequence[int]) -> str:
        return "balanced_accuracy" if is_imbalanced(class_counts) else "accuracy"

    def array(self, labels: Sequence[Any]) -> Integers:
        return np.array(labels, dtype=np.int64)

    @property
    def training(self) -> type["Training"]:
        from cd_lightning.probes.class_training import ClassTraining

        return ClassTraining

    def row_weights(self, given: ClassWeight | None, labels: Integers, training: Flags) -> Array:
        return self._class_weights(given, labels[training])[labels]

    def summarize(self, labels: Integers) -> LabelSummary:
        return LabelSummary(self._counts(labels).tolist(), [])

    def constant_outputs(self, summary: LabelSummary) -> Array:
        is_commonest = np.arange(len(self.classes)) == np.argmax(summary.class_counts)
        return self._as_logits(is_commonest.astype(float))

    def text_outputs(
        self,
        train: Sequence["Document"],
        labels: Integers,
        test: Sequence["Document"],
        class_weight: ClassWeight | None,
    ) -> Array:
        from cd_lightning.stats.baselines import text_logits

        weights = self._class_weights(class_weight, labels)
        return text_logits(train, labels.tolist(), weights.tolist(), test)

    def lookup_outputs(
        self, labels: Integers, class_weight: ClassWeight | None, look_up: Callable[[Array], Array]
    ) -> Array:
        votes = np.diag(self._class_weights(class_weight, labels))[labels]
        with np.errstate(divide="ignore"):  # A class may have no training row in a fold.
            return self._as_logits(np.log(look_up(votes).T))

    def score_outputs(
        self, train: Array, labels: Integers, test: Array, class_weight: ClassWeight | None
    ) -> Array:
        from cd_lightning.stats.baselines import score_logits

        return score_logits(train, labels, self._class_weights(class_weight, labels), test)

    def point_names(self, tested: bool) -> list[str]:
        names = [each.name for each in fields(Points)]
        return [name for name in names if tested or name not in TESTED_POINTS]

    def points(self, plain: Curve, constant_layers: Collection[int]) -> Points:
        return depth_points(plain.array.tolist(), constant_layers, len(self.classes))

    def tested_points(
        self, plain: Curve, constant_layers: Collection[int]
    ) -> tuple[Points, list[Points]]:
        values = np.concatenate([plain.array[None], plain.bootstrap.draws])
        observed, *resampled = points_with_tests(plain, values, len(self.classes), constant_layers)
        return observed, resampled

    def class_scores(self, scores: Scores, layer: int) -> ClassScores:
        return class_scores(scores, layer)

    def label_warnings(
        self, counts: Sequence[int], tested: Integers, majority: float, metric: str, weighted: bool
    ) -> list[Notice]:
        """Warns of untested and of imbalanced labels.

        `majority` is the accuracy of always answering the commonest label.
        """
        scored = self._counts(tested)
        notices = []
        if absent := [name for name, count in zip(self.classes, scored, strict=True) if not count]:
            message = f"No test row has the label {listed(absent)}, so the scores say little of it."
            notices.append(Notice("label_untested", message))
        if is_imbalanced(counts):
            message = (
                f"The labels are imbalanced: always guessing the commonest scores {majority:.3f}. "
                f"The concept depth is computed from {METRICS[metric].words}, and the jump and "
                "converge points from plain accuracy. "
            )
            if weighted:
                message += "The labels are weighted, so the probabilities overstate the rare ones."
            else:
                message += "`fit` with --model.class_weight balanced trains for all labels alike."
            notices.append(Notice("imbalanced", message))
        return notices

    def chance_warnings(
        self, plain: Curve, text: Curve | None, rows: warnings.TestRows
    ) -> list[Notice]:
        return warnings.chance_warnings(plain, text, len(self.classes), rows)

    def label_columns(self, labels: Integers) -> list[list[Cell]]:
        return [labels.tolist()]

    def labels_from(self, columns: Array) -> Integers:
        return np.asarray(columns[0].astype(np.int64))

    def answers(self, outputs: Array) -> Array:
        return probabilities(outputs)

    def answer_columns(self, outputs: Array) -> dict[str, list[Cell]]:
        names = [f"probability_{each}" for each in self.classes]
        if self.outputs == 1:
            names = ["probability"]
        return {
            "prediction": [self.classes[number] for number in predictions(outputs).tolist()],
            **dict(zip(names, probabilities(outputs).tolist(), strict=True)),
        }

    def probe_words(self, probes: ProbeSettings) -> str:
        return probes.kind.description

    @property
    def answer_words(self) -> str:
        if self.outputs == 1:
            return f'probability of "{shown(self.classes[1])}"'
        return "probability of each label"

    def _counts(self, labels: Integers) -> Integers:
        return np.bincount(labels, minlength=len(self.classes))

    def _as_logits(self, by_class: Array) -> Array:
        """A score for each class, [classes, ...], as a probe's logits: [outputs, ...]."""
        return np.diff(by_class, axis=0) if self.outputs == 1 else by_class

    def _class_weights(self, given: ClassWeight | None, labels: Integers) -> Array:
        """Each class's weight, as scikit-learn's `class_weight` gives it for these labels."""
        if given == "balanced":
            counts = self._counts(labels).clip(min=1)
            return np.asarray(len(labels) / (len(self.classes) * counts))
        weights = np.ones(len(self.classes))
        if isinstance(given, dict):
            places = match_labels(given, self.classes)
            if unknown := [label for label in given if label not in places]:
                raise InputError(
                    f"--model.class_weight names {listed(unknown)}, but the labels are "
                    f"{listed(self.classes)}."
                )
            for label, place in places.items():
                weights[place] = given[label]
        return weights
