"""What our Trainers get and what they may not have: defaults, a bar, quiet libraries, refusals."""

import logging
import os
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only

from cd_lightning.callbacks.checkpointing import OccasionalCheckpoint
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import counted
from cd_lightning.runs.files import claim_version
from cd_lightning.runs.terminal import iteration_bar

TRAINER_DEFAULTS: dict[str, Any] = {
    "devices": 1,
    "max_epochs": 1000,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}
Value = TypeVar("Value")
LIGHTNING_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")
STRAY_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)`",  # Lightning 2.6 uses a name that torch has deprecated.
    "The dirpath has changed from",  # A resumed run gets a new folder on purpose.
    "GPU available but not used",  # Only ever because the user asked for the CPU.
    r"Using `DistributedSampler` with the dataloaders",  # Ours have none, and repeat no row.
)


class ConvergenceBar(ProgressBar):
    """A progress bar that counts converged layers, since epochs of one batch say nothing."""

    _enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = iteration_bar(self._enabled, trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        converged = int(trainer.callback_metrics.get("converged", 0))
        self._bar.set_postfix_str(f"{converged} layers converged", refresh=False)
        self._bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()


def set_up_logging() -> None:
    """Shows our messages, and of the libraries' only the warnings that a user can act on."""
    ours = logging.getLogger("cd_lightning")
    ours.setLevel(logging.INFO)
    ours.handlers = [logging.StreamHandler()]
    _silence_lightning()
    # This launcher kills all ranks when one has died, and says so only at the level INFO.
    logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script").setLevel("INFO")
    logging.getLogger("huggingface_hub.utils._http").addFilter(_is_not_about_tokens)


def _silence_lightning() -> None:
    for name in LIGHTNING_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in STRAY_WARNINGS:
        warnings.filterwarnings("ignore", message=message)


class QuietLibraries(Callback):
    """Sets up logging when it is made or unpickled: under ddp_spawn, before any hook runs."""

    def __init__(self, loading_bar: bool) -> None:
        self._loading_bar = loading_bar
        set_up_logging()
        if not loading_bar:
            import transformers

            transformers.logging.disable_progress_bar()

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return QuietLibraries, (self._loading_bar,)


def _is_not_about_tokens(record: logging.LogRecord) -> bool:
    """The Hub urges a token on every anonymous user, who needs none for an open model."""
    return "unauthenticated requests" not in record.getMessage()


def on_ranks(trainer: Trainer, work: Callable[[Trainer], Value]) -> Value:
    """Starts a Trainer's ranks without a `fit`, and runs `work` on each. Gives this rank's result.

    Where the ranks are spawned, it gives that of rank 0, and `work` must have a pickle.
    """
    launcher = trainer.strategy.launcher
    if launcher is None:
        return work(trainer)
    result: Value = launcher.launch(_as_rank, trainer, work)
    return result


def _as_rank(trainer: Trainer, work: Callable[[Trainer], Value]) -> Value:
    trainer.strategy.setup_environment()
    return work(trainer)


def rank() -> int:
    """This process's rank, from the environment: a Trainer does not know it before `fit`."""
    return int(getattr(rank_zero_only, "rank", 0))


_FEWER_ROWS = "every iteration needs all training rows. Use --data.limit for a smaller run"
_ALL_ROWS = "all rows are one batch. Use --data.limit for a smaller run"
NO_SHARDING = (
    "it would shard the probes, which are small, and not the LLM. Spread a large LLM with "
    "--data.device_map auto, or divide the rows with --trainer.strategy ddp"
)
_NO_CLIPPING = "training follows the exact gradient. Use --model.l2 to keep the weights small"


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    refusals = [
        ("fast_dev_run", getattr(trainer, "fast_dev_run", False), _FEWER_ROWS),
        ("overfit_batches", getattr(trainer, "overfit_batches", 0), _FEWER_ROWS),
        ("limit_train_batches", _is_limited(trainer.limit_train_batches), _FEWER_ROWS),
        ("limit_test_batches", _is_limited(trainer.limit_test_batches), _ALL_ROWS),
        ("limit_predict_batches", _is_limited(trainer.limit_predict_batches), _ALL_ROWS),
        ("gradient_clip_val", trainer.gradient_clip_val, _NO_CLIPPING),
        (
            "accumulate_grad_batches",
            trainer.accumulate_grad_batches != 1,
            "every iteration already sums over all training rows. Leave it out",
        ),
        (
            "precision",
            trainer.precision not in ("32-true", "64-true"),
            "16 bits cannot reach the optimum. Use --data.dtype for the LLM's precision",
        ),
        (
            "strategy",
            not isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
            or isinstance(strategy, DeepSpeedStrategy),
            NO_SHARDING,
        ),
        (
            "callbacks",
            any(
                isinstance(callback, StochasticWeightAveraging | WeightAveraging)
                for callback in trainer.callbacks  # type: ignore[attr-defined]
            ),
            "averaged weights are not the optimum. Leave out the averaging callback",
        ),
        ("max_epochs", trainer.max_epochs == 0, "untrained probes have no curve. Raise it"),
    ]
    for flag, applies, reason in refusals:
        if applies:
            raise InputError(f"This --trainer.{flag} is refused: {reason}.")
    _check_slurm(trainer)


def check_device_map(trainer: Trainer, data: DataSettings) -> None:
    if data.device_map is not None and trainer.num_devices > 1:
        raise InputError(
            "This --trainer.devices is refused: --data.device_map spreads one LLM over all of a "
            "machine's GPUs, so a machine has room for one rank. Pass --trainer.devices 1."
        )


def _is_limited(batches: int | float) -> bool:
    """Lightning reads an int as a count of batches, and a float as a share of them."""
    return isinstance(batches, int) or batches != 1.0


def _check_slurm(trainer: Trainer) -> None:
    """In a SLURM job, Lightning starts no ranks: it takes the job's tasks, however many."""
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    devices, nodes = trainer.num_devices, trainer.num_nodes
    if isinstance(cluster, SLURMEnvironment) and "SLURM_NTASKS" in os.environ:
        job_tasks = cluster.world_size()
        job_nodes = int(os.environ.get("SLURM_NNODES", nodes))
        if job_tasks != devices * nodes or job_nodes != nodes:
            raise InputError(
                f"The Trainer asks for {counted(devices * nodes, 'rank')}, but this SLURM job has "
                f"{counted(job_tasks, 'task')} on {counted(job_nodes, 'node')}. "
                f"Ask for --nodes={nodes} "
                f"--ntasks-per-node={devices}, and start the command with srun. Or have one task "
                "start the ranks, with --trainer.plugins LightningEnvironment."
            )


def fit_in_program(
    probes: LightningModule,
    data: LightningDataModule,
    callbacks: list[Callback],
    device: torch.device,
    root_dir: str | os.PathLike[str] | None,
    progress: bool,
) -> None:
    """Runs `fit` on one device inside a user's program, and leaves the process as it was.

    Without a `root_dir`, only the cache is written.
    """
    options = dict(TRAINER_DEFAULTS)
    if device.index is not None:
        options["devices"] = [device.index]
    if progress:
        callbacks = [*callbacks, ConvergenceBar()]
    logger = None
    if root_dir is not None:
        root = Path(root_dir).expanduser()
        version = claim_version(root / "lightning_logs")
        logger = TensorBoardLogger(root, version=version, default_hp_metric=False)
        callbacks = [*callbacks, OccasionalCheckpoint()]
    try:
        with _isolated_from_caller():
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


@contextmanager
def _isolated_from_caller() -> Iterator[None]:
    """Silences Lightning, and undoes what it does to the process.

    On Ctrl-C, Lightning ignores further interrupts and exits. Here KeyboardInterrupt is raised.
    """
    levels = {logger: logger.level for logger in map(logging.getLogger, LIGHTNING_LOGGERS)}
    on_interrupt = signal.getsignal(signal.SIGINT)
    variables = dict(os.environ)
    try:
        with warnings.catch_warnings():
            _silence_lightning()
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
