"""Everything that a run found. `layout.py` turns it into files."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from cd_lightning.analysis import depth
from cd_lightning.analysis.by_class import ClassScores
from cd_lightning.analysis.curve import Curve
from cd_lightning.analysis.effects import EFFECT_CURVES, Use, UsedPoint
from cd_lightning.analysis.metrics import METRICS
from cd_lightning.analysis.points import Place, Point, Points, Rise, ScorePoint, meaningless
from cd_lightning.analysis.scores import Scores
from cd_lightning.analysis.verdict import Verdict
from cd_lightning.base.records import ExtractionSummary, ResponseSummary, TrainingSummary
from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, values
from cd_lightning.config.settings import RecordedSettings, Settings
from cd_lightning.data.row_log import RowReport
from cd_lightning.tasks import Task, task_for

if TYPE_CHECKING:
    from torch import Tensor

# The same probes on shuffled labels, in the run's metric and in accuracy, and the real ones' lead.
CONTROL_CURVES = ("control_score", "control_accuracy", "selectivity")
PROBES = "probes.safetensors"
SCORES = "test_scores.csv"
PROJECTION = "projection.csv"
RESPONSES = "responses.csv"


def _file(name: str) -> Any:
    """A field that holds the bytes of a file beside results.json. Empty if there is none."""
    return field(default=b"", metadata={"file": name})


@dataclass(frozen=True)
class Fingerprints:
    """Hashes of what a run was made from, by which a later run recognizes the same inputs."""

    weights: str
    tokenizer: str
    data: str
    split: str
    prompts: str


@dataclass(frozen=True)
class Rank:
    """One process's device, the prompts that it computed, and its rows."""

    device: str
    computed: int
    n_train: int
    n_test: int


@dataclass(frozen=True)
class Provenance:
    versions: dict[str, str]
    ranks: list[Rank]
    fingerprints: Fingerprints


@dataclass(frozen=True)
class Baselines:
    """Accuracies on the same test rows: of training's commonest label, and of the words alone.

    In regression they are R², and `majority` answers with the training rows' mean. `text_score` is
    in the run's metric.

    Attributes:
        confidence: The AUC of the LLM's own confidence in its responses.
        reference: The AUC of a model that sees only a row's reference.
        column: The AUC of --data.baseline_column, or in regression its rank correlation.
        column_score: That column's score in the run's metric.
    """

    majority: float | None
    text: float | None = None
    text_score: float | None = None
    confidence: float | None = None
    reference: float | None = None
    column: float | None = None
    column_score: float | None = None


@dataclass(frozen=True)
class Repeats:
    """For each of several splits: its seed, its concept depth's layer, and its metric by layer."""

    seeds: list[int]
    concept_depth: list[int | None]
    scores: list[list[float | None]]


@dataclass(frozen=True)
class Significance:
    """What the tests and resamples found. All is None if the statistics were turned off.

    Attributes:
        beats_text: The first layer that is significantly above the words alone, and above chance.
            `beats_confidence`, `beats_reference` and `beats_column` are those of other baselines.
        significant_rise: The rise less what noise adds, if the peak is significantly above layer 0.
        chance: The plain metric's chance level: for accuracy, the commonest test label's share.
        n_units: The groups and single rows that were resampled.
        point_shares: For every point, found or not, the share of resamples that have it.
    """

    verdict: Verdict | None = None
    beats_text: Place | None = None
    significant_rise: Rise | None = None
    chance: float | None = None
    n_units: int | None = None
    point_shares: dict[str, float] | None = None
    beats_confidence: Place | None = None
    beats_reference: Place | None = None
    beats_column: Place | None = None


class ValuesByName(dict[str, list[float | None]]):
    """Some metrics' values by layer. A metric's name is an attribute too."""

    def __getattr__(self, name: str) -> list[float | None]:
        if name not in self:
            raise AttributeError(f"There is no curve {name}. There are: {', '.join(self)}.")
        return self[name]

    @classmethod
    def __get_pydantic_core_schema__(cls, _: object, handler: Any) -> Any:
        from pydantic import AfterValidator

        return handler(Annotated[dict[str, list[float | None]], AfterValidator(cls)])


@dataclass(frozen=True)
class Transfer:
    """How another dataset relates to the probes' training rows, and its unseen rows' scores.

    Those are the run's own scores, except in formats 1 and 2, where the run scored all rows.

    Attributes:
        seen_prompts: The rows whose prompt or text was in training.
        seen_groups: The groups that were. None if either dataset has no groups.
        unseen_depth: The concept depth on the unseen rows alone, whose chance is `unseen_chance`.
    """

    trained_on: str
    seen_prompts: int
    seen_groups: int | None
    n_unseen: int
    unseen: ValuesByName | None
    unseen_depth: ScorePoint | None = None
    unseen_chance: float | None = None


@dataclass(frozen=True, repr=False)
class RunRecord:
    """A run's curves, its findings, and what it was made from.

    Attributes:
        curves: By name: the task's metrics, and any controls and effects of edits.
        metric: The name of the curve that `concept_depth` and the verdict are read from.
        predict_layer: The layer that `predict` takes by default with these probes.
        use: What edits showed, in a run with answers.
        responses: How the LLM answered, in a run whose labels are the grades of its own responses.
        n_parameters: The size of the LLM's text tower, without any head.
        means_file: The labels' mean residual states, for steering.
    """

    settings: Settings
    data: RowReport
    n_train: int
    n_test: int
    n_truncated: int
    curves: dict[str, Curve]
    points: Points
    baselines: Baselines
    state_scale: list[float]
    extraction: ExtractionSummary
    training: TrainingSummary
    warnings: list[Notice]
    provenance: Provenance
    metric: str
    significance: Significance = field(default_factory=Significance)
    concept_depth: ScorePoint | None = None
    rise: Rise | None = None
    predict_layer: int | None = None
    by_class: ClassScores = field(default_factory=ClassScores)
    repeats: Repeats | None = None
    use: Use | None = None
    responses: ResponseSummary | None = None
    transfer: Transfer | None = None
    n_parameters: int | None = None
    probes_sha256: str | None = None
    scores_csv: bytes = _file(SCORES)
    projection_csv: bytes = _file(PROJECTION)
    probes_file: bytes = _file(PROBES)
    means_file: bytes = _file("means.safetensors")
    responses_csv: bytes = _file(RESPONSES)
    folder: Path | None = field(default=None, compare=False)

    def with_curves(self, curves: Iterable[Curve]) -> Self:
        return replace(self, curves=self.curves | {each.name: each.stored() for each in curves})

    def with_headline(self, curve: Curve, scores: Scores) -> Self:
        """The record with all that follows from its metric's `curve`, which has its resamples."""
        point = depth.concept_depth(curve)
        if point and not self.settings.statistics:
            point = replace(point, interval=None, share=None)
        run = replace(self, concept_depth=point, rise=depth.rise(curve))
        run = run.with_curves([replace(self.headline, chance=curve.chance)])
        return replace(run, by_class=self.task.class_scores(scores, run.headline_layer))

    @property
    def task(self) -> Task:
        return task_for(self.settings)

    @property
    def n_layers(self) -> int:
        return len(self.state_scale)

    @property
    def llm(self) -> str:
        return self.settings.llm

    @property
    def dataset(self) -> str:
        return self.settings.dataset

    @property
    def classes(self) -> list[str]:
        return self.settings.classes or []

    @property
    def positive_label(self) -> str | None:
        return self.classes[1] if len(self.classes) == 2 else None

    @property
    def weight(self) -> "Tensor":
        """The probes' weights for raw states: [layers, logits, width]. Two labels share a logit."""
        return self._tensor("weight")

    @property
    def bias(self) -> "Tensor":
        """The probes' intercepts: [layers, logits]."""
        return self._tensor("bias")

    @property
    def title(self) -> str:
        source = f" (trained on {short(self.transfer.trained_on)})" if self.transfer else ""
        random = " with random weights" if self.settings.random_weights else ""
        return f"{short(self.settings.llm)}{random} on {short(self.settings.dataset)}{source}"

    @property
    def is_imbalanced(self) -> bool:
        return any(warning.code == "imbalanced" for warning in self.warnings)

    @property
    def shown_use(self) -> Use | None:
        """`use`, unless the LLM lacks the behaviour: the effects are then ratios of noise."""
        lacks_behaviour = any(warning.code == "no_behaviour" for warning in self.warnings)
        return None if lacks_behaviour else self.use

    @property
    def shown_curves(self) -> dict[str, Curve]:
        """The curves, less any effects that are ratios of noise."""
        hidden = () if self.shown_use else EFFECT_CURVES
        return {name: curve for name, curve in self.curves.items() if name not in hidden}

    @property
    def metrics(self) -> dict[str, Curve]:
        """The curves that score the probes."""
        return {name: curve for name, curve in self.curves.items() if name in METRICS}

    @property
    def shown_metrics(self) -> dict[str, Curve]:
        """The metrics, less any that say nothing new where the labels are balanced."""
        return {
            name: curve
            for name, curve in self.metrics.items()
            if name == self.metric or self.is_imbalanced or not METRICS[name].for_imbalance
        }

    @property
    def headline(self) -> Curve:
        """The curve of the run's metric."""
        return self.curves[self.metric]

    @property
    def metric_chance(self) -> float | None:
        return self.headline.chance

    @property
    def headline_layer(self) -> int:
        """The layer of the concept depth, or where there is none, of the metric's peak."""
        return self.concept_depth.layer if self.concept_depth else self.headline.peak or 0

    @property
    def meaningless(self) -> list[str]:
        """The points whose threshold is reached by always answering the commonest label."""
        guessing = max(self.baselines.majority or 0, self.significance.chance or 0)
        return meaningless(self.points, len(self.classes), guessing)

    def points_at(self, layer: int) -> list[str]:
        """The names of all that lies at a layer, as they are shown."""
        points = [("concept_depth", self.concept_depth), *self.used_points()]
        names = [name for name, point in points if point and point.layer == layer]
        return names + list(map(self.shown_name, self.points.at(layer)))

    def used_points(self) -> list[tuple[str, UsedPoint | None]]:
        use = self.shown_use
        return [("used_from", use.used_from), ("used_until", use.used_until)] if use else []

    def shown_name(self, point: str) -> str:
        return f"{point} (meaningless)" if point in self.meaningless else point

    def named_points(self) -> list[tuple[str, Point | None]]:
        """The points that the run has looked for beside its concept depth, by name."""
        names = self.task.point_names(tested=self.settings.statistics)
        return [(name, getattr(self.points, name)) for name in names]

    def _tensor(self, name: str) -> "Tensor":
        from safetensors import SafetensorError
        from safetensors.torch import load

        if self.settings.probe == "mlp":
            raise InputError(f"An MLP has no single {name}. Its layers are in probes.safetensors.")
        with suppress(SafetensorError):
            if self.probes_sha256 in (None, hashlib.sha256(self.probes_file).hexdigest()):
                return load(self.probes_file)[name]
        raise InputError(
            f"{self.folder} lacks its probes.safetensors, or that is damaged. Run fit again."
        )


def facts(settings: RecordedSettings, fingerprints: Fingerprints) -> dict[str, Any]:
    """Every value that decides a run's results, except names, which the fingerprints cover."""
    return values(settings, Tag.STATES | Tag.ROWS | Tag.PROBES, but=Tag.NAME) | asdict(fingerprints)


def short(name: str) -> str:
    """A name shortened for a title. A Hub name stays whole, and a long path keeps only its end."""
    parts = members(name)
    if len(parts) > 1:
        return " + ".join(map(short, parts))
    path = Path(name)
    return path.name if path.is_absolute() or len(path.parts) > 2 else name
