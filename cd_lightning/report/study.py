"""`Study`: what a report knows of the runs and the other results that it has found."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from cd_lightning.config.wording import counted
from cd_lightning.report.caveats import Caveat
from cd_lightning.runs.parts import OwnLabels, Part
from cd_lightning.runs.result import Result
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import METRICS
from cd_lightning.stats.points import Points, ScorePoint

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Kind = TypeVar("Kind", bound="Named")
USUAL = "default"
RAW = "raw states"
MOST_TARGETS = 12  # Of one run that are drawn.


@dataclass(frozen=True)
class Concept:
    """What is probed for: a dataset's columns and classes. One file may hold several concepts."""

    dataset: str
    subset: str | None = None
    label_column: str | None = None
    text_column: str | None = None
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Any, classes: Sequence[str]) -> "Concept":
        """The concept that a run's settings name."""
        label_column = ", ".join(settings.label_columns) or None
        return cls(
            settings.dataset, settings.subset, label_column, settings.text_column, tuple(classes)
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Named:
    """A stored result, under the names that a report gives to its model and its dataset.

    Attributes:
        noun: What a report counts it as.
        result: Its record, with `settings` and `provenance`, if cd_lightning has probed the LLM.
        warnings: All of them, the gravest first.
        own_labels: What the labels are, if they are not the dataset's.
    """

    noun: ClassVar[str]

    model: str
    dataset: str
    source: Concept
    path: Path
    result: Any = None
    warnings: Sequence[Caveat] = ()
    own_labels: OwnLabels | None = None

    @property
    def title(self) -> str:
        return f"{self.model} on {self.dataset}"

    @property
    def caveats(self) -> list[str]:
        """The labels of the warnings that bear on its numbers."""
        return list(dict.fromkeys(each.label for each in self.warnings if each.is_grave))

    @property
    def caveats_in_words(self) -> str:
        return f"Caveats: {'; '.join(self.caveats)}." if self.caveats else ""

    @property
    def knows_source(self) -> bool:
        """Whether its file says which columns and classes it is of."""
        return True


@dataclass(frozen=True)
class Target:
    """One of a regression's several targets, scored alone."""

    name: str
    metrics: dict[str, Curve]
    concept_depth: ScorePoint | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Run(Named):
    """One curve. That of another program has no `result`, and so no intervals.

    Attributes:
        departures: How it differs from the paper's usual run, such as "noise".
        of_dataset: Those of the departures that are its dataset's own, and not its variant's.
        metric: The name of the curve, among `metrics`, that figures and tables read.
        family: The model's name without its size.
        targets: Each one's scores, if `metrics` are the mean over several.
        target: The name of the one target that `metrics` are of, in what `by_target` gives.
    """

    noun = "run"

    variant: str
    departures: list[str]
    family: str
    n_parameters: int | None
    metrics: dict[str, Curve]
    points: Points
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
    def knows_source(self) -> bool:
        return self.result is not None

    @property
    def parts(self) -> list[tuple[Part, Result]]:
        """Its record's parts, each with that record."""
        return [(part, self.result) for part in self.result.parts.values()] if self.result else []

    @property
    def unconverged(self) -> list[int]:
        """The layers whose probe has not converged."""
        converged = self.result.training.converged if self.result else []
        return [layer for layer, has_converged in enumerate(converged) if not has_converged]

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
    def curve(self) -> Curve:
        return self.metrics[self.metric]

    @property
    def n_layers(self) -> int:
        return len(self.curve)

    @property
    def verdict(self) -> str | None:
        return self.result.verdict_type if self.result else None

    @property
    def depths(self) -> list[float]:
        return [layer / self.n_layers for layer in range(self.n_layers)]

    @property
    def rows(self) -> str | None:
        """The fingerprint of the rows that the run drew."""
        return self.result.provenance.fingerprints.data if self.result else None

    def measure(self, name: str) -> tuple[float, list[float] | None] | None:
        """The peak's score, or any other point's depth, with its interval.

        A meaningless point counts as absent.
        """
        if name == "peak":
            curve = self.curve
            layer = curve.peak
            return None if layer is None else (curve.top or 0, curve.interval_at(layer))
        point = self.concept_depth if name == "concept_depth" else getattr(self.points, name)
        if point is None or (self.result and name in self.result.meaningless):
            return None
        if not point.interval:
            return point.depth, None
        return point.depth, [end / self.n_layers for end in point.interval]

    def value_of(self, name: str, absent: Item) -> float | Item:
        """The value of `measure` without its interval, or else `absent`."""
        measured = self.measure(name)
        return measured[0] if measured else absent


@dataclass(frozen=True)
class Study:
    """All that a report is made from.

    Attributes:
        runs: By dataset, family and size, with the most usual variant first.
        others: The experiments' own kinds of results, by dataset and model.
    """

    runs: list[Run]
    others: list[Named]
    notes: list[str]

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [each for each in self.others if isinstance(each, kind)]

    @property
    def probed(self) -> list[Named]:
        """The runs, and the other results that come from a model's states."""
        return [*self.runs, *(each for each in self.others if each.result)]

    @property
    def results(self) -> list[Named]:
        return [*self.runs, *self.others]

    @cached_property
    def cells(self) -> list[list[Run]]:
        """The variants of each model on each dataset."""
        return list(grouped(self.runs, lambda run: (run.model, run.dataset)).values())

    @cached_property
    def main(self) -> list[Run]:
        """The most usual run of each model on each dataset."""
        return [cell[0] for cell in self.cells]

    @property
    def only_result(self) -> Result | None:
        """The result of a study's single run. The report then has that run's own figures."""
        return self.runs[0].result if len(self.runs) == 1 else None

    @cached_property
    def varied(self) -> list[list[Run]]:
        """The cells that have several variants."""
        return [cell for cell in self.cells if len(cell) > 1]

    @cached_property
    def distinct(self) -> list[Run]:
        """One run for each model, dataset and way of departing from the usual run."""
        alike = grouped(self.runs, lambda run: (run.model, run.dataset, *run.departures))
        return [runs[0] for runs in alike.values()]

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


def score_words(runs: Iterable[Run]) -> str:
    """What the runs' curves measure, such as "accuracy". It is "score" if they differ in that."""
    words = {run.score_words for run in runs}
    return words.pop() if len(words) == 1 else "score"


def caveats_of(found: Iterable[Named]) -> list[str]:
    """The caveats that any of some results has, each once."""
    return list(dict.fromkeys(label for each in found for label in each.caveats))


def tally(found: Iterable[Named]) -> list[str]:
    """How many there are of each kind, as in "3 runs"."""
    return [counted(count, noun) for noun, count in Counter(each.noun for each in found).items()]
