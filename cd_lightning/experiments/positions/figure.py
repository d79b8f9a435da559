"""positions.png: the probes' scores by position and layer, beside each position's baseline."""

import numpy as np
from matplotlib.colors import Normalize

from cd_lightning.base import style
from cd_lightning.config.wording import capitalized
from cd_lightning.experiments.positions.record import AlongSpan, span_in_words
from cd_lightning.runs.figure import draw_cells, layer_axis
from cd_lightning.runs.record import RunRecord

ROW_HEIGHT = 0.2  # Inches.
MOST_LABELS = 25
LEAST_RANGE = 0.3  # Of the colours, so that noise around chance stays pale.


def positions_picture(part: AlongSpan, run: RunRecord, name: str, title: str) -> style.Picture:
    positions = part.positions
    scores = np.array([each.score for each in positions], dtype=float)
    baselines = np.array([[each.baseline] for each in positions], dtype=float)
    chance = min(0.9, run.metric_chance or 0)
    top = np.nanmax(np.append(scores, baselines), initial=min(1, chance + LEAST_RANGE))
    scale = Normalize(chance, top)

    def ink(score: float) -> str:
        return "white" if scale(score) > 0.6 else "black"

    height = 1.1 + ROW_HEIGHT * np.clip(len(positions), 5, MOST_LABELS)
    figure = style.NotebookFigure(figsize=(style.WIDTH, height), layout="constrained")
    figure.suptitle(style.folded(title, style.PAGE_LETTERS), fontsize=8)
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(1, 11))
    draw_cells(left, baselines, "Greens", scale)
    mesh = draw_cells(right, scores, "Greens", scale)
    for at, position in enumerate(positions):
        layers = position.layers_above_baseline
        colours = [ink(scores[at, layer]) for layer in layers]
        right.scatter(layers, [at] * len(layers), s=4, c=colours, linewidths=0)
    labelled = range(len(positions))[:: -(-len(positions) // MOST_LABELS)]
    for at in labelled:
        score = baselines[at, 0]
        look = {"ha": "center", "va": "center", "size": style.SMALLEST}
        left.text(0, at, f"{score:z.2f}", color=ink(score), **look)
    left.set_yticks(labelled, [f"{at + 1} ({positions[at].median_token})" for at in labelled])
    left.set_ylabel("Position (median token)")
    left.set_xticks([])
    left.set_title("Baseline")
    right.tick_params(left=False)
    right.set_title(f"Probes along {span_in_words(run)}. A dot: significantly above the baseline")
    layer_axis(right, run.n_layers)
    words = capitalized(run.metric_words)
    figure.colorbar(mesh, ax=right, label=words, extend="min", fraction=0.04)
    caption = (
        f"{words} of probes on single tokens along {span_in_words(run)}, by position and layer. "
        "The baseline sees the bag of words and the length up to that token. A dot marks a layer "
        "that is significantly above it, corrected for all positions and layers."
    )
    return style.Picture(name, caption, figure)
