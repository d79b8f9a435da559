"""What our own Trainers get: defaults, a progress bar, and quiet libraries."""

import logging
import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm

TRAINER_DEFAULTS: dict[str, Any] = {
    "devices": 1,
    "max_epochs": 1000,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}
LIGHTNING_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")
STRAY_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)`",  # Lightning 2.6 uses a name that torch has deprecated.
    "The dirpath has changed from",  # A resumed run gets a new folder on purpose.
    "GPU available but not used",  # Only ever because the user asked for the CPU.
    r"Using `DistributedSampler` with the dataloaders",  # Ours have none, and repeat no row.
)


class ConvergenceBar(ProgressBar):
    """A progress bar that counts converged layers, since epochs of one batch say nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = tqdm(
            desc="Probes",
            bar_format="{desc}: iteration {n}{postfix} [{elapsed}]",
            initial=trainer.global_step,
            leave=False,
            disable=not self._enabled,
        )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        converged = int(trainer.callback_metrics.get("converged", 0))
        self._bar.set_postfix_str(f"{converged} at the optimum", refresh=False)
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
    for name in LIGHTNING_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    # This launcher kills all ranks when one has died, and says so only at the level INFO.
    logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script").setLevel("INFO")
    for message in STRAY_WARNINGS:
        warnings.filterwarnings("ignore", message=message)
    logging.getLogger("huggingface_hub.utils._http").addFilter(_is_not_about_tokens)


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


def rank() -> int:
    """This process's rank, from the environment: a Trainer does not know it before `fit`."""
    return int(getattr(rank_zero_only, "rank", 0))
