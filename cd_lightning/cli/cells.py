"""One cell of a sweep: a `fit` or an anchor in a folder of its own, unless that is done already."""

import json
import shutil
from argparse import ArgumentError
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from lightning.pytorch.loggers import TensorBoardLogger

from cd_lightning.anchoring.asking import Interview
from cd_lightning.base.errors import InputError, Notice
from cd_lightning.base.files import writing_to
from cd_lightning.base.words import counted
from cd_lightning.callbacks import SilentDepth
from cd_lightning.cli.grid import Cell
from cd_lightning.cli.interviews import OWN_FLAGS, asking_of
from cd_lightning.cli.trainer import ConceptDepthCLI, rank, worded_errors
from cd_lightning.datamodule import UnwantedError
from cd_lightning.harness.checks import check_trainer
from cd_lightning.pipeline.checkpoints import NAMES
from cd_lightning.reporting.anchors import write_anchor
from cd_lightning.reporting.cell_names import CellNames
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.stored import load

if TYPE_CHECKING:
    from cd_lightning.pipeline.planning import Plan


@dataclass(frozen=True)
class Preview:
    """`size` is in bytes. Cells with the same `work` compute it once."""

    prompts: int
    tokens: int
    size: int
    is_done: bool
    work: object


class CellRun(ConceptDepthCLI):
    """Making one only checks its flags. `extra` are the command line's, which win."""

    def __init__(self, study: str, cell: Cell, extra: list[str]) -> None:
        self._names = cell.typed
        # A dataset's answers are for its anchors, and do not disturb its probes.
        others = OWN_FLAGS if cell.is_anchor else ("answers",)
        own = json.dumps({k: v for k, v in cell.flags.items() if k not in others}, default=str)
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

    def run(self) -> tuple[str | None, bool]:
        """The gist, on rank 0, and whether it is new. An old run stays until the new is whole."""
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
        if not leads:
            return None, is_new
        if CellNames.read(self.folder) != self._names:
            self._names.write(self.folder)
        return _gist(load(self.folder)), is_new

    def preview(self) -> Preview:
        """Without the weights, which are neither downloaded nor hashed."""
        from cd_lightning.llm.tree import build_tree
        from cd_lightning.pipeline.planning import plan_fit

        data = self.datamodule
        options = replace(data.llm_options, without_weights=True)
        plan = plan_fit(options, data.data_options, self.trainer.strategy.root_device)
        tree, settings = build_tree(list(plan.prompts.values())), plan.settings
        size = len(tree.prompts) * plan.cache.spec.bytes_per_prompt(plan.states.width)
        states = (settings.llm, settings.revision, settings.random_weights, plan.cache.spec)
        work = (states, plan.fingerprints.prompts)
        return Preview(len(tree.prompts), len(tree), size, self.is_done(plan), work)


class AnchorRun(CellRun):
    """Of `fit`'s flags it heeds those of the LLM and the rows. Rank 0 asks, and alone."""

    def __init__(self, study: str, cell: Cell, extra: list[str]) -> None:
        super().__init__(study, cell, extra)
        self._asking = asking_of({k: v for k, v in cell.flags.items() if k in OWN_FLAGS})

    def run(self) -> tuple[str | None, bool]:
        if rank() != 0:
            return None, False
        anchor, answers = self._interview().hold(self.trainer.progress_bar_callback is not None)
        write_anchor(self.folder, anchor, answers)
        self._names.write(self.folder)
        gist = f"accuracy {anchor.accuracy:.3f} on {counted(anchor.n_rows, 'row')}"
        return gist + _codes(anchor.warnings), anchor.n_asked > 0

    def preview(self) -> Preview:
        """A hosted LLM's tokens are unknown, as are a local one's answers without its weights."""
        from cd_lightning.llm.tree import build_tree

        left = self._interview(without_weights=True).left
        tokens = 0 if self._asking.endpoint else len(build_tree(left))
        return Preview(len(left), tokens, 0, not left, self.folder)

    def _interview(self, without_weights: bool = False) -> Interview:
        data, device = self.datamodule, self.trainer.strategy.root_device
        options = replace(data.llm_options, without_weights=without_weights)
        return Interview(options, data.data_options, self._asking, device)


def run_of(study: str, cell: Cell, extra: list[str]) -> CellRun:
    return (AnchorRun if cell.is_anchor else CellRun)(study, cell, extra)


def _gist(result: Result) -> str:
    assert result.peak is not None
    peak = f"peak {result.peak.accuracy:.3f} at layer {result.peak.layer} of {result.n_layers}"
    return peak + (f", {result.verdict.type}" if result.verdict else "") + _codes(result.warnings)


def _codes(warnings: list[Notice]) -> str:
    return f", warnings: {' '.join(each.code for each in warnings)}" if warnings else ""


def _training_flags(config: dict[str, Any]) -> list[object]:
    """They include an optimizer's arguments, which a result does not."""
    return [config["model"], config["trainer"]["max_epochs"], config["trainer"]["max_steps"]]
