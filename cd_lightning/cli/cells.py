"""One cell of a sweep: an ordinary `fit`, in a folder of its own, unless that is done already."""

import json
import shutil
from argparse import ArgumentError
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from lightning.pytorch.loggers import TensorBoardLogger

from cd_lightning.base.errors import InputError
from cd_lightning.base.files import writing_to
from cd_lightning.callbacks import SilentDepth
from cd_lightning.checkpoints import NAMES
from cd_lightning.cli.grid import Cell
from cd_lightning.cli.trainer import ConceptDepthCLI, rank, worded_errors
from cd_lightning.datamodule import UnwantedError
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.stored import load
from cd_lightning.trainer_checks import check_trainer

if TYPE_CHECKING:
    from cd_lightning.planning import Plan


class CellRun(ConceptDepthCLI):
    """Making one only checks its flags. `extra` are the command line's, which win."""

    def __init__(self, study: str, cell: Cell, extra: list[str]) -> None:
        own = json.dumps(cell.flags, default=str)
        try:
            with worded_errors():
                super().__init__(["fit", "--config", own, *extra], exit_on_error=False)
        except ArgumentError as error:
            raise InputError(str(error)) from error
        check_trainer(self.trainer, self.datamodule)
        if self._trained is not None:
            raise InputError("A sweep resumes by itself. Leave out --ckpt_path.")
        if getattr(self.trainer.strategy, "_start_method", "popen") != "popen":
            raise InputError("This strategy would load the LLM for each cell anew. Use ddp.")
        self.folder = Path(self.trainer.default_root_dir, "lightning_logs", study, cell.name)

    def _run_subcommand(self, subcommand: str) -> None:
        """Left to `run`."""

    def preview(self) -> "Plan":
        """Without the weights, which are neither downloaded nor hashed."""
        from cd_lightning.planning import plan_fit

        data = self.datamodule
        options = replace(data.llm_options, without_weights=True)
        return plan_fit(options, data.data_options, self.trainer.strategy.root_device)

    def is_done(self, plan: "Plan") -> bool:
        """Whether the folder holds this very run. Devices, folders and memory do not count."""
        with suppress(InputError, OSError, KeyError, TypeError, yaml.YAMLError):
            stored = load(self.folder)
            then = asdict(stored.settings) | asdict(stored.provenance.fingerprints)
            unknown = (*NAMES, *([] if plan.fingerprints.weights else ["weights"]))
            same = all(then[key] == now for key, now in plan.facts.items() if key not in unknown)
            self._dump_config()
            saved = yaml.safe_load((self.folder / "config.yaml").read_bytes())
            return same and _training_flags(saved) == _training_flags(self.config_dump)
        return False

    def run(self) -> tuple[Result | None, bool]:
        """The result, on rank 0, and whether it is new. An old one stays until the new is whole."""
        partial = self.folder.with_name(f".{self.folder.name}.partial")
        ours = TensorBoardLogger(partial.parent, "", partial.name, default_hp_metric=False)
        chosen = self._get(self.config, "trainer").logger not in (None, True, False)
        self.trainer.loggers = [ours, *(self.trainer.loggers if chosen else [])]
        self.trainer.callbacks.append(SilentDepth())  # type: ignore[attr-defined]
        self.datamodule.reviewers = []
        self.datamodule.is_wanted = lambda plan: not self.is_done(plan)
        leads, is_new = rank() == 0, True
        try:
            if leads:
                shutil.rmtree(partial, ignore_errors=True)
            with worded_errors():
                self.trainer.fit(self.model, datamodule=self.datamodule)
            if leads:
                with writing_to(self.folder):
                    shutil.rmtree(self.folder, ignore_errors=True)
                    partial.rename(self.folder)
        except UnwantedError:
            is_new = False
        finally:
            if leads:
                shutil.rmtree(partial, ignore_errors=True)
        return load(self.folder) if leads else None, is_new


def _training_flags(config: dict[str, Any]) -> list[object]:
    """They include an optimizer's arguments, which a result does not."""
    return [config["model"], config["trainer"]["max_epochs"], config["trainer"]["max_steps"]]
