"""Regression: each row's label is a number for each of some targets."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, non_default
from cd_lightning.config.settings import ClassWeight, DataSettings, ProbeSettings, RecordedSettings
from cd_lightning.config.wording import listed
from cd_lightning.data.label_kinds import NUMBERS
from cd_lightning.data.writers import Cell
from cd_lightning.stats.arrays import Array
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics.of_numbers import NUMBER_METRICS
from cd_lightning.stats.points import Point, Points
from cd_lightning.stats.scores import Scores
from cd_lightning.tasks.task import LabelSummary, Task

if TYPE_CHECKING:
    from cd_lightning.base.style import Picture
    from cd_lightning.probes.training import Training
    from cd_lightning.stats.baselines import Document


class Regression(Task):
    """Labels that are numbers, which ridge regression predicts. A probe's outputs are targets."""

    name = "regression"
    label_kind = NUMBERS
    metrics = tuple(each.name for each in NUMBER_METRICS)
    plain_metric = "r2"
    ranking_metric = "spearman"
    constant_baseline = "training mean"
    output_word = "target"
    export_tolerance = 0.0  # Targets have any unit, and may lie far from 0, as times do.
    takes_many_columns = True

    def __init__(self, settings: RecordedSettings) -> None:
        self.classes = []
        self._targets = settings.label_columns
        self.outputs = max(1, len(self._targets))

    def check_data_settings(self, settings: DataSettings) -> None:
        of_classes = ("classes", "answers", "positive_label")
        if given := [name for name in of_classes if getattr(settings, name) is not None]:
            raise InputError(f"Regression has no classes. Leave out --data.{given[0]}.")

    def require_classes(self, refusal: str) -> None:
        raise InputError(refusal)

    def with_defaults(self, probes: ProbeSettings) -> ProbeSettings:
        self.check_metric(probes.metric)
        changed = non_default(probes, Tag.PROBES)
        if given := [name for name in ("probe", "class_weight", "optimizer") if changed.get(name)]:
            raise InputError(
                "The probe of regression is ridge, which is solved exactly. Leave out "
                f"--model.{given[0]}."
            )
        per_target = probes.l2_per_target or self.outputs == 1
        return replace(probes, class_weight=None, l2_per_target=per_target)

    def default_metric(self, class_counts: Sequence[int]) -> str:
        return "r2"

    def array(self, labels: Sequence[Any]) -> Array:
        # The rows of `predict` have no labels, but one number in their place.
        whole = [each if isinstance(each, tuple) else (each,) * self.outputs for each in labels]
        return np.array(whole, dtype=np.float64).reshape(-1, self.outputs)

    @property
    def training(self) -> type["Training"]:
        from cd_lightning.probes.ridge_training import RidgeTraining

        return RidgeTraining

    def summarize(self, labels: Array) -> LabelSummary:
        return LabelSummary([], labels.mean(0).tolist())

    def constant_outputs(self, summary: LabelSummary) -> Array:
        return np.array(summary.target_means)

    def text_outputs(
        self,
        train: Sequence["Document"],
        labels: Array,
        test: Sequence["Document"],
        class_weight: ClassWeight | None,
    ) -> Array:
        from cd_lightning.stats.baselines import text_predictions

        return text_predictions(train, labels, test)

    def lookup_outputs(
        self, labels: Array, class_weight: ClassWeight | None, look_up: Callable[[Array], Array]
    ) -> Array:
        return look_up(labels).T

    def score_outputs(
        self, train: Array, labels: Array, test: Array, class_weight: ClassWeight | None
    ) -> Array:
        from cd_lightning.stats.baselines import score_predictions

        return score_predictions(train, labels, test)

    def points(self, plain: Curve, constant_layers: Collection[int]) -> Points:
        """The paper's points are of accuracy, so a regression has only the layer of its peak."""
        layer = plain.peak
        peak = None if layer is None else Point(layer, layer / len(plain), None)
        return Points(peak=peak)

    def label_columns(self, labels: Array) -> list[list[Cell]]:
        return list(labels.T.tolist())

    def labels_from(self, columns: Array) -> Array:
        return columns.T

    def answers(self, outputs: Array) -> Array:
        return outputs

    def answer_columns(self, outputs: Array) -> dict[str, list[Cell]]:
        names = [f"prediction_{target}" for target in self._targets]
        if self.outputs == 1:
            names = ["prediction"]
        return dict(zip(names, outputs.tolist(), strict=True))

    def probe_words(self, probes: ProbeSettings) -> str:
        return "a ridge regression"

    @property
    def answer_words(self) -> str:
        return f"predicted {listed(self._targets)}"

    @property
    def about_outputs(self) -> dict[str, object]:
        return {"targets": self._targets}

    def pictures(self, scores: Callable[[], Scores], layer: int, title: str) -> Iterator["Picture"]:
        from cd_lightning.base.style import Picture
        from cd_lightning.tasks.predicted_plot import predicted_figure

        figure = predicted_figure(scores(), self._targets, layer, title)
        yield Picture("predicted", f"Predicted against true values, at layer {layer}.", figure)
