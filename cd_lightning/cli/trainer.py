"""The Trainer's subcommands: LightningCLI over the three classes."""

import re
import shutil
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_only
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from cd_lightning import checkpoints
from cd_lightning.base.errors import InputError
from cd_lightning.base.team import LOST
from cd_lightning.cli import cache
from cd_lightning.cli.quiet import QuietLibraries, set_up_logging
from cd_lightning.cli.saving import WholeCheckpoints, WholeConfig
from cd_lightning.data.split import check_seed
from cd_lightning.datamodule import DEFAULT_SEED, HiddenStateDataModule
from cd_lightning.module import LayerProbes
from cd_lightning.progress import ConvergenceBar
from cd_lightning.reporting.files import claim_version
from cd_lightning.trainer_checks import NO_SHARDING, check_trainer

TRAINER_DEFAULTS = {
    "devices": 1,
    "max_epochs": 1000,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}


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

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        super()._add_subcommands(parser, **kwargs)
        # Only for --help: `main` has handed it on by now.
        listed: Any = parser._subcommands_action
        listed.add_subcommand("cache", LightningArgumentParser(), help=cache.SUMMARY)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(_configs_first(args))
        name, self._resumes = self.config.subcommand, None
        if self.config[name].ckpt_path is not None:
            path, self._resumes = checkpoints.find_checkpoint(self.config[name].ckpt_path)
            self._parser(name).set_defaults(checkpoints.as_flags(self._resumes))
            self.config = parser.parse_args(_configs_first(args))
            self.config[name].ckpt_path = str(path)
            data = self.config[name].data
            if data.llm != self._resumes["llm"] and data.revision == self._resumes["revision"]:
                data.revision = None  # A copy of the model, which its fingerprint will confirm.
        config = self.config[name]
        check_seed("--seed_everything", config.seed_everything)
        # By name, since on most machines Lightning cannot even build these, and gives other advice.
        strategy = getattr(config.trainer.strategy, "class_path", config.trainer.strategy)
        if re.search("fsdp|deepspeed|modelparallel", str(strategy).lower()):
            raise InputError(f"This --trainer.strategy is refused: {NO_SHARDING}.")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self._get(self.config_init, "trainer")
        callbacks = config.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        bars = config.enable_progress_bar is not False and not config.barebones
        if bars and not any(isinstance(each, ProgressBar) for each in callbacks):
            callbacks = [*callbacks, ConvergenceBar()]
        try:
            trainer = super().instantiate_trainer(callbacks=callbacks, **kwargs)
        except (ValueError, ImportError) as error:
            raise InputError(f"Lightning refuses these --trainer flags: {error}") from error
        # Several ranks would draw their bars for loading the weights over each other.
        quiet = QuietLibraries(loading_bar=bars and trainer.num_devices == 1)
        trainer.callbacks.append(quiet)  # type: ignore[attr-defined]
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = WholeCheckpoints()
        return trainer

    def fit(self, **kwargs: Any) -> None:
        check_trainer(self.trainer, self.datamodule)  # Now, before there are ranks to start.
        if self._resumes is not None:
            checkpoints.check_resumable(self._resumes, self.model.settings)
            self.datamodule.resumes = self._resumes
        claimed = self._claim_folder()
        try:
            self.trainer.fit(**kwargs)
        finally:
            # The config is saved once the states are there. Until then the folder holds no result.
            if claimed is not None and not (claimed / "config.yaml").exists():
                shutil.rmtree(claimed, ignore_errors=True)

    def _claim_folder(self) -> Path | None:
        """Lightning numbers a run first and makes its folder later, so runs may collide."""
        if self._get(self.config, "trainer").logger not in (None, True) or _rank() != 0:
            return None
        root = self.trainer.default_root_dir
        version = claim_version(Path(root, "lightning_logs"))
        self.trainer.logger = TensorBoardLogger(root, version=version, default_hp_metric=False)
        return Path(self.trainer.logger.log_dir)


def run(args: list[str]) -> None:
    set_up_logging()
    try:
        ConceptDepthCLI(
            LayerProbes,
            HiddenStateDataModule,
            args=args,
            seed_everything_default=DEFAULT_SEED,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            save_config_callback=WholeConfig,
            parser_kwargs={
                "prog": "cd-lightning",
                "description": "Find the layer at which a language model grasps a concept.",
                "fit": {
                    "description": "Probe every layer of an LLM, and draw its curve.",
                    "usage": "cd-lightning fit [--config FILE] [--FLAG VALUE ...] [--help]",
                },
            },
        )
    except MisconfigurationException as error:
        raise InputError(str(error)) from error
    except ProcessRaisedException as error:  # ddp_spawn hands on only the text of a traceback.
        if ours := re.findall(r"^cd_lightning\.base\.errors\.\w+: (.*)", str(error), re.MULTILINE):
            raise InputError(ours[-1]) from error
        raise
    except ProcessExitedException as error:
        raise InputError(LOST) from error
    except RuntimeError as error:
        if re.search("Connection (closed|reset) by peer", str(error)):
            raise InputError(LOST) from error
        raise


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
