"""Gives a run a folder of its own, where its Trainer has no logger that would."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from cd_lightning.runs.files import claim_version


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
    logs = root / "lightning_logs"
    folder = logs / f"version_{claim_version(logs)}"
    trainer.loggers = [FolderLogger(folder), *trainer.loggers]
    return folder
