"""The LightningCLI behind `fit`, `test`, `predict`, `trace` and the cells of a sweep."""

import argparse
import io
import json
import re
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from cd_lightning.base.files import write_whole
from cd_lightning.callbacks.checkpointing import OccasionalCheckpoint
from cd_lightning.callbacks.loggers import give_folder
from cd_lightning.cli.arguments import CONFIG_FLAGS, about, find_config
from cd_lightning.cli.help import answer_help
from cd_lightning.cli.process import terminate_ranks
from cd_lightning.config import VERSION, checks
from cd_lightning.config.errors import InputError, LostRankError
from cd_lightning.config.fields import Tag, differences, values
from cd_lightning.config.settings import DEFAULT_SEED
from cd_lightning.config.wording import shown
from cd_lightning.datamodule import LOADER_OPTIONS, HiddenStateDataModule
from cd_lightning.module import LayerProbes
from cd_lightning.runs.checkpoints import find_checkpoint
from cd_lightning.runs.files import CONFIG, claim_version
from cd_lightning.runs.migrations import implied_flags
from cd_lightning.tasks import task_for
from cd_lightning.trainer import (
    NO_SHARDING,
    TRAINER_DEFAULTS,
    ConvergenceBar,
    QuietLibraries,
    check_device_map,
    check_trainer,
    rank,
    set_up_logging,
)


class WordedParser(LightningArgumentParser):
    """Refuses a value with its flag's help, where jsonargparse would list Python's types."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        pattern = (
            r'Parser key "(data\.\w+|layer|window|false_positive_rate)":.*(?:Given|Got) value: (.*)'
        )
        if found := re.search(pattern, message, re.DOTALL):
            flag, value = found.groups()
            choices = re.search(r"Literal\[(.*?)\]", message)
            helps = (each.help for each in self._actions if each.dest == flag)
            cure = f"Its choices are {choices[1]}." if choices else next(helps, "")
            message = f'--{flag} cannot be "{shown(value)}". {cure}'
        super().error(message, ex)


class ConceptDepthCLI(LightningCLI):
    """Parses one command's flags, and makes its `trainer`, `model` and `datamodule`."""

    def __init__(self, command: str, args: list[str], exit_on_error: bool = True) -> None:
        self._command = command
        set_up_logging()
        super().__init__(
            LayerProbes,
            HiddenStateDataModule,
            args=args,
            run=False,
            seed_everything_default=DEFAULT_SEED,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            save_config_callback=None,
            parser_class=WordedParser,
            parser_kwargs={
                **about(command),
                "exit_on_error": exit_on_error,
                "dump_header": [f"cd_lightning=={VERSION}"],
            },
        )
        check_trainer(self.trainer)  # Fail early, before any other rank is started.
        check_device_map(self.trainer, self.datamodule.settings)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Adds the flags as Lightning does, but lists ours before the Trainer's in --help."""
        self.add_own_arguments(parser)
        parser.add_class_arguments(
            HiddenStateDataModule,
            "data",
            skip=set(LOADER_OPTIONS),
            fail_untyped=False,
            sub_configs=True,
        )
        parser.add_lightning_class_args(LayerProbes, "model")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})

    def add_own_arguments(self, parser: LightningArgumentParser) -> None:
        """Adds the command's flags that belong to none of the three classes."""
        parser.add_argument(
            "--ckpt_path", type=str | None, help="A run's folder, or one of its checkpoints."
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        answer_help(self._command, parser, args)
        args = _configs_first(args, self._command)
        self.config = parser.parse_args(args)
        if self.config.get("ckpt_path") is not None:
            self._inherit_from_checkpoint(parser, args)
        elif self._command in ("test", "predict"):
            raise InputError(
                f"`{self._command}` needs trained probes. Pass a run's folder as --ckpt_path."
            )
        checks.seed("--seed_everything", self.config.seed_everything)
        # The strategy is checked by its name: on most machines, Lightning would fail to build
        # it, and give misleading advice.
        strategy = getattr(self.config.trainer.strategy, "class_path", self.config.trainer.strategy)
        if re.search("fsdp|deepspeed|modelparallel", str(strategy).lower()):
            raise InputError(f"This --trainer.strategy is refused: {NO_SHARDING}.")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init.trainer
        callbacks = config.callbacks or []
        if not isinstance(callbacks, list):
            callbacks = [callbacks]
        bars = config.enable_progress_bar is not False and not config.barebones
        if bars and not any(isinstance(each, ProgressBar) for each in callbacks):
            callbacks = [*callbacks, ConvergenceBar()]
        saves = config.enable_checkpointing is not False and not config.barebones
        if saves and not any(isinstance(each, Checkpoint) for each in callbacks):
            callbacks = [*callbacks, OccasionalCheckpoint()]
        try:
            trainer = super().instantiate_trainer(callbacks=callbacks, **kwargs)
        except (ValueError, ImportError) as error:
            raise InputError(f"Lightning refuses these --trainer flags: {error}") from error
        # Several ranks would draw their bars for loading the weights over each other.
        quiet = QuietLibraries(loading_bar=bars and trainer.num_devices == 1)
        trainer.callbacks += [quiet, StopAtOnce(), SaveConfig(self.config_text())]  # type: ignore[attr-defined]
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = WholeCheckpoints()
        return trainer

    def config_text(self) -> str:
        """All parsed flags, as the run's config.yaml will have them."""
        return str(self.parser.dump(self.config, skip_none=False))

    def fit(self) -> None:
        """Trains the probes, or goes on from --ckpt_path."""
        with worded_errors():
            self.trainer.fit(
                self.model, datamodule=self.datamodule, ckpt_path=self.config.ckpt_path
            )

    def trained_probes(self) -> LayerProbes:
        """Loads the probes of --ckpt_path, and refuses flags that could only affect training."""
        probes = LayerProbes.from_run(self.config.ckpt_path)
        asked = task_for(probes.trained.settings).with_defaults(self.model.settings)
        fixed_by_training = values(asked, Tag.PROBES, but=Tag.PORTABLE)
        if asked.class_weight == "auto":  # As in a run's config.yaml. The run has resolved it.
            del fixed_by_training["class_weight"]
        if changed := differences(fixed_by_training, vars(probes.trained.settings)):
            raise InputError(f"--model.{changed[0]} belongs to `fit`: these probes are trained.")
        probes.settings = self.model.settings
        return probes

    @contextmanager
    def new_folder(self, kept_if: str) -> Iterator[None]:
        """Claims the run's folder, and removes it again unless the file `kept_if` is written there.

        Lightning numbers a run first and makes its folder later, so runs could collide.
        """
        folder = None
        root = self.trainer.default_root_dir
        if self.config.trainer.logger in (None, True) and rank() == 0:
            version = claim_version(Path(root, "lightning_logs"))
            self.trainer.logger = TensorBoardLogger(root, version=version, default_hp_metric=False)
            folder = Path(self.trainer.logger.log_dir)
        elif rank() == 0:
            folder = give_folder(self.trainer)
        try:
            yield
        finally:
            if folder is not None and not (folder / kept_if).exists():
                shutil.rmtree(folder, ignore_errors=True)

    def _inherit_from_checkpoint(self, parser: LightningArgumentParser, args: list[str]) -> None:
        """Parses again, with the checkpoint's settings as the defaults."""
        path, trained = find_checkpoint(self.config.ckpt_path)
        parser.set_defaults({"data.dataset": ""})
        data = parser.parse_args(args).data
        flags = trained.flags_for(data.dataset or None, data.subset)
        if self._command == "predict":
            if not data.dataset:
                raise InputError("`predict` needs rows. Pass their file as --data.dataset.")
            flags = trained.flags_to_predict(data.dataset, data.subset)
        model = values(trained.settings, Tag.PROBES)
        parser.set_defaults(
            {f"data.{flag}": value for flag, value in flags.items()},
            **{f"model.{flag}": value for flag, value in model.items() if flag != "optimizer"},
        )
        self.config = parser.parse_args(args)
        self.config.ckpt_path = str(path)
        data = self.config.data
        if data.llm != flags["llm"] and data.revision == flags["revision"]:
            # Another --data.llm is taken for a copy of the model. Its fingerprint is checked later.
            data.revision = None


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


def _configs_first(args: list[str], command: str) -> list[str]:
    """Moves each `--config` ahead of the other flags, so that flags override configs."""
    parser = argparse.ArgumentParser("cd-lightning", add_help=False, allow_abbrev=False)
    parser.add_argument(*CONFIG_FLAGS, action="append", default=[])
    given, flags = parser.parse_known_args(args)
    configs = []
    for config in map(find_config, given.config):
        configs += ["--config", config]
        if implied := implied_flags(Path(config), command):
            configs += ["--config", json.dumps(implied)]
    return configs + flags


@contextmanager
def worded_errors() -> Iterator[None]:
    """Turns the failures of Lightning and of other ranks into errors that a user can act on.

    ddp_spawn hands on only the text of a traceback, and Gloo has no type of error for a lost peer.
    """
    try:
        yield
    except MisconfigurationException as error:
        raise InputError(str(error)) from error
    except ProcessRaisedException as error:
        if ours := re.findall(rf"^{InputError.__module__}\.\w+: (.*)", str(error), re.MULTILINE):
            raise InputError(ours[-1]) from error
        raise
    except ProcessExitedException as error:
        raise LostRankError from error
    except RuntimeError as error:
        if re.search("Connection (closed|reset) by peer", str(error)):
            raise LostRankError from error
        raise
