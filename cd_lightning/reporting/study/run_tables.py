"""The tables with rows for every run: its concept depth, points and classes, and table 3."""

import math

from cd_lightning.analysis.use import edited_tokens
from cd_lightning.base.records import METRIC_WORDS, ClassScores
from cd_lightning.config.wording import capitalized
from cd_lightning.data.writers import Cell
from cd_lightning.reporting.study.records import Run, Study
from cd_lightning.reporting.study.table import Table

PLACES = {"first": 0.0, "25%": 0.25, "50%": 0.5, "67%": 0.67, "83%": 0.83, "last": 1.0}
MOST_CLASSES = 50
_POINTS = ("jump", "significant_jump", "comprehension", "saturation", "converge")
_NAMES = ["dataset", "model", "variant"]


def layers_at(n_layers: int) -> list[int]:
    """The layers whose depth is nearest to `PLACES`, and of two the later."""
    return [min(math.floor(depth * n_layers + 0.5), n_layers - 1) for depth in PLACES.values()]


def depths_table(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for run in study.runs:
        point = run.concept_depth
        peak = run.measure("peak")
        place: list[Cell] = [None] * 5
        if point is not None:
            place = [point.layer, *(point.interval or (None, None)), point.depth, point.score]
        rows.append([*_names(run), run.n_layers, *place, peak[0] if peak else None])
        rise = run.result.rise if run.result else None
        beats = run.result.statistics.beats_text if run.result else None
        rows[-1] += [rise.end if rise else None, beats.layer if beats else None]
        rows[-1] += [METRIC_WORDS[run.metric], run.verdict]
    header = [
        *_NAMES,
        "layers",
        "layer",
        "low",
        "high",
        "depth",
        "score",
        "peak",
        "rise ends",
        "beats words",
        "metric",
        "verdict",
    ]
    caption = (
        "The concept depth: the first layer at which the curve, with its bumps levelled, is "
        "halfway from chance to the peak, and the ends of its 95% interval. It is empty where the "
        "peak may be mere chance. Then come the layer where the rise ends, and the first that "
        "beats the words alone."
    )
    return Table("depths", caption, header, rows)


def causal_table(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for run in study.runs:
        if run.result and (causal := run.result.causal):
            read = run.concept_depth.layer if run.concept_depth else None
            gap = causal.gap if run.result.shown_effects else None
            tokens = edited_tokens(run.result.settings)
            twins = "yes" if causal.within_groups else "no"
            rows.append([*_names(run), tokens, twins, causal.own_accuracy, gap, read])
            for point in (causal.used_from, causal.used_until):
                rows[-1] += [point.layer, *point.interval] if point else [None] * 3
    header = [*_NAMES, "edited at", "twins", "own accuracy", "gap", "read from"]
    header += [name + end for name in ("used from", "used until") for end in ("", " low", " high")]
    caption = (
        "The layer from which the concept can be read, and the first and the last at which an edit "
        "moves the LLM's answers at least halfway, with the ends of their 95% intervals. Other "
        "layers may use the concept at other tokens. Without twins, an edit also swaps all else "
        "that differs between the labels."
    )
    return Table("causal", caption, header, rows)


def table_3(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for run in study.runs:
        layers = layers_at(run.n_layers)
        for metric, values in run.metrics.items():
            if metric != "balanced_accuracy" or metric == run.metric:
                scores = [None if (each := values[n]) is None else float(each) for n in layers]
                title = capitalized(METRIC_WORDS[metric])
                rows.append([*_names(run), title, *scores, " ".join(map(str, layers))])
    caption = "The scores at six depths. The last column has their layers, from 0."
    return Table("table3", caption, [*_NAMES, "metric", *PLACES, "layers"], rows)


def points_table(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for run in study.runs:
        result, peak = run.result, run.points.peak
        if peak is None or peak.accuracy is None:
            continue
        depths = [getattr(getattr(run.points, name), "depth", None) for name in _POINTS]
        counts = [run.n_layers, result.n_test if result else None]
        words, void = (
            (result.baselines.text, " ".join(result.meaningless)) if result else (None, "")
        )
        rows.append([*_names(run), *counts, run.verdict, words, float(peak.accuracy), peak.depth])
        rows[-1] += [*depths, void or None]
    header = [*_NAMES, "layers", "test rows", "verdict", "words alone", "peak accuracy", "peak"]
    header += [*(name.replace("_", " ") for name in _POINTS), "meaningless"]
    caption = (
        "The points of each run's accuracy, as depths. An empty cell is a point that the curve "
        "lacks. One is meaningless if guessing the commonest label gets as far."
    )
    return Table("points", caption, header, rows)


def classes_table(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for run in study.runs:
        scores = run.result.by_class if run.result else ClassScores()
        layer, matrix, names = scores.confusion_layer, scores.confusion_matrix, run.source.classes
        if layer is None or not (matrix and scores.precision and scores.recall):
            continue
        for at, name in enumerate(names[:MOST_CLASSES]):
            errors = [count * (other != at) for other, count in enumerate(matrix[at])]
            mistaken = names[errors.index(max(errors))] if any(errors) else None
            shares = [scores.precision[layer][at], scores.recall[layer][at]]
            rows.append([*_names(run), layer, name, sum(matrix[at]), *shares, mistaken])
    header = [*_NAMES, "layer", "class", "test rows", "precision", "recall", "most often taken for"]
    caption = (
        "Each class's scores at the layer of the concept depth, or else of the peak, for up to "
        f"{MOST_CLASSES} classes a run."
    )
    return Table("classes", caption, header, rows)


def _names(run: Run) -> list[Cell]:
    return [run.dataset, run.model, run.variant]
