"""The command line: LightningCLI over the three classes."""

import logging
import sys
import warnings
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import transformers
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from cd_lightning.base.errors import InputError
from cd_lightning.checkpoints import find_checkpoint
from cd_lightning.data.split import check_seed
from cd_lightning.datamodule import DEFAULT_SEED, HiddenStateDataModule
from cd_lightning.module import LayerProbes
from cd_lightning.progress import ConvergenceBar
from cd_lightning.reporting.files import claim_version

TRAINER_DEFAULTS = {
    "devices": 1,
    "max_epochs": 1000,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}
_STRAY_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)`",  # Lightning 2.6 uses a name that torch has deprecated.
    "The dirpath has changed from",  # A resumed run gets a new folder on purpose.
    "GPU available but not used",  # Only ever because the user asked for the CPU.
)


class ConceptDepthCLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"fit": LightningCLI.subcommands()["fit"]}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """As Lightning does, but with our flags ahead of the Trainer's forty in --help."""
        parser.add_lightning_class_args(HiddenStateDataModule, "data")
        parser.add_lightning_class_args(LayerProbes, "model")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(_configs_first(args))
        config = self.config[self.config.subcommand]
        if config.ckpt_path is not None:
            config.ckpt_path = str(find_checkpoint(config.ckpt_path))
        check_seed("--seed_everything", config.seed_everything)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self._get(self.config_init, "trainer")
        callbacks = config.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        if config.enable_progress_bar is False:
            transformers.logging.disable_progress_bar()
        elif not config.barebones and not any(isinstance(each, ProgressBar) for each in callbacks):
            callbacks = [*callbacks, ConvergenceBar()]
        try:
            return super().instantiate_trainer(callbacks=callbacks, **kwargs)
        except (ValueError, ImportError) as error:
            raise InputError(f"Lightning refuses these --trainer flags: {error}") from error

    def fit(self, **kwargs: Any) -> None:
        claimed = self._claim_folder()
        try:
            self.trainer.fit(**kwargs)
        finally:
            if claimed is not None:
                with suppress(OSError):
                    claimed.rmdir()  # Only if the run was refused, and left it empty.

    def _claim_folder(self) -> Path | None:
        """Lightning numbers a run before extraction and makes its folder after, so runs collide."""
        if self._get(self.config, "trainer").logger not in (None, True) or _rank() != 0:
            return None
        root = self.trainer.default_root_dir
        version = claim_version(Path(root, "lightning_logs"))
        self.trainer.logger = TensorBoardLogger(root, version=version, default_hp_metric=False)
        return Path(self.trainer.logger.log_dir)


def main(args: list[str] | None = None) -> None:
    _set_up_logging()
    try:
        ConceptDepthCLI(
            LayerProbes,
            HiddenStateDataModule,
            args=sys.argv[1:] if args is None else args,
            seed_everything_default=DEFAULT_SEED,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            save_config_kwargs={"overwrite": True},
            parser_kwargs={
                "prog": "cd-lightning",
                "description": "Find the layer at which a language model grasps a concept.",
                "fit": {
                    "description": "Probe every layer of an LLM, and draw its curve.",
                    "usage": "cd-lightning fit [--config FILE] [--FLAG VALUE ...] [--help]",
                },
            },
        )
    except (InputError, MisconfigurationException) as error:
        sys.exit(f"error: {error}")


def _rank() -> int:
    """From the environment, since the Trainer does not know it before `fit`."""
    return int(getattr(rank_zero_only, "rank", 0))


def _configs_first(args: list[str]) -> list[str]:
    """Moves the subcommand's configs ahead of its flags, which would otherwise lose to them."""
    if not args or args[0] not in ConceptDepthCLI.subcommands():
        return args
    configs, flags = [], []
    rest = iter(args[1:])
    for arg in rest:
        if arg in ("-c", "--config"):
            configs += [arg, *islice(rest, 1)]
        elif arg.startswith(("-c=", "--config=")):
            configs.append(arg)
        else:
            flags.append(arg)
    return [args[0], *configs, *flags]


def _set_up_logging() -> None:
    """Our messages, and of the libraries' only the warnings that a user can act on."""
    ours = logging.getLogger("cd_lightning")
    ours.setLevel(logging.INFO)
    ours.handlers = [logging.StreamHandler()]
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _STRAY_WARNINGS:
        warnings.filterwarnings("ignore", message=message)
    logging.getLogger("huggingface_hub.utils._http").addFilter(_is_not_about_tokens)


def _is_not_about_tokens(record: logging.LogRecord) -> bool:
    """The Hub urges a token on every anonymous user, who needs none for an open model."""
    return "unauthenticated requests" not in record.getMessage()
