"""Everything that a run found."""

import hashlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cd_lightning.analysis.points import (
    Place,
    Point,
    Points,
    Rise,
    ScorePoint,
    highest,
    meaningless,
)
from cd_lightning.analysis.verdict import Verdict
from cd_lightning.base.records import (
    Band,
    Causal,
    ClassScores,
    Curves,
    ExtractionSummary,
    TrainingSummary,
    UsedPoint,
)
from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, values
from cd_lightning.config.settings import RecordedSettings, Settings
from cd_lightning.data.row_log import RowReport
from cd_lightning.data.writers import Cell

if TYPE_CHECKING:
    from torch import Tensor

FLATTENED = ("points", "statistics", "by_class")  # Their fields are keys of results.json.


@dataclass(frozen=True)
class Fingerprints:
    """Hashes of what a run was made from, by which a later one knows it again."""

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
    """

    majority: float | None
    text: float | None = None
    text_score: float | None = None


@dataclass(frozen=True)
class Repeats:
    """For each of several splits: its seed, its concept depth's layer, and its metric by layer."""

    seeds: list[int]
    concept_depth: list[int | None]
    scores: list[list[float | None]]


@dataclass(frozen=True)
class Statistics:
    """The results of the tests and resamples, which are all None if those were turned off.

    Attributes:
        beats_text: The first layer that is significantly above the words alone, and above chance.
        significant_rise: The rise less what noise adds, if the peak is significantly above layer 0.
        chance: The share of the commonest label among the test rows.
        n_units: The groups and single rows that were resampled.
        point_shares: For every point, found or not, the share of resamples that have it.
        control_accuracy: Of the same probes on shuffled labels. `selectivity` is the excess.
        control_score: The same, in the run's metric.
    """

    verdict: Verdict | None = None
    beats_text: Place | None = None
    significant_rise: Rise | None = None
    chance: float | None = None
    n_units: int | None = None
    point_shares: dict[str, float] | None = None
    accuracy_interval: Band | None = None
    balanced_accuracy_interval: Band | None = None
    f1_interval: Band | None = None
    auc_interval: Band | None = None
    r2_interval: Band | None = None
    spearman_interval: Band | None = None
    mae_interval: Band | None = None
    control_score: list[float | None] | None = None
    control_accuracy: list[float] | None = None
    selectivity: list[float] | None = None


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
    unseen: Curves | None
    unseen_depth: ScorePoint | None = None
    unseen_chance: float | None = None


@dataclass(frozen=True, repr=False)
class RunRecord:
    """A concept-depth curve and its points. Each list of numbers has one per layer.

    Each curve, point and statistic is an attribute too, such as `accuracy`, `peak` or `verdict`.

    Attributes:
        metric: The name of the curve that `concept_depth` and the verdict are read from.
        metric_chance: What an answer that ignores the prompt can score in it.
        predict_layer: The layer that `predict` takes by default with these probes.
    """

    settings: Settings
    data: RowReport
    n_train: int
    n_test: int
    n_truncated: int
    curves: Curves
    points: Points
    baselines: Baselines
    state_scale: list[float]
    extraction: ExtractionSummary
    training: TrainingSummary
    warnings: list[Notice]
    provenance: Provenance
    statistics: Statistics = field(default_factory=Statistics)
    metric: str = "accuracy"
    metric_chance: float | None = None
    concept_depth: ScorePoint | None = None
    rise: Rise | None = None
    predict_layer: int | None = None
    by_class: ClassScores = field(default_factory=ClassScores)
    repeats: Repeats | None = None
    causal: Causal | None = None
    transfer: Transfer | None = None
    n_parameters: int | None = None  # Of the LLM's text tower, without any head.
    probes_sha256: str | None = None  # Of probes.safetensors.
    scored: bytes = b""  # As in test_scores.csv.
    projected: bytes = b""  # As in projection.csv.
    exported: bytes = b""  # The probes, as in probes.safetensors.
    means: bytes = b""  # The labels' mean residual states, as in means.safetensors.
    folder: Path | None = field(default=None, compare=False)

    def __getattr__(self, name: str) -> Any:
        if name not in (found := self._forwarded()):
            raise AttributeError(f"A result has no {name}.")
        return found[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._forwarded()]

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
    def shown_effects(self) -> Causal | None:
        """`causal`, unless the LLM lacks the behaviour: the effects are then ratios of noise."""
        lacks_behaviour = any(warning.code == "no_behaviour" for warning in self.warnings)
        return None if lacks_behaviour else self.causal

    @property
    def metric_curve(self) -> list[float | None]:
        return self.curves[self.metric]

    @property
    def metric_band(self) -> Band | None:
        return getattr(self.statistics, f"{self.metric}_interval", None)

    @property
    def headline_layer(self) -> int:
        """That of the concept depth, or where there is none, of the metric's peak."""
        return self.concept_depth.layer if self.concept_depth else highest(self.metric_curve) or 0

    @property
    def meaningless(self) -> list[str]:
        """The points whose threshold is reached by always answering the commonest label."""
        guessing = max(self.baselines.majority or 0, self.statistics.chance or 0)
        return meaningless(self.points, len(self.classes), guessing)

    def points_at(self, layer: int) -> list[str]:
        """The names of all that lies at a layer, as they are shown."""
        is_here = self.concept_depth is not None and self.concept_depth.layer == layer
        uses = [name for name, point in self.used_points() if point and point.layer == layer]
        return ["concept_depth"] * is_here + uses + list(map(self.marked, self.points.at(layer)))

    def used_points(self) -> list[tuple[str, UsedPoint | None]]:
        names = ("used_from", "used_until") if self.shown_effects else ()
        return [(name, getattr(self.causal, name)) for name in names]

    def marked(self, point: str) -> str:
        return f"{point} (meaningless)" if point in self.meaningless else point

    def named_points(self) -> list[tuple[str, Point | None]]:
        """The points of accuracy that the run has looked for, by name."""
        if self.settings.is_regression:
            return []
        return self.points.named()[: None if self.settings.statistics else -2]

    def by_layer(self) -> dict[str, list[Cell]]:
        """The columns of layers.csv."""
        layers = range(self.n_layers)
        unseen = (self.transfer and self.transfer.unseen) or Curves()
        extra: dict[str, list[Cell]] = {}
        for name in self.curves:
            if band := getattr(self.statistics, f"{name}_interval"):
                extra[f"{name}_low"] = [each and each[0] for each in band]
                extra[f"{name}_high"] = [each and each[1] for each in band]
        for name in ("control_accuracy", "selectivity", "control_score"):
            if values := getattr(self.statistics, name):
                extra[name] = values
        if recall := self.by_class.recall_at_1_percent_fpr:
            extra["recall_at_1_percent_fpr"] = list(recall)
        if thresholds := self.by_class.threshold_at_1_percent_fpr:
            extra["threshold_at_1_percent_fpr"] = list(thresholds)
        if by_target := self.training.l2_by_target:
            for at, target in enumerate(self.settings.label_columns):
                extra[f"l2_{target}"] = [each[at] for each in by_target]
        if causal := self.causal:
            extra["effect"], bounds = list(causal.effect), causal.effect_interval
            extra["effect_low"] = [each[0] if each else None for each in bounds]
            extra["effect_high"] = [each[1] if each else None for each in bounds]
            extra |= {"flipped": list(causal.flipped), "random_effect": list(causal.random_effect)}
        depth, void = self.concept_depth, self.meaningless
        return {
            "layer": list(layers),
            "depth": [layer / self.n_layers for layer in layers],
            **self.curves,
            **{f"unseen_{name}": values for name, values in unseen.items()},
            **extra,
            "l2": list(self.training.l2),
            "objective": list(self.training.objective),
            "converged": list(self.training.converged),
            "state_scale": list(self.state_scale),
            "points": [" ".join(self.points.at(layer)) for layer in layers],
            "meaningless": [" ".join(n for n in self.points.at(at) if n in void) for at in layers],
            "concept_depth": [depth is not None and depth.layer == layer for layer in layers],
        }

    def _forwarded(self) -> dict[str, Any]:
        own = vars(self)  # Empty while a copy is being made.
        parts = [vars(own[name]) for name in FLATTENED] + [own["curves"]] if own else []
        return {name: value for part in parts for name, value in part.items()}

    def _tensor(self, name: str) -> "Tensor":
        from safetensors import SafetensorError
        from safetensors.torch import load

        if self.settings.probe == "mlp":
            raise InputError(f"An MLP has no single {name}. Its layers are in probes.safetensors.")
        with suppress(SafetensorError):
            if self.probes_sha256 in (None, hashlib.sha256(self.exported).hexdigest()):
                return load(self.exported)[name]
        raise InputError(
            f"{self.folder} lacks its probes.safetensors, or that is damaged. Run fit again."
        )


def facts(settings: RecordedSettings, fingerprints: Fingerprints) -> dict[str, Any]:
    """All that decides a run. Names are not among it, since fingerprints cover what they name."""
    return values(settings, Tag.STATES | Tag.ROWS | Tag.PROBES, but=Tag.NAME) | asdict(fingerprints)


def short(name: str) -> str:
    """A name for a title. One on the Hub stays whole, and of a longer path only the end."""
    if len(parts := members(name)) > 1:
        return " + ".join(map(short, parts))
    path = Path(name)
    return path.name if path.is_absolute() or len(path.parts) > 2 else name
