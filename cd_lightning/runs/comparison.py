"""Two runs on the same test rows: by how much do their depths differ?"""

import os
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cd_lightning.analysis.depths import PointFinder, central
from cd_lightning.analysis.points import Points, constant_layers
from cd_lightning.analysis.significance import RESAMPLES, Units
from cd_lightning.config.errors import InputError
from cd_lightning.probes.logits import predictions
from cd_lightning.probes.tasks import task_for
from cd_lightning.runs.files import read_run
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.scores import Scores

RunOrFolder = RunRecord | str | os.PathLike[str]


@dataclass(frozen=True)
class Difference:
    """The second run's value minus the first's, or None if either lacks it.

    `interval` holds 95% of the resamples in which both have it, and `share` counts those.
    """

    first: float | None
    second: float | None
    difference: float | None
    interval: list[float] | None
    share: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two runs' differences. `depths` go by the points' names, and suit runs of unlike layers."""

    first: str
    second: str
    n_test: int
    depths: dict[str, Difference]
    peak_accuracy: Difference

    def __repr__(self) -> str:
        rows = {**self.depths, "(peak accuracy)": self.peak_accuracy}
        return "\n".join(
            [
                f"A: {self.first}",
                f"B: {self.second}",
                f"Paired on {self.n_test:,} test rows.",
                "",
                f"{'depth of':<16}      A      B   B - A  {'95% interval':>16}  in resamples",
                *(_row(name, each) for name, each in rows.items()),
            ]
        )


def compare(first: RunOrFolder, second: RunOrFolder) -> Comparison:
    """Resamples the test rows of two results or run folders together, whole groups at a time."""
    runs = [
        each if isinstance(each, RunRecord) else read_run(each, RunRecord)
        for each in (first, second)
    ]
    one, other = map(_scores, runs)
    _check_same_rows(runs, one, other)
    units = Units(_joined(one.units.numpy(), other.units.numpy()))
    observed, resampled = [], []
    for run, scores in zip(runs, (one, other), strict=True):
        labels = scores.labels.numpy()
        chance = task_for(run.settings).chance(scores.labels)
        correct = predictions(scores.logits).numpy() == labels
        depths = PointFinder(
            correct, chance, units, len(run.classes), constant_layers(run.state_scale)
        )
        observed.append(depths.observed)
        resampled.append(depths.resampled(runs[0].settings.seed))  # One seed, so the same draws.

    def difference(name: str, attribute: str) -> Difference:
        def value(points: Points) -> float | None:
            return getattr(getattr(points, name), attribute, None)

        pairs = (map(value, pair) for pair in zip(*resampled, strict=True))
        changes = [b - a for a, b in pairs if a is not None and b is not None]
        a, b = map(value, observed)
        if a is None or b is None:
            return Difference(a, b, None, None, len(changes) / RESAMPLES)
        return Difference(a, b, b - a, central(changes or [b - a], b - a), len(changes) / RESAMPLES)

    return Comparison(
        first=_name(runs[0]),
        second=_name(runs[1]),
        n_test=len(one.ids),
        depths={name: difference(name, "depth") for name, _ in observed[0].named()},
        peak_accuracy=difference("peak", "accuracy"),
    )


def _name(run: RunRecord) -> str:
    return f"{run.title} ({run.folder})" if run.folder else run.title


def _scores(run: RunRecord) -> Scores:
    try:
        scores = Scores.from_csv(run.scored, run.n_layers) if run.scored.count(b"\n") > 1 else None
    except (ValueError, RuntimeError):
        scores = None
    if scores is not None and len(scores.ids) == run.n_test:
        hits = (predictions(scores.logits) == scores.labels).sum(1).tolist()
        if [each / run.n_test for each in hits] == run.accuracy:
            return scores
    raise InputError(f"The test_scores.csv of {run.folder} is missing or changed. Run it again.")


def _check_same_rows(runs: list[RunRecord], one: Scores, other: Scores) -> None:
    """Refuses runs on other rows. One file's other columns, such as translations, are the same."""
    same_source = any(
        len(set(values)) == 1
        for values in (
            [run.provenance.fingerprints.data for run in runs],
            [(run.settings.dataset, run.data.n_rows) for run in runs],
        )
    )
    if not same_source or one.ids != other.ids or not one.labels.equal(other.labels):
        raise InputError(
            "The two runs were not tested on the same rows with the same labels, so they cannot be "
            "paired. Give both the same dataset, --data.seed, --data.limit and --data.group_column."
        )


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The units in which rows stay together if either run keeps them together."""
    offset = first.max() + 1
    size = offset + second.max() + 1
    links = sparse.coo_array((np.ones(len(first)), (first, second + offset)), (size, size))
    return np.asarray(sparse.csgraph.connected_components(links, directed=False)[1][first])


def _row(name: str, each: Difference) -> str:
    a, b = ("none" if value is None else f"{value:.3f}" for value in (each.first, each.second))
    change = "" if each.difference is None else f"{each.difference:+.3f}"
    interval = " to ".join(f"{end:+.3f}" for end in each.interval or ())
    return f"{name:<16}  {a:>5}  {b:>5}  {change:>6}  {interval:>16}  {each.share:12.0%}"
