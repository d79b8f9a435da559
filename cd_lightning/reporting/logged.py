"""What a run sends to its loggers, and what TensorBoard shows besides."""

import math
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from cd_lightning.reporting.terminal import answer
from cd_lightning.runs.record import RunRecord


def training_tag(layer: int) -> str:
    return f"training_objective/layer_{layer:02d}"


def by_layer(result: RunRecord) -> list[dict[str, float]]:
    """Each layer's scores, to be logged with the layer as the step."""
    curves = {**result.curves, "selectivity": result.selectivity or [None] * result.n_layers}
    if causal := result.shown_effects:
        curves |= {name: getattr(causal, name) for name in ("effect", "flipped", "random_effect")}
    rows = ({name: each[n] for name, each in curves.items()} for n in range(result.n_layers))
    return [{f"by_layer/{k}": v for k, v in row.items() if v is not None} for row in rows]


def write_boards(writer: Any, result: RunRecord, picture: Path) -> None:
    """TensorBoard's extras: the picture, the answer, and one chart of all training curves."""
    from matplotlib.image import imread

    writer.add_text("concept_depth", "\n\n".join(answer(result)))
    writer.add_image("curve", imread(picture)[..., :3], dataformats="HWC")
    tags = [training_tag(layer) for layer in range(result.n_layers)]
    writer.add_custom_scalars({"Training": {"Objective of every layer": ["Multiline", tags]}})


def hparams(result: RunRecord) -> tuple[dict[str, Any], dict[str, float]]:
    """The settings and the points. A missing point is NaN, so that all runs have all columns."""
    settings = {
        each.name: value if each.type in (bool, int, float) else str(value)  # One type a column.
        for each, value in zip(fields(result.settings), astuple(result.settings), strict=True)
        if each.name != "classes"
    }
    points = {
        f"concept_depth/{field}": getattr(result.concept_depth, field, math.nan)
        for field in ("layer", "depth", "score")
    }
    points |= {
        f"points/{name}_{field}": getattr(point, field, math.nan)
        for field in ("layer", "depth", "accuracy")  # Layers first: TensorBoard shows five columns.
        for name, point in ([] if result.settings.is_regression else result.points.named())
    }
    points |= {f"rise/{end}": getattr(result.rise, end, math.nan) for end in ("start", "end")}
    points["beats_text/layer"] = getattr(result.statistics.beats_text, "layer", math.nan)
    points |= {f"causal/{name}": getattr(p, "layer", math.nan) for name, p in result.used_points()}
    points |= {f"points/{name}_is_meaningless": 1 for name in result.meaningless}
    return settings, points
