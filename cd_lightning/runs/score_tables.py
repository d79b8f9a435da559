"""A run's scores as tables of plain text: by layer, by class, and its points."""

from collections.abc import Sequence

from cd_lightning.config.wording import aligned, listed, shown
from cd_lightning.runs.record import RunRecord
from cd_lightning.stats.metrics import METRICS
from cd_lightning.stats.points import ScorePoint

BAR_WIDTH = 16
MOST_LABELS = 12
MOST_TARGETS = 2


def layer_table(result: RunRecord) -> list[str]:
    """A table with a row per layer. The run's metric comes last, with its interval and a bar."""
    layers = range(result.n_layers)
    headings = {name: METRICS[name].heading for name in result.shown_metrics}
    headings["control_score"] = "control"
    for part in result.drawn_parts:
        headings |= {name: heading for name, heading in part.curves.items() if heading}
    headings[result.metric] = headings.pop(result.metric)
    columns = {
        "layer": list(map(str, layers)),
        "depth": [f"{layer / result.n_layers:.2f}" for layer in layers],
    }
    for name, heading in headings.items():
        if curve := result.shown_curves.get(name):
            has_unit = name in METRICS and METRICS[name].has_unit
            columns[heading] = _formatted(curve.values, ".4g" if has_unit else "z.3f")
    if band := result.headline.interval:
        between = " to " if METRICS[result.metric].lowest < 0 else "-"
        columns["95%"] = [between.join(_formatted(each or (), "z.2f")) for each in band]
    if result.settings.l2 is None or len(result.settings.penalties) > 1:
        by_target = result.training.l2_by_target or [[each] for each in result.training.l2]
        columns["l2"] = [listed(_formatted(each, "g"), MOST_TARGETS) for each in by_target]
    head, *rows = aligned([list(columns), *map(list, zip(*columns.values(), strict=True))])
    chance = min(0.99, result.metric_chance or 0)
    lines = [f"{head}  {chance:<{BAR_WIDTH - 1}.2g}1"]
    points = result.points
    marked = {
        "concept_depth": result.concept_depth,
        "jump": points.jump,
        "converge": points.converge,
    }
    for layer, (row, score) in enumerate(zip(rows, result.headline.values, strict=True)):
        bar = "█" * round(((score or 0) - chance) / (1 - chance) * BAR_WIDTH)
        marks = [name for name, point in marked.items() if point and point.layer == layer]
        lines.append(f"{row}  {bar:<{BAR_WIDTH}}  {', '.join(marks)}".rstrip())
    return lines


def class_table(result: RunRecord) -> list[str]:
    """Each class's precision and recall, and what its test rows were taken for."""
    scores = result.by_class
    names = [shown(each, 12) for each in result.classes]
    layer, matrix = scores.confusion_layer, scores.confusion_matrix
    if layer is None or not (matrix and scores.precision and scores.recall):
        return []
    shows_confusion = len(names) <= MOST_LABELS // 2
    rows = [
        [f"at layer {layer}", "precision", "recall", *(f"as {n}" for n in names if shows_confusion)]
    ]
    for at, name in enumerate(names[:MOST_LABELS]):
        shares = _formatted([scores.precision[layer][at], scores.recall[layer][at]], ".3f")
        rows.append([name, *shares, *(f"{count:,}" for count in matrix[at] if shows_confusion)])
    lines = aligned(rows, "<")
    if len(names) > MOST_LABELS:
        lines.append(f"and {len(names) - MOST_LABELS:,} more, in results.json")
    return lines


def point_table(result: RunRecord) -> list[list[str]]:
    """A header, and a row each for the concept depth and the points of the accuracy curve."""
    shares = result.significance.point_shares
    rows = [["point", "layer", "depth", "score", "95% interval", "in resamples"]]
    for name, point in [("concept_depth", result.concept_depth), *result.named_points()]:
        cells = ["none", "", "", ""]
        share = None
        if point is not None:
            interval = " to ".join(map(str, point.interval or ()))
            score = point.score if isinstance(point, ScorePoint) else point.accuracy
            cells = [str(point.layer), f"{point.depth:.2f}", f"{score:.3f}", interval]
            share = point.share
        if shares:
            share = shares.get(name, share)
        rows.append([result.shown_name(name), *cells, "" if share is None else f"{share:.0%}"])
    if not shares:  # Without resamples, the last two columns are empty.
        return [row[:4] for row in rows]
    return rows


def point_notes(result: RunRecord) -> list[str]:
    """The footnotes of `point_table`."""
    notes = []
    if result.metric != result.task.plain_metric and result.named_points():
        notes.append(
            f"concept_depth reads {METRICS[result.metric].words}, and the others accuracy."
        )
    if result.meaningless:
        notes.append("A point is meaningless if guessing the commonest label gets as far.")
    return notes


def _formatted(values: Sequence[float | None], form: str) -> list[str]:
    return ["-" if each is None else format(each, form) for each in values]
