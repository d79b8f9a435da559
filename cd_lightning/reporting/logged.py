"""What a run sends to its loggers, and the extras that only TensorBoard shows."""

import math
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from cd_lightning.reporting.terminal import conclusion
from cd_lightning.runs.record import RunRecord


def training_tag(layer: int) -> str:
    return f"training_objective/layer_{layer:02d}"


def by_layer(result: RunRecord) -> list[dict[str, float]]:
    """Each layer's scores, to be logged with the layer as the step."""
    rows: list[dict[str, float]] = [{} for _ in range(result.n_layers)]
    for name, curve in result.shown_curves.items():
        for row, value in zip(rows, curve.values, strict=True):
            if value is not None:
                row[f"by_layer/{name}"] = value
    return rows


def write_boards(writer: Any, result: RunRecord, picture: Path) -> None:
    """Writes the figure, the headline and one chart of all training curves to TensorBoard."""
    from matplotlib.image import imread

    writer.add_text("concept_depth", "\n\n".join(conclusion(result)))
    writer.add_image("curve", imread(picture)[..., :3], dataformats="HWC")
    tags = [training_tag(layer) for layer in range(result.n_layers)]
    writer.add_custom_scalars({"Training": {"Objective of every layer": ["Multiline", tags]}})


def hparams(result: RunRecord) -> tuple[dict[str, Any], dict[str, float]]:
    """A run's settings and points, for TensorBoard's table of hyperparameters.

    A missing point is NaN, so that all runs have all columns.
    """
    # Optional and mixed settings become text, since a column must keep one type across runs.
    settings = {
        setting.name: value if setting.type in (bool, int, float) else str(value)
        for setting, value in zip(fields(result.settings), astuple(result.settings), strict=True)
        if setting.name != "classes"
    }
    points = {
        f"concept_depth/{field}": getattr(result.concept_depth, field, math.nan)
        for field in ("layer", "depth", "score")
    }
    points |= {
        f"points/{name}_{field}": getattr(getattr(result.points, name), field, math.nan)
        for field in ("layer", "depth", "accuracy")  # Layers first: TensorBoard shows five columns.
        for name in result.task.point_names(tested=True)
    }
    points |= {f"rise/{end}": getattr(result.rise, end, math.nan) for end in ("start", "end")}
    points["beats_text/layer"] = getattr(result.significance.beats_text, "layer", math.nan)
    points |= {f"causal/{name}": getattr(p, "layer", math.nan) for name, p in result.used_points()}
    points |= {f"points/{name}_is_meaningless": 1 for name in result.meaningless}
    return settings, points
