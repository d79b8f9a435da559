"""Everything that a run found. `layout.py` turns it into files."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from cd_lightning.base.records import ExtractionSummary, TrainingSummary
from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, values
from cd_lightning.config.settings import RecordedSettings, Settings
from cd_lightning.config.wording import capitalized, counted
from cd_lightning.data.imbalance import is_imbalanced
from cd_lightning.data.row_log import RowReport
from cd_lightning.experiments import experiments
from cd_lightning.runs.parts import Baseline, Part, column_baseline
from cd_lightning.stats import depth
from cd_lightning.stats.by_class import ClassScores
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import METRICS, measure_and_resample
from cd_lightning.stats.points import Place, Point, Points, Rise, ScorePoint, meaningless
from cd_lightning.stats.scores import Scores
from cd_lightning.stats.verdict import Verdict, VerdictType
from cd_lightning.tasks import Task, task_for

if TYPE_CHECKING:
    from torch import Tensor

    from cd_lightning.runs.assessment import Evidence

# The same probes on shuffled labels, in the run's metric and in accuracy, and the real ones' lead.
CONTROL_CURVES = ("control_score", "control_accuracy", "selectivity")
PROBES = "probes.safetensors"
SCORES = "test_scores.csv"
PROJECTION = "projection.csv"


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


class ByName(dict[str, Any]):
    """Values by name. A name is an attribute too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no {name}. There are: {', '.join(self)}.")
        return self[name]

    @classmethod
    def __get_pydantic_core_schema__(cls, _: object, handler: Any) -> Any:
        from pydantic import AfterValidator

        numbers = dict[str, float | list[float | None] | None]
        return handler(Annotated[numbers, AfterValidator(cls)])


@dataclass(frozen=True)
class Repeats(Part):
    """For each of several splits: its seed, its concept depth's layer, and its metric by layer."""

    key = "repeats"

    seeds: list[int]
    concept_depth: list[int | None]
    scores: list[list[float | None]]

    @classmethod
    def added_to(cls, run: "RunRecord", evidence: "Evidence") -> "RunRecord":
        if not evidence.probes.repeats:
            return run
        seeds = run.settings.split_seeds
        points = [run.concept_depth]
        scores = [run.headline.values]
        for seed, own in zip(seeds[1:], evidence.probes.repeats, strict=True):
            curve = measure_and_resample(own, [run.metric], seed)[run.metric]
            points.append(depth.concept_depth(curve))
            scores.append(curve.values)
        layers = [point.layer if point else None for point in points]
        return run.with_part(cls(seeds, layers, scores))

    def lines(self, run: "RunRecord") -> list[str]:
        found = Counter(sorted(layer for layer in self.concept_depth if layer is not None))
        places = [f"at layer {layer} on {count}" for layer, count in found.items()]
        if without := len(self.seeds) - found.total():
            places.append(f"not found on {without}")
        return [f"Of {len(self.seeds)} splits, the concept depth is {', '.join(places)}."]


@dataclass(frozen=True)
class Significance:
    """What the tests and resamples found. All is None if the statistics were turned off.

    Attributes:
        significant_rise: The rise less what noise adds, if the peak is significantly above layer 0.
        chance: The plain metric's chance level: for accuracy, the commonest test label's share.
        n_units: The groups and single rows that were resampled.
        point_shares: For every point, found or not, the share of resamples that have it.
        variance_factor: What the tests and the scores' intervals multiplied the resamples' variance
            by: 2 with folds, and else 1.
    """

    verdict: Verdict | None = None
    significant_rise: Rise | None = None
    chance: float | None = None
    n_units: int | None = None
    point_shares: dict[str, float] | None = None
    variance_factor: float | None = None


@dataclass(frozen=True)
class Transfer(Part):
    """How another dataset relates to the probes' training rows, and its unseen rows' scores.

    Attributes:
        seen_prompts: The rows whose prompt or text was in training.
        seen_groups: The groups that were. None if either dataset has no groups.
        n_unseen: The rows that were scored, each by probes that had not seen it.
        n_held_out: Those of them that were in training, and so were scored by a fold's probes.
        unseen_depth: The concept depth on the unseen rows alone, whose chance is `unseen_chance`.
    """

    key = "transfer"

    trained_on: str
    seen_prompts: int
    seen_groups: int | None
    n_unseen: int
    unseen: ByName | None
    unseen_depth: ScorePoint | None = None
    unseen_chance: float | None = None
    n_held_out: int = 0

    @classmethod
    def added_to(cls, run: "RunRecord", evidence: "Evidence") -> "RunRecord":
        if (shared := evidence.plan.extras.get(cls.key)) is None:
            return run
        transfer = cls(
            trained_on=evidence.probes.info.settings.dataset,
            seen_prompts=shared.prompts,
            seen_groups=shared.groups,
            n_unseen=run.n_test,
            n_held_out=sum(row in shared.folds for row in evidence.probes.scores.ids),
            unseen=ByName({name: each.values for name, each in run.metrics.items()}),
            unseen_depth=run.concept_depth,
            unseen_chance=run.metric_chance,
        )
        return run.with_part(transfer)

    def lines(self, run: "RunRecord") -> list[str]:
        seen = counted(self.seen_prompts, "prompt")
        if self.seen_groups is not None:
            seen += f", {counted(self.seen_groups, 'group')}"
        line = f"Seen in training: {seen}. Scored: {counted(self.n_unseen, 'row')}"
        if self.n_held_out:
            line += f", {self.n_held_out:,} of them by the fold that held their group out"
        return [f"{line}."]


def part_kinds() -> list[type[Part]]:
    """Every type of part that a record can have, in the order in which they are added."""
    return [Transfer, Repeats, *(each.part for each in experiments() if each.part)]


@dataclass(frozen=True, repr=False)
class RunRecord:
    """A run's curves, its findings, and what it was made from.

    Attributes:
        curves: By name: the task's metrics, and any controls and curves of the parts.
        baselines: By name, scores on the same test rows. `majority` and `text` are accuracies, or
            in regression R². The others are in the metric that ranks the rows, such as AUC. A name
            that ends in `_score` is of the same baseline in the run's metric.
        beats: By a baseline's name, the first layer that is significantly above it and chance.
        metric: The name of the curve that `concept_depth` and the verdict are read from.
        predict_layer: The layer that `predict` takes by default with these probes.
        parts: What further features have found, by their keys.
        n_parameters: The size of the LLM's text tower, without any head.
        files: Those beside results.json that cannot be made from it, by name.
    """

    settings: Settings
    data: RowReport
    n_train: int
    n_test: int
    n_truncated: int
    curves: dict[str, Curve]
    points: Points
    baselines: ByName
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
    beats: dict[str, Place | None] = field(default_factory=dict)
    parts: dict[str, Any] = field(default_factory=dict)
    n_parameters: int | None = None
    probes_sha256: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    folder: Path | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        """Gives None for each baseline that the run lacks, so that all runs have the same keys."""
        names = ["text", *(each.name for each in self.baseline_kinds)]
        scores = dict.fromkeys(["majority", *names, "text_score", "column_score"])
        vars(self)["baselines"] = ByName(scores | self.baselines)
        vars(self)["beats"] = dict.fromkeys(names) | self.beats

    def with_curves(self, curves: Iterable[Curve]) -> Self:
        return replace(self, curves=self.curves | {each.name: each.stored() for each in curves})

    def with_part(self, part: Part, curves: Iterable[Curve] = ()) -> Self:
        """The record with a part and its curves."""
        return replace(self, parts=self.parts | {part.key: part}).with_curves(curves)

    def with_warnings(self, notices: Iterable[Notice]) -> Self:
        new = [each for each in notices if each not in self.warnings]
        return replace(self, warnings=self.warnings + new)

    def with_headline(self, curve: Curve, scores: Scores) -> Self:
        """The record with all that follows from its metric's `curve`, which has its resamples."""
        point = depth.concept_depth(curve)
        if point and not self.settings.statistics:
            point = replace(point, interval=None, share=None)
        run = replace(self, concept_depth=point, rise=depth.rise(curve))
        run = run.with_curves([replace(self.headline, chance=curve.chance)])
        return replace(run, by_class=self.task.class_scores(scores, run.headline_layer))

    @property
    def transfer(self) -> Transfer | None:
        return self.parts.get(Transfer.key)

    @property
    def verdict_type(self) -> VerdictType | None:
        return self.significance.verdict.type if self.significance.verdict else None

    @property
    def repeats(self) -> Repeats | None:
        return self.parts.get(Repeats.key)

    @property
    def baseline_kinds(self) -> list[Baseline]:
        """The baselines that any run can have beside the bag of words, had by this run or not."""
        of_parts = (each for kind in part_kinds() for each in kind.baselines)
        return [*of_parts, column_baseline(self.settings)]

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
        return is_imbalanced(self.data.class_counts)

    @property
    def shown_curves(self) -> dict[str, Curve]:
        """The curves, less those that a part keeps out of tables and figures."""
        hidden = [name for p in self.parts.values() if not p.shows_curves for name in p.curves]
        return {name: curve for name, curve in self.curves.items() if name not in hidden}

    @property
    def drawn_parts(self) -> list[Part]:
        """The parts that have a panel in the run's figure."""
        return [part for part in self.parts.values() if part.shows_curves]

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
    def metric_words(self) -> str:
        """The name of the run's metric in a sentence."""
        return METRICS[self.metric].words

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

    def shown_name(self, point: str) -> str:
        return f"{point} (meaningless)" if point in self.meaningless else point

    def named_points(self) -> list[tuple[str, Point | None]]:
        """The points that the run has looked for beside its concept depth, by name."""
        names = self.task.point_names(tested=self.settings.statistics)
        return [(name, getattr(self.points, name)) for name in names]

    def _tensor(self, name: str) -> "Tensor":
        from safetensors import SafetensorError
        from safetensors.torch import load

        if not self.settings.kind.is_linear:
            probe = capitalized(self.settings.kind.description)
            raise InputError(f"{probe} has no single {name}. Its tensors are in {PROBES}.")
        content = self.files.get(PROBES, b"")
        with suppress(SafetensorError):
            if self.probes_sha256 in (None, hashlib.sha256(content).hexdigest()):
                return load(content)[name]
        raise InputError(
            f"{self.folder} lacks its probes.safetensors, or that is damaged. Run fit again."
        )


def facts(settings: RecordedSettings, fingerprints: Fingerprints) -> dict[str, Any]:
    """Every value that decides a run's results, except those that the fingerprints cover."""
    found = values(settings, Tag.STATES | Tag.ROWS | Tag.PROBES, but=Tag.NAME)
    del found["test_size"]
    return found | asdict(fingerprints)


def short(name: str) -> str:
    """A name shortened for a title. A Hub name stays whole, and a long path keeps only its end."""
    parts = members(name)
    if len(parts) > 1:
        return " + ".join(map(short, parts))
    path = Path(name)
    return path.name if path.is_absolute() or len(path.parts) > 2 else name
