"""Runs `fit` or `trace` inside a user's program: silently, and leaving the process as it was."""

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

from cd_lightning.callbacks.checkpointing import OccasionalCheckpoint
from cd_lightning.callbacks.concept_depth import SilentDepth
from cd_lightning.callbacks.tracing import TraceWriter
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
from cd_lightning.reporting.trace_result import Trace
from cd_lightning.runs.files import claim_version
from cd_lightning.runs.traces import trace_folder


def fit_quietly(
    probes: LayerProbes,
    data: HiddenStateDataModule,
    device: torch.device,
    root_dir: str | os.PathLike[str] | None,
    progress: bool,
) -> Result:
    """Runs `fit` on one device. Without a `root_dir`, only the cache is written."""
    is_plain = data.in_memory.table is not None and data.settings.span == WHOLE_PROMPT
    is_plain = is_plain and not data.settings.reference_column
    logger = None
    depth = SilentDepth(shows_rows=progress and not is_plain)
    callbacks: list[Callback] = [depth]
    if root_dir is not None:
        root = Path(root_dir).expanduser()
        version = claim_version(root / "lightning_logs")
        logger = TensorBoardLogger(root, version=version, default_hp_metric=False)
        callbacks.append(OccasionalCheckpoint())
    try:
        _fit(probes, data, device, callbacks, progress, logger)
    finally:
        if logger is not None and not Path(logger.log_dir, "checkpoints").exists():
            shutil.rmtree(logger.log_dir, ignore_errors=True)
    assert depth.result is not None
    return depth.result


def trace_quietly(
    probes: LayerProbes,
    data: HiddenStateDataModule,
    device: torch.device,
    output: str | os.PathLike[str] | None,
    root_dir: str | os.PathLike[str] | None,
    progress: bool,
) -> Trace:
    """Runs `trace` on one device. Without `output` and `root_dir`, only the cache is written."""
    with trace_folder(output, root_dir) as folder:
        writer = TraceWriter(folder, shows_rows=progress, shows_result=False)
        _fit(probes, data, device, [writer], progress)
    assert writer.trace is not None
    return writer.trace


def _fit(
    probes: LayerProbes,
    data: HiddenStateDataModule,
    device: torch.device,
    callbacks: list[Callback],
    progress: bool,
    logger: TensorBoardLogger | None = None,
) -> None:
    options = dict(TRAINER_DEFAULTS)
    if device.index is not None:
        options["devices"] = [device.index]
    with _isolated_from_caller():
        Trainer(
            **options,
            accelerator=device.type,
            logger=logger or False,
            callbacks=[*callbacks, ConvergenceBar()] if progress else callbacks,
            enable_progress_bar=progress,
            enable_checkpointing=logger is not None,
            plugins=[LightningEnvironment()],  # One process, also inside a cluster's job.
        ).fit(probes, datamodule=data)


@contextmanager
def _isolated_from_caller() -> Iterator[None]:
    """Silences Lightning, and undoes what it does to the process.

    On Ctrl-C, Lightning ignores further interrupts and exits. Here KeyboardInterrupt is raised.
    """
    levels = {logger: logger.level for logger in map(logging.getLogger, LIGHTNING_LOGGERS)}
    on_interrupt = signal.getsignal(signal.SIGINT)
    variables = dict(os.environ)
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
