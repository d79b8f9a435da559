"""A report's runs under their names, whether ours or from the authors' code."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from cd_lightning.analysis.points import Points
from cd_lightning.base.records import Band
from cd_lightning.reporting.result import Result
from cd_lightning.runs.anchors import Anchor, Concept

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
METRICS = {"accuracy": "Accuracy", "f1": "F1", "auc": "AUC"}
USUAL = "default"


@dataclass(frozen=True, eq=False)
class Run:
    """One curve. The authors' files have no `result`, and so no intervals.

    Attributes:
        departures: How it differs from the paper's usual run, such as "noise".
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

    @property
    def label(self) -> str:
        """The model with its departures, so that an unusual run does not pass for the usual one."""
        return self.model + (f" ({', '.join(self.departures)})" if self.departures else "")

    @property
    def n_layers(self) -> int:
        return len(self.metrics["accuracy"])

    @property
    def depths(self) -> list[float]:
        return [layer / self.n_layers for layer in range(self.n_layers)]

    @property
    def rows(self) -> str | None:
        """The fingerprint of the rows that the run drew."""
        return self.result.provenance.fingerprints.data if self.result else None

    def band(self, metric: str = "accuracy") -> Band | None:
        return getattr(self.result.statistics, f"{metric}_interval") if self.result else None

    def measure(self, name: str) -> tuple[float, list[float] | None] | None:
        """The peak's accuracy, or any other point's depth, with its interval."""
        if (point := getattr(self.points, name)) is None:
            return None
        if name == "peak":
            return point.accuracy, band[point.layer] if (band := self.band()) else None
        return point.depth, point.interval and [end / self.n_layers for end in point.interval]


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
