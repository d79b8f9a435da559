"""config.yaml and the checkpoints, written whole or not at all, so that a run can stop at once."""

import io
import signal
import threading
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from cd_lightning.base.files import write_whole
from cd_lightning.cli.process import terminate_ranks
from cd_lightning.runs.files import CONFIG


class SaveConfig(Callback):
    """Writes config.yaml into the run's folder: in `fit`, once the states are there."""

    def __init__(self, text: str) -> None:
        self._text = text

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = Path(trainer.log_dir or trainer.default_root_dir)  # A broadcast: all ranks ask.
        if trainer.is_global_zero:
            write_whole(folder / CONFIG, self._text.encode(), durable=True)

    on_test_start = on_predict_start = on_train_start


class WholeCheckpoints(TorchCheckpointIO):
    """Saves by renaming, where Lightning would copy from a temporary folder on another disk."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_whole(Path(path), content.getvalue())


class StopAtOnce(Callback):
    """Takes SIGTERM back from Lightning, which would put it off, and then exit with status 0."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, terminate_ranks)  # Lightning restores the earlier one.

    on_test_start = on_predict_start = on_fit_start
