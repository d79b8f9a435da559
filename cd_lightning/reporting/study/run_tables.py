"""The tables with rows for every run: its concept depth, points and classes, and table 3."""

import math
from collections.abc import Callable, Iterable, Iterator

from cd_lightning.analysis.by_class import ClassScores
from cd_lightning.analysis.effects import UsedPoint
from cd_lightning.analysis.metrics import METRICS
from cd_lightning.analysis.use import edited_tokens
from cd_lightning.config.wording import capitalized
from cd_lightning.data.writers import Cell
from cd_lightning.reporting.study.cautions import gravest_code
from cd_lightning.reporting.study.labels import score_words
from cd_lightning.reporting.study.records import Run, Study
from cd_lightning.reporting.study.table import Table

PLACES = {"first": 0.0, "25%": 0.25, "50%": 0.5, "67%": 0.67, "83%": 0.83, "last": 1.0}
MOST_CLASSES = 50
_POINTS = ("jump", "significant_jump", "comprehension", "saturation", "converge")
_OPTIONAL = ("mean of", "other settings")  # Columns that are left out where they are empty.
Row = dict[str, Cell]
"""A row's cells by their headings."""


def layers_at(n_layers: int) -> list[int]:
    """The layer nearest to each depth of `PLACES`. A tie goes to the later layer."""
    return [min(math.floor(depth * n_layers + 0.5), n_layers - 1) for depth in PLACES.values()]


def depths_table(study: Study) -> Table:
    caption = (
        "The concept depth: the first layer at which the curve, with its bumps levelled, is "
        "halfway from chance to the peak, and the ends of its 95% interval. It is empty where the "
        "peak may be mere chance. Then come the layer where the rise ends, the first that beats "
        "the words alone, and the gravest warning that bears on the numbers."
    )
    return table_of_runs("depths", caption, study.runs, _depth_rows)


def _depth_rows(run: Run) -> Iterator[Row]:
    rise = run.result.rise if run.result else None
    beats = run.result.significance.beats_text if run.result else None
    yield {
        "layers": run.n_layers,
        **_concept_depth(run),
        "peak": run.value_of("peak"),
        "rise ends": rise.end if rise else None,
        "beats words": beats.layer if beats else None,
        "metric": METRICS[run.metric].words,
        "mean of": _mean_of(run),
        "verdict": run.verdict,
        "warning": gravest_code(run),
    }


def _mean_of(run: Run) -> str | None:
    return f"{run.n_targets} targets" if run.n_targets > 1 else None


def _concept_depth(run: Run) -> Row:
    point = run.concept_depth
    if point is None:
        return dict.fromkeys(("layer", "low", "high", "depth", "score"))
    low, high = point.interval or (None, None)
    layer: Row = {"layer": point.layer, "low": low, "high": high}
    return layer | {"depth": point.depth, "score": point.score}


def targets_table(study: Study) -> Table:
    caption = (
        "Each target of a regression alone: its concept depth and its peak, each with the ends of "
        "its 95% interval. The other tables have the mean over the targets."
    )
    return table_of_runs("targets", caption, study.runs, _target_rows, n_own_keys=1)


def _target_rows(run: Run) -> Iterator[Row]:
    for own in run.by_target(most=None):
        peak, interval = own.measure("peak") or (None, None)
        low, high = interval or (None, None)
        yield {
            "target": own.target,
            "metric": own.score_words,
            **_concept_depth(own),
            "peak layer": own.metrics[own.metric].peak,
            "peak": peak,
            "peak low": low,
            "peak high": high,
        }


def causal_table(study: Study) -> Table:
    caption = (
        "The layer from which the concept can be read, and the first and the last at which an edit "
        "moves the LLM's answers at least halfway, with the ends of their 95% intervals. Other "
        "layers may use the concept at other tokens. Without twins, an edit also swaps all else "
        "that differs between the labels."
    )
    return table_of_runs("causal", caption, study.runs, _causal_rows)


def _causal_rows(run: Run) -> Iterator[Row]:
    if run.result is None or (use := run.result.use) is None:
        return
    yield {
        "edited at": edited_tokens(run.result.settings),
        "twins": "yes" if use.within_groups else "no",
        "own accuracy": use.own_accuracy,
        "gap": use.gap if run.result.shown_use else None,
        "read from": run.concept_depth.layer if run.concept_depth else None,
        **_used("used from", use.used_from),
        **_used("used until", use.used_until),
    }


def _used(heading: str, point: UsedPoint | None) -> Row:
    low, high = point.interval if point else (None, None)
    return {heading: point.layer if point else None, f"{heading} low": low, f"{heading} high": high}


def table_3(study: Study) -> Table:
    caption = "The scores at six depths. The last column has their layers, from 0."
    return table_of_runs("table3", caption, study.runs, _score_rows, n_own_keys=1)


def _score_rows(run: Run) -> Iterator[Row]:
    layers = layers_at(run.n_layers)
    for metric, curve in run.metrics.items():
        if METRICS[metric].for_imbalance and metric != run.metric:
            continue
        row: Row = {"metric": capitalized(METRICS[metric].words), "mean of": _mean_of(run)}
        for place, layer in zip(PLACES, layers, strict=True):
            value = curve.values[layer]
            row[place] = None if value is None else float(value)
        yield row | {"layers": " ".join(map(str, layers))}


def points_table(study: Study) -> Table:
    runs = [run for run in study.runs if "accuracy" in run.metrics]
    peak_heading = f"peak {score_words(runs)}"
    caption = (
        "Each run's peak in its own metric, beside the words alone, and the depth of that peak. "
        "Then the paper's points, which are of accuracy, as depths. An empty cell is a point that "
        "the curve lacks. One is meaningless if guessing the commonest label gets as far."
    )
    return table_of_runs("points", caption, runs, lambda run: _point_rows(run, peak_heading))


def _point_rows(run: Run, peak_heading: str) -> Iterator[Row]:
    curve = run.metrics[run.metric]
    if curve.peak is None:
        return
    result = run.result
    row: Row = {
        "layers": run.n_layers,
        "test rows": result.n_test if result else None,
        "verdict": run.verdict,
        "metric": run.score_words,
        "words alone": result.baselines.text_score if result else None,
        peak_heading: float(curve.array[curve.peak]),
        "peak": run.depths[curve.peak],
    }
    for name in _POINTS:
        point = getattr(run.points, name)
        row[name.replace("_", " ")] = point.depth if point else None
    yield row | {"meaningless": " ".join(result.meaningless if result else []) or None}


def classes_table(study: Study) -> Table:
    caption = (
        "Each class's scores at the layer of the concept depth, or else of the peak, for up to "
        f"{MOST_CLASSES} classes a run."
    )
    return table_of_runs("classes", caption, study.runs, _class_rows, n_own_keys=2)


def _class_rows(run: Run) -> Iterator[Row]:
    scores = run.result.by_class if run.result else ClassScores()
    layer = scores.confusion_layer
    matrix = scores.confusion_matrix
    if layer is None or not (matrix and scores.precision and scores.recall):
        return
    names = run.source.classes
    for at, name in enumerate(names[:MOST_CLASSES]):
        errors = [0 if other == at else count for other, count in enumerate(matrix[at])]
        yield {
            "layer": layer,
            "class": name,
            "test rows": sum(matrix[at]),
            "precision": scores.precision[layer][at],
            "recall": scores.recall[layer][at],
            "most often taken for": names[errors.index(max(errors))] if any(errors) else None,
        }


def table_of_runs(
    name: str,
    caption: str,
    runs: Iterable[Run],
    rows_of: Callable[[Run], Iterable[Row]],
    n_own_keys: int = 0,
) -> Table:
    """A table in which each of a run's rows starts with the run's names.

    If any run has settings that its variant's name does not give, a last column has them.
    """
    rows = []
    for run in runs:
        names: Row = {"dataset": run.dataset, "model": run.model, "variant": run.variant}
        settings = ", ".join([*run.of_dataset, *run.departures_beyond(run.variant)])
        rows += [names | row | {"other settings": settings or None} for row in rows_of(run)]
    unused = [heading for heading in _OPTIONAL if not any(row.get(heading) for row in rows)]
    header = [heading for heading in (rows[0] if rows else ()) if heading not in unused]
    cells = [[row[heading] for heading in header] for row in rows]
    return Table(name, caption, header, cells, n_keys=3 + n_own_keys)
