"""Refuses the Trainer's settings that would change the objective, or leave rows out."""

import os

from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import counted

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
