"""The figure of one text's token scores: a row for each token, and a column for each layer."""

import math
from collections.abc import Mapping
from typing import Any

from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from cd_lightning.base import style
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import shown
from cd_lightning.experiments.predict.in_python import probes_of, token_table
from cd_lightning.experiments.predict.tokens import colour_reach, score_caveat
from cd_lightning.runs.figure import draw_cells, layer_axis
from cd_lightning.runs.result import Result

MOST_LABELS = 64  # Past so many tokens, neighbours share a label.
LABEL_HEIGHT = 0.125  # Inches.
LABEL_LETTERS = 36


def token_map(result: Result, text: Any, options: dict[str, Any]) -> Figure:
    if isinstance(text, list | tuple) and not all(isinstance(each, Mapping) for each in text):
        raise InputError("plot_tokens draws one text. Pass it alone, and not in a list.")
    row = text if isinstance(text, Mapping) else None
    rows = {name: [value] for name, value in row.items()} if row else [text]
    table = token_table(result, rows, None, options)
    scores = table["score"].to_numpy().reshape(-1, result.n_layers)
    tokens = table["token"].tolist()[:: result.n_layers]
    trained = probes_of(result).trained
    _, positive = trained.classes_with_positive(options.get("positive_label"))

    step = math.ceil(len(tokens) / MOST_LABELS)
    groups = [range(len(tokens))[first : first + step] for first in range(0, len(tokens), step)]
    labels = ["".join(tokens[at] for at in group).strip(" ") for group in groups]
    reach = colour_reach(scores[:, result.predict_layer or 0])
    with style.house_style():
        size = (style.WIDTH, 1.2 + LABEL_HEIGHT * max(8, len(labels)))
        figure = style.NotebookFigure(figsize=size, layout="constrained")
        axes = figure.subplots()
        mesh = draw_cells(axes, scores, style.DIVERGING, Normalize(-reach, reach))
        middles = [(group[0] + group[-1]) / 2 for group in groups]
        axes.set_yticks(middles, [shown(label, LABEL_LETTERS) for label in labels])
        layer_axis(axes, result.n_layers)
        axes.set_title(style.folded(result.title, 80))
        legend = f'Logit of "{shown(positive, 24)}"'
        figure.colorbar(mesh, ax=axes, label=legend, extend="both", fraction=0.03, aspect=30)
        style.add_footer(figure, score_caveat(trained))
    return figure
