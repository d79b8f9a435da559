"""The Trainer's subcommands: LightningCLI over the three classes."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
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

from cd_lightning.base.errors import InputError
from cd_lightning.base.team import LOST
from cd_lightning.cli import OWN_SUBCOMMANDS, predicting
from cd_lightning.cli.configs import configs_first
from cd_lightning.cli.saving import WholeCheckpoints, WholeConfig
from cd_lightning.data.options import check_seed, locate
from cd_lightning.datamodule import DEFAULT_SEED, HiddenStateDataModule
from cd_lightning.harness.checks import NO_SHARDING, TRAINER_DEFAULTS, check_trainer
from cd_lightning.harness.progress import ConvergenceBar
from cd_lightning.harness.quiet import QuietLibraries, set_up_logging
from cd_lightning.module import LayerProbes
from cd_lightning.pipeline import checkpoints
from cd_lightning.reporting.files import claim_version
from cd_lightning.reporting.predictions import DEFAULT_NAME, check_output
from cd_lightning.reporting.stored import RESULTS

_SUBCOMMANDS = {
    "fit": ("Probe every layer of an LLM, and draw its curve.", "[--config FILE]"),
    "test": ("Score a run's probes on another dataset.", "--ckpt_path RUN [--data.dataset OTHER]"),
    "predict": (
        "Write each row's probability at one layer.",
        "--ckpt_path RUN --data.dataset NEW [--layer N] [--output FILE]",
    ),
}


class ConceptDepthCLI(LightningCLI):
    def __init__(self, args: list[str], exit_on_error: bool = True) -> None:
        self._args = args
        self._trained: checkpoints.Trained | None = None
        set_up_logging()
        super().__init__(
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
                "exit_on_error": exit_on_error,
            },
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        ours = {"verbose", "return_predictions", "weights_only"}
        return {name: LightningCLI.subcommands()[name] | ours for name in _SUBCOMMANDS}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """As Lightning does, but with our flags ahead of the Trainer's forty in --help."""
        parser.add_lightning_class_args(HiddenStateDataModule, "data")
        parser.add_lightning_class_args(LayerProbes, "model")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        """Each subcommand's hundred flags take a while to build, so only the chosen one's are."""
        self._subcommand_parsers = {}
        listed = parser.add_subcommands()
        for name, (summary, usage) in _SUBCOMMANDS.items():
            own = LightningArgumentParser()
            if name in self._args:
                usage = f"cd-lightning {name} {usage} [--FLAG VALUE ...] [--help]"
                own = self._prepare_subcommand_parser(
                    Trainer, name, description=summary, usage=usage
                )
                if name == "predict":
                    predicting.add_arguments(own)
            self._subcommand_parsers[name] = own
            listed.add_subcommand(name, own, help=summary)
        # Only for --help: `main` has handed these on by now.
        for name, module in OWN_SUBCOMMANDS.items():
            listed.add_subcommand(name, LightningArgumentParser(), help=module.SUMMARY)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if args and args[0] in _SUBCOMMANDS:
            args = [args[0], *configs_first(args[1:])]
        self.config = parser.parse_args(args)
        name = self.config.subcommand
        if self.config[name].ckpt_path is not None:
            self._inherit(parser, args)
        elif name != "fit":
            raise InputError(f"`{name}` needs trained probes. Pass a run's folder as --ckpt_path.")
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
        if self._trained is not None:
            self._trained.check_resumable(asdict(self.model.settings))
            self.datamodule.resumes = self._trained
        # The config is saved once the states are there. Until then the folder holds no result.
        with self._new_folder(kept_if="config.yaml"):
            self.trainer.fit(**kwargs)

    def test(self, ckpt_path: str, **_: Any) -> None:
        probes = self._restored(ckpt_path)
        with self._new_folder(kept_if=RESULTS):
            self.trainer.test(probes, datamodule=self.datamodule, verbose=False)

    def predict(self, ckpt_path: str, **_: Any) -> None:
        probes, config = self._restored(ckpt_path), self.config.predict
        probes.layer = config.layer
        probes.chosen_layer()
        output = config.output and Path(config.output).expanduser()
        if output:
            check_output(output, locate(config.data.dataset))
        self.trainer.callbacks.append(predicting.PredictionWriter(output))  # type: ignore[attr-defined]
        with self._new_folder(kept_if=DEFAULT_NAME):
            self.trainer.predict(probes, datamodule=self.datamodule, return_predictions=False)

    def _inherit(self, parser: LightningArgumentParser, args: list[str]) -> None:
        """Parses again, with the checkpoint's settings as the defaults."""
        name = self.config.subcommand
        path, trained = checkpoints.find_checkpoint(self.config[name].ckpt_path)
        self._parser(name).set_defaults({"data.dataset": ""})
        data = parser.parse_args(args)[name].data
        if name == "predict" and not data.dataset:
            raise InputError("`predict` needs rows. Pass their file as --data.dataset.")
        flags = trained.flags_for(data.dataset or None, data.subset)
        if name == "predict":  # Every row gets an answer, whichever the run took.
            flags = {k: v for k, v in flags.items() if k not in ("limit", "split_column", "folds")}
        model = asdict(trained.probe_settings)
        self._parser(name).set_defaults(
            {f"data.{flag}": value for flag, value in flags.items()},
            **{f"model.{flag}": value for flag, value in model.items() if flag != "optimizer"},
        )
        self.config, self._trained = parser.parse_args(args), trained
        self.config[name].ckpt_path = str(path)
        data = self.config[name].data
        if data.llm != flags["llm"] and data.revision == flags["revision"]:
            data.revision = None  # A copy of the model, which its fingerprint will confirm.

    def _restored(self, path: str) -> LayerProbes:
        probes = LayerProbes.from_run(path)
        for flag, value in asdict(self.model.settings).items():
            changed = value != getattr(probes.trained.settings, flag)
            if changed and flag not in ("optimizer", "statistics"):
                raise InputError(f"--model.{flag} belongs to `fit`: these probes are trained.")
        probes.settings = self.model.settings
        return probes

    @contextmanager
    def _new_folder(self, kept_if: str) -> Iterator[None]:
        check_trainer(self.trainer, self.datamodule)  # Now, before there are ranks to start.
        claimed = self._claim_folder()
        try:
            yield
        finally:
            if claimed is not None and not (claimed / kept_if).exists():
                shutil.rmtree(claimed, ignore_errors=True)

    def _claim_folder(self) -> Path | None:
        """Lightning numbers a run first and makes its folder later, so runs may collide."""
        if self._get(self.config, "trainer").logger not in (None, True) or rank() != 0:
            return None
        root = self.trainer.default_root_dir
        version = claim_version(Path(root, "lightning_logs"))
        self.trainer.logger = TensorBoardLogger(root, version=version, default_hp_metric=False)
        return Path(self.trainer.logger.log_dir)


def run(args: list[str]) -> None:
    with worded_errors():
        ConceptDepthCLI(args)


@contextmanager
def worded_errors() -> Iterator[None]:
    try:
        yield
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


def rank() -> int:
    """From the environment, since the Trainer does not know it before `fit`."""
    return int(getattr(rank_zero_only, "rank", 0))
