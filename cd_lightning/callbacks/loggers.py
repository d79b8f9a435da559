"""What a run sends to its loggers, and the logger that gives a run a folder of its own."""

import math
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from cd_lightning.runs.conclusion import conclusion
from cd_lightning.runs.files import new_folder
from cd_lightning.runs.record import RunRecord


class FolderLogger(Logger):
    """Logs nothing. As the first logger, it decides where Lightning puts files and checkpoints."""

    name = version = ""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = str(folder)

    @property
    def save_dir(self) -> str:
        return self._folder

    def log_metrics(self, *_: Any, **__: Any) -> None:
        pass

    log_hyperparams = log_metrics


def give_folder(trainer: Trainer) -> Path | None:
    """Gives the run a new folder and returns it, unless its logger has one of its own."""
    root = Path(trainer.default_root_dir)
    first = trainer.logger
    if isinstance(first, FolderLogger):
        return None
    if isinstance(first, TensorBoardLogger | CSVLogger):
        shared = (root, Path(), Path(first.save_dir))
        if Path(first.log_dir).resolve() not in map(Path.resolve, shared):
            return None
    folder = new_folder(root / "lightning_logs")
    trainer.loggers = [FolderLogger(folder), *trainer.loggers]
    return folder


def log_run(logger: Logger, result: RunRecord, picture: Path) -> None:
    """Logs every curve with the layer as its step, and the settings with the points."""
    settings, points = _hparams(result)
    curves = result.shown_curves
    for layer in range(result.n_layers):
        scores = {f"by_layer/{name}": curve.values[layer] for name, curve in curves.items()}
        logger.log_metrics({k: v for k, v in scores.items() if v is not None}, step=layer)
    if isinstance(logger, TensorBoardLogger):
        _write_boards(logger.experiment, result, picture)
        # The logger has saved this empty by now, and saves it again only if it is gone.
        Path(logger.log_dir, logger.NAME_HPARAMS_FILE).unlink(missing_ok=True)
        logger.log_hyperparams(settings, points)
    else:
        logger.log_hyperparams(settings)
        logger.log_metrics({k: v for k, v in points.items() if not math.isnan(v)}, step=0)
    logger.finalize("success")  # Lightning has done so already, before this hook.


def training_tag(layer: int) -> str:
    return f"training_objective/layer_{layer:02d}"


def _write_boards(writer: Any, result: RunRecord, picture: Path) -> None:
    """Writes the figure, the headline and one chart of all training curves to TensorBoard."""
    from matplotlib.image import imread

    writer.add_text("concept_depth", conclusion(result))
    writer.add_image("curve", imread(picture)[..., :3], dataformats="HWC")
    tags = [training_tag(layer) for layer in range(result.n_layers)]
    writer.add_custom_scalars({"Training": {"Objective of every layer": ["Multiline", tags]}})


def _hparams(result: RunRecord) -> tuple[dict[str, Any], dict[str, float]]:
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
    points["beats_text/layer"] = getattr(result.beats["text"], "layer", math.nan)
    for key, part in result.parts.items():
        points |= {
            f"{key}/{name}": getattr(p, "layer", math.nan) for name, p in part.points().items()
        }
    points |= {f"points/{name}_is_meaningless": 1 for name in result.meaningless}
    return settings, points
