"""LightningCLI over the three classes, for `fit`, `test`, `predict` and the cells of a sweep."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from cd_lightning.checkpointing import OccasionalCheckpoint
from cd_lightning.cli.arguments import CONFIG_FLAGS, about, configs_first, split_flags
from cd_lightning.cli.saving import SaveConfig, StopAtOnce, WholeCheckpoints
from cd_lightning.config import checks
from cd_lightning.config.errors import InputError, LostRankError
from cd_lightning.config.fields import Tag, differences, tagged, values
from cd_lightning.config.settings import DEFAULT_SEED, DataSettings, ProbeSettings
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.experiments.trainer_defaults import (
    TRAINER_DEFAULTS,
    ConvergenceBar,
    QuietLibraries,
    rank,
    set_up_logging,
)
from cd_lightning.folder_logger import give_folder
from cd_lightning.module import LayerProbes
from cd_lightning.runs.checkpoints import find_checkpoint
from cd_lightning.runs.configs import EARLIER_DEFAULTS, unwritten_flags
from cd_lightning.runs.files import claim_version
from cd_lightning.trainer_checks import NO_SHARDING, check_trainer


class ConceptDepthCLI(LightningCLI):
    """Parses one command's flags, and makes its `trainer`, `model` and `datamodule`."""

    def __init__(self, command: str, args: list[str], exit_on_error: bool = True) -> None:
        self._command = command
        self._args = with_earlier_settings(configs_first(args))
        set_up_logging()
        super().__init__(
            LayerProbes,
            HiddenStateDataModule,
            args=self._args,
            run=False,
            seed_everything_default=DEFAULT_SEED,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            save_config_callback=None,
            parser_kwargs={**about(command), "exit_on_error": exit_on_error},
        )
        check_trainer(self.trainer, self.datamodule)  # Now, before there are ranks to start.

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """As Lightning does, but with our flags ahead of the Trainer's forty in --help."""
        add = parser.add_argument
        add("--ckpt_path", type=str | None, help="A run's folder, or one of its checkpoints.")
        if self._command == "predict":
            add(
                "--layer",
                type=int | None,
                help="The layer whose probe answers, counted from 0. By default the one that the "
                "run chose, or else its peak.",
            )
            add(
                "--output",
                type=str | None,
                help="The file to write: csv, tsv, xlsx, jsonl or parquet. By default "
                "predictions.csv in a new folder of lightning_logs.",
            )
        parser.add_lightning_class_args(HiddenStateDataModule, "data")
        parser.add_lightning_class_args(LayerProbes, "model")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)
        if self.config.ckpt_path is not None:
            self._inherit(parser, args)
        elif self._command != "fit":
            raise InputError(
                f"`{self._command}` needs trained probes. Pass a run's folder as --ckpt_path."
            )
        checks.seed("--seed_everything", self.config.seed_everything)
        # By name, since on most machines Lightning cannot even build these, and gives other advice.
        strategy = getattr(self.config.trainer.strategy, "class_path", self.config.trainer.strategy)
        if re.search("fsdp|deepspeed|modelparallel", str(strategy).lower()):
            raise InputError(f"This --trainer.strategy is refused: {NO_SHARDING}.")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init.trainer
        callbacks = config.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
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
        trainer.callbacks += [quiet, StopAtOnce(), SaveConfig(self.dumped())]  # type: ignore[attr-defined]
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = WholeCheckpoints()
        return trainer

    def dumped(self) -> str:
        return str(self.parser.dump(self.config, skip_none=False))

    def under_earlier_defaults(self) -> ProbeSettings:
        """The probes' settings that these flags gave before the defaults changed."""
        defaults = json.dumps({"model": EARLIER_DEFAULTS})
        parsed = self.parser.parse_args(["--config", defaults, *self._args]).model
        settings: ProbeSettings = self.model.settings
        return replace(settings, **{name: parsed[name] for name in EARLIER_DEFAULTS})

    def trained_probes(self) -> LayerProbes:
        """The probes of --ckpt_path. Flags that only `fit` could have heeded are refused."""
        probes = LayerProbes.from_run(self.config.ckpt_path)
        asked = self.model.settings.for_task(probes.trained.settings)
        binding = values(asked, Tag.PROBES, but=Tag.PORTABLE)
        if asked.class_weight == "auto":  # As in a run's config.yaml. The run has resolved it.
            del binding["class_weight"]
        if flag := next(iter(differences(binding, vars(probes.trained.settings))), None):
            raise InputError(f"--model.{flag} belongs to `fit`: these probes are trained.")
        probes.settings = self.model.settings
        return probes

    @contextmanager
    def new_folder(self, kept_if: str) -> Iterator[None]:
        """Claims the run's folder, and removes it again unless the file `kept_if` is written there.

        Lightning numbers a run first and makes its folder later, so runs could collide.
        """
        folder, root = None, self.trainer.default_root_dir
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

    def _inherit(self, parser: LightningArgumentParser, args: list[str]) -> None:
        """Parses again, with the checkpoint's settings as the defaults."""
        path, trained = find_checkpoint(self.config.ckpt_path)
        parser.set_defaults({"data.dataset": ""})
        data = parser.parse_args(args).data
        flags = trained.flags_for(data.dataset or None, data.subset)
        if self._command == "predict":
            if not data.dataset:
                raise InputError("`predict` needs rows. Pass their file as --data.dataset.")
            # Every row gets an answer, whichever the run took.
            unused = {"limit", *(each.name for each in tagged(DataSettings, Tag.SPLIT))}
            flags = {name: value for name, value in flags.items() if name not in unused}
        model = values(trained.settings, Tag.PROBES)
        parser.set_defaults(
            {f"data.{flag}": value for flag, value in flags.items()},
            **{f"model.{flag}": value for flag, value in model.items() if flag != "optimizer"},
        )
        self.config = parser.parse_args(args)
        self.config.ckpt_path, data = str(path), self.config.data
        if data.llm != flags["llm"] and data.revision == flags["revision"]:
            data.revision = None  # A copy of the model, which its fingerprint will confirm.


def with_earlier_settings(args: list[str]) -> list[str]:
    """Follows each config of an earlier release with the flags that it now needs to run alike."""
    configs, flags = split_flags(args, CONFIG_FLAGS)
    completed = []
    for at, each in enumerate(configs):
        completed.append(each)
        if at % 2 and (unwritten := unwritten_flags(each)):
            completed += ["--config", json.dumps(unwritten)]
    return completed + flags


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
