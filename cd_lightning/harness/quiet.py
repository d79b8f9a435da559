"""Our messages, and of the libraries' only the warnings that a user can act on."""

import logging
import warnings

from lightning.pytorch import Callback

LIGHTNING_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")
STRAY_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)`",  # Lightning 2.6 uses a name that torch has deprecated.
    "The dirpath has changed from",  # A resumed run gets a new folder on purpose.
    "GPU available but not used",  # Only ever because the user asked for the CPU.
    r"Using `DistributedSampler` with the dataloaders",  # Ours have none, and repeat no row.
)


def set_up_logging() -> None:
    ours = logging.getLogger("cd_lightning")
    ours.setLevel(logging.INFO)
    ours.handlers = [logging.StreamHandler()]
    for name in LIGHTNING_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    # It kills all ranks when one has died, and says so only at this level.
    logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script").setLevel("INFO")
    for message in STRAY_WARNINGS:
        warnings.filterwarnings("ignore", message=message)
    logging.getLogger("huggingface_hub.utils._http").addFilter(_is_not_about_tokens)


class QuietLibraries(Callback):
    """Takes effect when it is made or unpickled: under ddp_spawn, that is before any hook runs."""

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
