"""Writes config.yaml and checkpoints atomically, so that SIGTERM can stop a run at once."""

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
    """Writes config.yaml into the run's folder. In `fit`, it does so after the extraction."""

    def __init__(self, text: str) -> None:
        self._text = text

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # `log_dir` is a broadcast, so every rank must read it.
        folder = Path(trainer.log_dir or trainer.default_root_dir)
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
    """Handles SIGTERM at once. Lightning's handler would delay it, and exit with status 0."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            # Lightning restores the previous handler when the run ends.
            signal.signal(signal.SIGTERM, terminate_ranks)

    on_test_start = on_predict_start = on_fit_start
