"""Two runs on the same test rows: by how much do their depths differ?"""

import os
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from cd_lightning.config.errors import InputError
from cd_lightning.runs.files import read_run
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.scores import stored_scores
from cd_lightning.stats.arrays import Integers, as_list
from cd_lightning.stats.bootstrap import central
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.depth import concept_depth, resampled_depths
from cd_lightning.stats.metrics import METRICS, measure_and_resample
from cd_lightning.stats.points import constant_layers
from cd_lightning.stats.scores import Scores

Measures = dict[str, list[float | None]]
"""By name, a number on the test rows as they are, and then in each resample."""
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
    """Two runs' differences. `depths` has each point's, by name, as a share of the layers.

    Both concept depths, and `peak_score`, are read from the first run's `metric`. `meaningless`
    names the points that guessing the commonest label reaches in either run.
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
        rows = {}
        for name, each in self.depths.items():
            title = "peak depth" if name == "peak" else name
            rows[f"{title} *" if name in self.meaningless else title] = each
        rows["peak score"] = self.peak_score
        footnotes = []
        if self.meaningless:
            footnotes.append("* Meaningless: guessing the commonest label reaches it.")
        return "\n".join(
            [
                f"A: {self.first}",
                f"B: {self.second}",
                f"Paired on {self.n_test:,} test rows. The score is {METRICS[self.metric].words}.",
                "Points are relative depths (layer / number of layers). The last column is the",
                "share of bootstrap resamples in which both runs have the point. The one to quote",
                "is concept_depth. The others are defined in the docs on method and statistics.",
                "",
                f"{'point':<16}      A      B   B - A  {'95% interval':>16}  in resamples",
                *(_row(name, each) for name, each in rows.items()),
                *footnotes,
                "",
                _conclusion(self.depths["concept_depth"]),
            ]
        )


def compare(first: RunOrFolder, second: RunOrFolder) -> Comparison:
    """Resamples the test rows of two results or run folders together, whole groups at a time."""
    return Comparer().compare(first, second)


class Comparer:
    """Compares many pairs, and resamples a run only once, however many pairs it is in."""

    def __init__(self) -> None:
        # Each entry holds its run, so that no other run can take its id.
        self._known: dict[object, tuple[RunRecord, Measures]] = {}

    def compare(self, first: RunOrFolder, second: RunOrFolder) -> Comparison:
        runs = [
            each if isinstance(each, RunRecord) else read_run(each, RunRecord)
            for each in (first, second)
        ]
        one, other = map(stored_scores, runs)
        _check_same_rows(runs, one, other)
        units = _joined_units(one.units, other.units)
        metric = runs[0].metric
        seed = runs[0].settings.seed  # One seed, so that both get the same resamples.
        ours = self._measures(runs[0], replace(one, units=units), metric, seed)
        theirs = self._measures(runs[1], replace(other, units=units), metric, seed)
        differences = {name: _difference(ours[name], theirs[name]) for name in ours}
        peak_score = differences.pop("peak_score")
        peak_accuracy = differences.pop("peak_accuracy", Difference(None, None, None, None, 0))
        return Comparison(
            first=_name(runs[0], runs[1]),
            second=_name(runs[1], runs[0]),
            n_test=len(one.ids),
            depths=differences,
            peak_accuracy=peak_accuracy,
            metric=metric,
            peak_score=peak_score,
            meaningless=sorted({name for run in runs for name in run.meaningless}),
        )

    def _measures(self, run: RunRecord, scores: Scores, metric: str, seed: int) -> Measures:
        key = (id(run), scores.units.tobytes(), metric, seed)
        if key not in self._known:
            self._known[key] = (run, _measures(run, scores, metric, seed))
        return self._known[key][1]


def _measures(run: RunRecord, scores: Scores, metric: str, seed: int) -> Measures:
    """The depth of each of a run's points, and its peak's score."""
    task = run.task
    curves = measure_and_resample(scores, {metric, task.plain_metric}, seed)
    found = {"concept_depth": _concept_depths(curves[metric]), "peak_score": _peaks(curves[metric])}
    if "accuracy" in curves:
        found["peak_accuracy"] = _peaks(curves["accuracy"])
    constant = constant_layers(run.state_scale)
    observed, resampled = task.tested_points(curves[task.plain_metric], constant)
    for name in task.point_names(tested=True):
        points = (getattr(each, name) for each in (observed, *resampled))
        found[name] = [point.depth if point else None for point in points]
    return found


def _concept_depths(curve: Curve) -> list[float | None]:
    point = concept_depth(curve)
    layers = [point.layer if point else None, *resampled_depths(curve)]
    return [None if layer is None else layer / len(curve) for layer in layers]


def _peaks(curve: Curve) -> list[float | None]:
    draws = curve.bootstrap.widened(curve.array).clip(max=1)
    return [curve.top, *as_list(np.fmax.reduce(draws, axis=1))]


def _difference(first: list[float | None], second: list[float | None]) -> Difference:
    """One measure's difference. Each run gives its observed value, then its resampled ones."""
    (a, b), *pairs = zip(first, second, strict=True)
    changes = [new - old for old, new in pairs if old is not None and new is not None]
    share = len(changes) / len(pairs)
    if a is None or b is None:
        return Difference(a, b, None, None, share)
    return Difference(a, b, b - a, central(changes or [b - a], b - a), share)


def _name(run: RunRecord, other: RunRecord) -> str:
    """A run's title and folder. It says how the states were scaled, if the other run differs."""
    name = run.title
    if run.settings.standardize != other.settings.standardize:
        name += f", on {'standardized' if run.settings.standardize else 'raw'} states"
    return f"{name} ({run.folder})" if run.folder else name


def _check_same_rows(runs: list[RunRecord], one: Scores, other: Scores) -> None:
    """Refuses runs on different rows.

    Other columns of one file, such as translations, count as the same rows.
    """
    same_data = len({run.provenance.fingerprints.data for run in runs}) == 1
    same_file = len({(run.settings.dataset, run.data.n_rows) for run in runs}) == 1
    same_source = same_data or same_file
    if not same_source or one.ids != other.ids or not np.array_equal(one.labels, other.labels):
        raise InputError(
            "The two runs were not tested on the same rows with the same labels, so they cannot be "
            "paired. Give both the same dataset, --data.seed, --data.limit, --data.group_column "
            "and --data.folds."
        )


def _joined_units(first: Integers, second: Integers) -> Integers:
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
    if low > 0:
        how = "deeper in B"
    elif high < 0:
        how = "deeper in A"
    else:
        how = "not significantly different"
    return (
        f"The concept depth is {how}: B - A is {each.difference:+.3f} ({low:+.3f} to {high:+.3f})."
    )


def _row(name: str, each: Difference) -> str:
    a, b = ("none" if value is None else f"{value:.3f}" for value in (each.first, each.second))
    change = "" if each.difference is None else f"{each.difference:+.3f}"
    interval = " to ".join(f"{end:+.3f}" for end in each.interval or ())
    return f"{name:<16}  {a:>5}  {b:>5}  {change:>6}  {interval:>16}  {each.share:12.0%}"
