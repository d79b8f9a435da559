"""Two runs on the same test rows: by how much do their depths differ?"""

import math
import os
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cd_lightning.analysis.curve import ABSENT, MetricCurve
from cd_lightning.analysis.depths import PointFinder, central
from cd_lightning.analysis.points import Points, constant_layers
from cd_lightning.analysis.significance import Units
from cd_lightning.base.records import METRIC_WORDS
from cd_lightning.config.errors import InputError
from cd_lightning.probes.logits import predictions
from cd_lightning.probes.tasks import task_for
from cd_lightning.runs.files import read_run
from cd_lightning.runs.headline import metric_curve, stored_scores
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
    """Two runs' differences. `depths` go by the points' names, and suit runs of unlike layers.

    Both concept depths, and `peak_score`, are read from the first run's `metric`. `meaningless`
    names the points that are so in either run.
    """

    first: str
    second: str
    n_test: int
    depths: dict[str, Difference]
    peak_accuracy: Difference
    metric: str
    peak_score: Difference
    meaningless: list[str]

    def __repr__(self) -> str:
        rows = {
            (f"{name} *" if name in self.meaningless else name): each
            for name, each in self.depths.items()
        }
        rows["(peak score)"] = self.peak_score
        void = []
        if self.meaningless:
            void.append("* Meaningless: guessing the commonest label gets as far.")
        return "\n".join(
            [
                f"A: {self.first}",
                f"B: {self.second}",
                f"Paired on {self.n_test:,} test rows. The score is {METRIC_WORDS[self.metric]}.",
                "",
                f"{'depth of':<16}      A      B   B - A  {'95% interval':>16}  in resamples",
                *(_row(name, each) for name, each in rows.items()),
                *void,
                "",
                _conclusion(self.depths["concept_depth"]),
            ]
        )


def compare(first: RunOrFolder, second: RunOrFolder) -> Comparison:
    """Resamples the test rows of two results or run folders together, whole groups at a time."""
    runs = [
        each if isinstance(each, RunRecord) else read_run(each, RunRecord)
        for each in (first, second)
    ]
    one, other = map(stored_scores, runs)
    _check_same_rows(runs, one, other)
    units = Units(_joined(one.units.numpy(), other.units.numpy()))
    seed = runs[0].settings.seed
    metric = runs[0].metric
    pairs = list(zip(runs, (one, other), strict=True))
    # One seed, so the same resamples.
    curves = [metric_curve(scores, run.curves, metric, seed, units) for run, scores in pairs]
    depths = {"concept_depth": _difference(list(map(_concept_depths, curves)))}
    peak_accuracy = Difference(None, None, None, None, 0)
    if not one.is_regression:
        found = [_points(run, scores, units, seed) for run, scores in pairs]

        def difference(name: str, attribute: str) -> Difference:
            points = ([getattr(each, name) for each in own] for own in found)
            return _difference([[getattr(each, attribute, None) for each in own] for own in points])

        depths |= {name: difference(name, "depth") for name, _ in found[0][0].named()}
        peak_accuracy = difference("peak", "accuracy")
    return Comparison(
        first=_name(runs[0]),
        second=_name(runs[1]),
        n_test=len(one.ids),
        depths=depths,
        peak_accuracy=peak_accuracy,
        metric=metric,
        peak_score=_difference(list(map(_peaks, curves))),
        meaningless=sorted({name for run in runs for name in run.meaningless}),
    )


def _points(run: RunRecord, scores: Scores, units: Units, seed: int) -> list[Points]:
    """Like the next two, on the rows as they are and then on each resample."""
    correct = predictions(scores.logits) == scores.labels
    chance = task_for(run.settings).chance(scores.labels)
    constant = constant_layers(run.state_scale)
    finder = PointFinder(correct.numpy(), chance, units, len(run.classes), constant)
    return [finder.observed, *finder.resampled(seed)]


def _concept_depths(curve: MetricCurve) -> list[float | None]:
    point = curve.concept_depth()
    layers = [point.layer if point else ABSENT, *curve.resampled_layers.tolist()]
    return [None if layer == ABSENT else layer / len(curve.values) for layer in layers]


def _peaks(curve: MetricCurve) -> list[float | None]:
    peaks = np.fmax.reduce(np.concatenate([curve.values[None], curve.draws]), axis=1)
    return [None if math.isnan(each) else each for each in peaks.tolist()]


def _difference(values: list[list[float | None]]) -> Difference:
    """values: for each of the two runs, the observed one and then the resampled ones."""
    (a, b), *pairs = zip(*values, strict=True)
    changes = [new - old for old, new in pairs if old is not None and new is not None]
    if a is None or b is None:
        return Difference(a, b, None, None, len(changes) / len(pairs))
    return Difference(a, b, b - a, central(changes or [b - a], b - a), len(changes) / len(pairs))


def _name(run: RunRecord) -> str:
    return f"{run.title} ({run.folder})" if run.folder else run.title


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


def _conclusion(each: Difference) -> str:
    if each.interval is None or each.difference is None:
        lacking = " and ".join(
            n for n, v in zip("AB", (each.first, each.second), strict=True) if v is None
        )
        return (
            f"No concept depth to compare: the peak of {lacking} is not significantly above chance."
        )
    low, high = each.interval
    how = "deeper in B" if low > 0 else "deeper in A" if high < 0 else "not told apart"
    return (
        f"The concept depth is {how}: B - A is {each.difference:+.3f} ({low:+.3f} to {high:+.3f})."
    )


def _row(name: str, each: Difference) -> str:
    a, b = ("none" if value is None else f"{value:.3f}" for value in (each.first, each.second))
    change = "" if each.difference is None else f"{each.difference:+.3f}"
    interval = " to ".join(f"{end:+.3f}" for end in each.interval or ())
    return f"{name:<16}  {a:>5}  {b:>5}  {change:>6}  {interval:>16}  {each.share:12.0%}"
