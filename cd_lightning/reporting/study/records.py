"""A report's runs under their names, whether ours or from the authors' code."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from cd_lightning.analysis.points import Points, ScorePoint, highest
from cd_lightning.base.records import METRIC_WORDS, Band
from cd_lightning.config.wording import capitalized
from cd_lightning.reporting.result import Result
from cd_lightning.runs.anchors import Anchor, Concept

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
USUAL = "default"


@dataclass(frozen=True, eq=False)
class Run:
    """One curve. The authors' files have no `result`, and so no intervals.

    Attributes:
        departures: How it differs from the paper's usual run, such as "noise".
        metric: The name of the curve, among `metrics`, that figures and findings read.
        family: The model's name without its size.
    """

    model: str
    dataset: str
    variant: str
    departures: list[str]
    family: str
    n_parameters: int | None
    source: Concept
    metrics: dict[str, list[float | None]]
    points: Points
    path: Path
    result: Result | None = None
    metric: str = "accuracy"

    @property
    def label(self) -> str:
        """The model with its departures, so that an unusual run does not pass for the usual one."""
        return self.model + (f" ({', '.join(self.departures)})" if self.departures else "")

    @property
    def n_layers(self) -> int:
        return len(self.scores)

    @property
    def scores(self) -> list[float | None]:
        return self.metrics[self.metric]

    @property
    def chance(self) -> float | None:
        return self.result.metric_chance if self.result else None

    @property
    def concept_depth(self) -> ScorePoint | None:
        return self.result.concept_depth if self.result else None

    @property
    def verdict(self) -> str | None:
        return self.result.verdict.type if self.result and self.result.verdict else None

    @property
    def depths(self) -> list[float]:
        return [layer / self.n_layers for layer in range(self.n_layers)]

    @property
    def rows(self) -> str | None:
        """The fingerprint of the rows that the run drew."""
        return self.result.provenance.fingerprints.data if self.result else None

    def band(self, metric: str | None = None) -> Band | None:
        name = f"{metric or self.metric}_interval"
        return getattr(self.result.statistics, name) if self.result else None

    def measure(self, name: str) -> tuple[float, list[float] | None] | None:
        """The peak's score, or any other point's depth, with its interval.

        A meaningless point counts as absent.
        """
        if name == "peak_accuracy":
            return (
                replace(self, metric="accuracy").measure("peak")
                if "accuracy" in self.metrics
                else None
            )
        if name == "peak":
            if (layer := highest(self.scores)) is None:
                return None
            return self.scores[layer] or 0, band[layer] if (band := self.band()) else None
        point = self.concept_depth if name == "concept_depth" else getattr(self.points, name)
        if point is None or (self.result and name in self.result.meaningless):
            return None
        return point.depth, [end / self.n_layers for end in point.interval or ()] or None


@dataclass(frozen=True)
class NamedAnchor:
    model: str
    dataset: str
    anchor: Anchor


@dataclass(frozen=True)
class Study:
    """A report's runs, by dataset, family and size. Of one model's, the most usual comes first."""

    runs: list[Run]
    anchors: list[NamedAnchor] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def main(self) -> list[Run]:
        """One run for each model and dataset."""
        return [runs[0] for runs in grouped(self.runs, lambda r: (r.model, r.dataset)).values()]

    @property
    def distinct(self) -> list[Run]:
        """One run for each model, dataset and way of departing from the usual run."""
        return [runs[0] for runs in grouped(self.runs, lambda r: (r.label, r.dataset)).values()]

    @property
    def ablations(self) -> list[list[Run]]:
        """The variants of one model on the same rows."""
        groups = grouped(self.runs, lambda run: (run.model, run.dataset, run.rows))
        return [runs for runs in groups.values() if len(runs) > 1]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_size(run: Run) -> tuple[str, float, str]:
    return run.family.casefold(), run.n_parameters or 0, run.label


def by_model(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """The runs by their labels, in the order of families and sizes."""
    return grouped(sorted(runs, key=by_size), lambda run: run.label)


def by_dataset(runs: Iterable[Run]) -> dict[str, list[Run]]:
    return grouped(runs, lambda run: run.dataset)


def score_name(runs: Iterable[Run]) -> str:
    """What the runs' curves measure, such as "Accuracy"."""
    words = {METRIC_WORDS[run.metric] for run in runs}
    return capitalized(words.pop()) if len(words) == 1 else "Score"
