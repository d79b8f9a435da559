"""A run's scores in plain text: a small picture of its curve, and a table of its points."""

import math

import numpy as np

from cd_lightning.config.wording import capitalized
from cd_lightning.runs.record import RunRecord
from cd_lightning.stats.points import ScorePoint

BLOCKS = " ▁▂▃▄▅▆▇█"
HEIGHT = 4  # In lines.
MOST_COLUMNS = 72
WIDEST_LAYER = 6  # In columns.
# The answer itself tells the other types.
SHAPES = {"early": " (early)", "sudden": " (sudden rise)", "gradual": " (gradual rise)"}


def curve_picture(result: RunRecord) -> list[str]:
    """The headline curve as bars from chance up to 1, with the concept depth marked beneath."""
    layers = result.n_layers
    columns = layers * min(WIDEST_LAYER, MOST_COLUMNS // layers) or MOST_COLUMNS
    chance = min(0.99, result.metric_chance or 0)
    scores = np.nan_to_num(result.headline.array[np.arange(columns) * layers // columns])
    floor = min(chance, scores.min()) if result.verdict_type == "inverted" else chance
    steps = len(BLOCKS) - 1
    heights = np.rint((scores - floor) / (1 - floor) * HEIGHT * steps).astype(int)
    lines = [f"{capitalized(result.metric_words)} by layer (chance is {chance:.2f}):"]
    for row in reversed(range(HEIGHT)):
        label = {HEIGHT - 1: "1.00", 0: f"{floor:.2f}"}.get(row, "")
        bars = "".join(BLOCKS[each] for each in (heights - row * steps).clip(0, steps))
        lines.append(f"{label:>5} |{bars}".rstrip())
    every = 1 if columns >= 3 * layers else 5 * math.ceil(layers / columns)
    axis = ""
    for layer in range(0, layers, every):
        axis = axis.ljust(layer * columns // layers) + str(layer)
    lines.append(f"layer  {axis}")
    if point := result.concept_depth:
        shape = SHAPES.get(str(result.verdict_type), "")
        lines.append(f"{'':{7 + point.layer * columns // layers}}^ concept depth{shape}")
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
        notes.append(f"concept_depth is of {result.metric_words}, and the others of accuracy.")
    if result.meaningless:
        notes.append("A point is meaningless if guessing the commonest label reaches it.")
    return notes
