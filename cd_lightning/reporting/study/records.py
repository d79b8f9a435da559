"""`Run` and `Study`: what a report knows of each curve, whether ours or the paper's authors'."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from cd_lightning.analysis.curve import Band, Curve
from cd_lightning.analysis.metrics import METRICS
from cd_lightning.analysis.points import Points, ScorePoint
from cd_lightning.reporting.result import Result
from cd_lightning.runs.anchors import Anchor, Concept
from cd_lightning.runs.traces import TraceRecord

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
USUAL = "default"
RAW = "raw states"
MOST_TARGETS = 12  # Of one run that are drawn.


@dataclass(frozen=True)
class Target:
    """One of a regression's several targets, scored alone."""

    name: str
    metrics: dict[str, Curve]
    concept_depth: ScorePoint | None


@dataclass(frozen=True, eq=False)
class Run:
    """One curve. The authors' files have no `result`, and so no intervals.

    Attributes:
        departures: How it differs from the paper's usual run, such as "noise".
        of_dataset: Those of the departures that are its dataset's own, and not its variant's.
        metric: The name of the curve, among `metrics`, that figures and findings read.
        family: The model's name without its size.
        targets: Each one's scores, if `metrics` are the mean over several.
        target: The name of the one target that `metrics` are of, in what `by_target` gives.
    """

    model: str
    dataset: str
    variant: str
    departures: list[str]
    family: str
    n_parameters: int | None
    source: Concept
    metrics: dict[str, Curve]
    points: Points
    path: Path
    result: Result | None = None
    metric: str = "accuracy"
    concept_depth: ScorePoint | None = None
    of_dataset: Sequence[str] = ()
    targets: Sequence[Target] = ()
    target: str | None = None

    @property
    def name(self) -> str:
        """The model, with its variant unless that is the usual one."""
        return self.model if self.variant == USUAL else f"{self.model}, {self.variant}"

    @property
    def heading(self) -> str:
        """The dataset, with any settings of its own."""
        settings = f" ({', '.join(self.of_dataset)})" if self.of_dataset else ""
        return self.dataset + settings + (f": {self.target}" if self.target else "")

    @property
    def title(self) -> str:
        return f"{self.name} on {self.heading}"

    def departures_beyond(self, name: str) -> list[str]:
        """The departures that are listed neither in a `name` nor in the dataset's heading."""
        own = (each for each in self.departures if each not in self.of_dataset)
        # A name lists them with commas, and may end in a bracket that tells it from its like.
        return [
            each for each in own if not re.search(rf"(^|, ){re.escape(each)}($|, | [(\[])", name)
        ]

    def differences_from(self, row: str) -> list[str]:
        """What the name of one of `Study.rows` leaves unsaid of this run."""
        variant = [] if row == self.name else [self.variant]
        return variant + self.departures_beyond(self.variant)

    @property
    def is_standardized(self) -> bool:
        return self.result is not None and self.result.settings.standardize

    @property
    def is_on_own_answers(self) -> bool:
        """Whether the labels are the grades of the model's own responses, and not the dataset's."""
        return self.result is not None and self.result.responses is not None

    @property
    def n_targets(self) -> int:
        """The number of targets that the scores are the mean of."""
        if self.result is None or self.target:
            return 1
        return max(1, len(self.result.settings.label_columns))

    def words_for(self, metric: str) -> str:
        words = METRICS[metric].words
        return f"mean {words} of {self.n_targets} targets" if self.n_targets > 1 else words

    @property
    def score_words(self) -> str:
        return self.words_for(self.metric)

    def by_target(self, most: int | None = MOST_TARGETS) -> list["Run"]:
        """A run for each of the first few targets, if there are several."""
        return [
            replace(self, target=each.name, metrics=each.metrics, concept_depth=each.concept_depth)
            for each in self.targets[:most]
        ]

    @property
    def n_layers(self) -> int:
        return len(self.scores)

    @property
    def scores(self) -> list[float | None]:
        return self.metrics[self.metric].values

    @property
    def chance(self) -> float | None:
        return self.metrics[self.metric].chance

    @property
    def verdict(self) -> str | None:
        verdict = self.result.significance.verdict if self.result else None
        return verdict.type if verdict else None

    @property
    def depths(self) -> list[float]:
        return [layer / self.n_layers for layer in range(self.n_layers)]

    @property
    def rows(self) -> str | None:
        """The fingerprint of the rows that the run drew."""
        return self.result.provenance.fingerprints.data if self.result else None

    def band(self) -> Band | None:
        return self.metrics[self.metric].interval

    def measure(self, name: str) -> tuple[float, list[float] | None] | None:
        """The peak's score, or any other point's depth, with its interval.

        A meaningless point counts as absent.
        """
        if name == "peak":
            return self._peak()
        point = self.concept_depth if name == "concept_depth" else getattr(self.points, name)
        if point is None or (self.result and name in self.result.meaningless):
            return None
        if not point.interval:
            return point.depth, None
        return point.depth, [end / self.n_layers for end in point.interval]

    def value_of(self, name: str) -> float | None:
        """The value of `measure`, without its interval."""
        measured = self.measure(name)
        return measured[0] if measured else None

    def _peak(self) -> tuple[float, list[float] | None] | None:
        curve = self.metrics[self.metric]
        layer = curve.peak
        if layer is None:
            return None
        return curve.values[layer] or 0, curve.interval_at(layer)


@dataclass(frozen=True)
class NamedAnchor:
    model: str
    dataset: str
    anchor: Anchor
    path: Path


@dataclass(frozen=True)
class NamedTrace:
    """A trace. Its `title` is one that no other trace of the report has."""

    model: str
    dataset: str
    trace: TraceRecord
    path: Path
    title: str = ""


@dataclass(frozen=True)
class Study:
    """A report's runs, sorted by dataset, family and size, with the most usual variant first."""

    runs: list[Run]
    anchors: list[NamedAnchor] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    traces: list[NamedTrace] = field(default_factory=list)

    @cached_property
    def cells(self) -> list[list[Run]]:
        """The variants of each model on each dataset."""
        return list(grouped(self.runs, lambda run: (run.model, run.dataset)).values())

    @cached_property
    def main(self) -> list[Run]:
        """The most usual run of each model on each dataset."""
        return [cell[0] for cell in self.cells]

    @property
    def has_variants(self) -> bool:
        return len(self.runs) > len(self.cells)

    @cached_property
    def distinct(self) -> list[Run]:
        """One run for each model, dataset and way of departing from the usual run."""
        alike = grouped(self.runs, lambda run: (run.model, run.dataset, *run.departures))
        return [runs[0] for runs in alike.values()]

    @cached_property
    def ablations(self) -> list[list[Run]]:
        """The variants of one model on the same rows."""
        groups = grouped(self.runs, lambda run: (run.model, run.dataset, run.rows))
        return [runs for runs in groups.values() if len(runs) > 1]

    @cached_property
    def rows(self) -> dict[str, list[Run]]:
        """All runs by name: each model's most usual ones, and then each of its other variants."""
        main = set(self.main)
        rows: dict[str, list[Run]] = {}
        for model, runs in by_model(self.runs).items():
            usual = [run for run in runs if run in main]
            names = {run.name for run in usual}
            name = names.pop() if len(names) == 1 else model
            others = grouped((run for run in runs if run not in main), lambda run: run.name)
            if name in others:  # The default variant is not the most usual on every dataset.
                others[f"{name}, {USUAL}"] = others.pop(name)
            rows |= {name: usual, **others}
        return rows


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_size(run: Run) -> tuple[str, float, str]:
    return run.family.casefold(), run.n_parameters or 0, run.model


def by_model(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """The runs by their models, in the order of families and sizes."""
    return grouped(sorted(runs, key=by_size), lambda run: run.model)


def by_dataset(runs: Iterable[Run]) -> dict[str, list[Run]]:
    return grouped(runs, lambda run: run.dataset)
