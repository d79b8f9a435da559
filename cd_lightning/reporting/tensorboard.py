"""What TensorBoard shows of a run."""

import math
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from cd_lightning.runs.record import RunRecord


def training_tag(layer: int) -> str:
    return f"training_objective/layer_{layer:02d}"


def write_curves(writer: Any, result: RunRecord, picture: Path) -> None:
    """Each metric with the layer as its step, the picture, and one chart of all training curves."""
    from matplotlib.image import imread

    for name, values in (*result.curves.items(), ("selectivity", result.selectivity or [])):
        for layer, value in enumerate(values):
            if value is not None:
                writer.add_scalar(f"by_layer/{name}", value, layer)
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
        f"points/{name}_{field}": getattr(point, field, math.nan)
        for field in ("layer", "depth", "accuracy")  # Layers first: TensorBoard shows five columns.
        for name, point in result.points.named()
    }
    return settings, points
