"""One `fit` inside someone else's program, which is silent and leaves the process as it was."""

import logging
import os
import shutil
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from cd_lightning.callbacks import SilentDepth
from cd_lightning.checkpointing import OccasionalCheckpoint
from cd_lightning.config.settings import WHOLE_PROMPT
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.experiments.trainer_defaults import (
    LIGHTNING_LOGGERS,
    STRAY_WARNINGS,
    TRAINER_DEFAULTS,
    ConvergenceBar,
)
from cd_lightning.module import LayerProbes
from cd_lightning.reporting.result import Result
from cd_lightning.runs.files import claim_version


def fit_quietly(
    probes: LayerProbes,
    data: HiddenStateDataModule,
    device: torch.device,
    root_dir: str | os.PathLike[str] | None,
    progress: bool,
) -> Result:
    """Runs `fit` on one device. Without a `root_dir`, only the cache is written."""
    is_plain = data.in_memory.table is not None and data.settings.span == WHOLE_PROMPT
    logger, depth = None, SilentDepth(shows_rows=progress and not is_plain)
    options = dict(TRAINER_DEFAULTS)
    callbacks: list[Callback] = [depth, ConvergenceBar()] if progress else [depth]
    if device.index is not None:
        options["devices"] = [device.index]
    if root_dir is not None:
        root = Path(root_dir).expanduser()
        version = claim_version(root / "lightning_logs")
        logger = TensorBoardLogger(root, version=version, default_hp_metric=False)
        callbacks.append(OccasionalCheckpoint())
    try:
        with _contained():
            Trainer(
                **options,
                accelerator=device.type,
                logger=logger or False,
                callbacks=callbacks,
                enable_progress_bar=progress,
                enable_checkpointing=logger is not None,
                plugins=[LightningEnvironment()],  # One process, also inside a cluster's job.
            ).fit(probes, datamodule=data)
    finally:
        if logger is not None and not Path(logger.log_dir, "checkpoints").exists():
            shutil.rmtree(logger.log_dir, ignore_errors=True)
    assert depth.result is not None
    return depth.result


@contextmanager
def _contained() -> Iterator[None]:
    """Undoes Lightning's answer to Ctrl-C, which is to ignore the next one and end the process."""
    levels = {logger: logger.level for logger in map(logging.getLogger, LIGHTNING_LOGGERS)}
    on_interrupt, variables = signal.getsignal(signal.SIGINT), dict(os.environ)
    try:
        for logger in levels:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            for message in STRAY_WARNINGS:
                warnings.filterwarnings("ignore", message=message)
            yield
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
        if threading.current_thread() is threading.main_thread() and on_interrupt is not None:
            signal.signal(signal.SIGINT, on_interrupt)
        if "WORLD_SIZE" in variables:  # Lightning removes it when it ends.
            os.environ["WORLD_SIZE"] = variables["WORLD_SIZE"]
