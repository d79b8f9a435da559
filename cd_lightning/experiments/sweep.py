"""A sweep's cells: each an ordinary `fit` or an anchor in its own folder, unless it is done."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from cd_lightning.analysis.points import highest
from cd_lightning.base.files import writing_to
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import METRIC_WORDS
from cd_lightning.callbacks import SilentDepth
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, differences, values
from cd_lightning.config.settings import DataSettings, ProbeSettings
from cd_lightning.config.wording import counted
from cd_lightning.data.imbalance import is_imbalanced
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.experiments.anchor.evaluation import AnchorEvaluation, AnchorSettings
from cd_lightning.experiments.grid import Cell
from cd_lightning.experiments.trainer_defaults import rank
from cd_lightning.forward.tree import build_tree
from cd_lightning.module import LayerProbes
from cd_lightning.runs.anchors import write_anchor
from cd_lightning.runs.cell_names import CellNames
from cd_lightning.runs.configs import EARLIER_DEFAULTS, is_earlier, rows_as_they_were
from cd_lightning.runs.files import CONFIG, read_run
from cd_lightning.runs.headline import stored_scores
from cd_lightning.runs.plan import Plan, plan_fit
from cd_lightning.runs.record import RunRecord, facts
from cd_lightning.runs.twins import check_twins

_UNREADABLE = (InputError, OSError, KeyError, TypeError, yaml.YAMLError)


@dataclass(frozen=True)
class Preview:
    """What a cell would compute. `size` is in bytes. Cells with the same `work` compute it once."""

    prompts: int
    tokens: int
    size: int
    is_done: bool
    work: object


@dataclass(frozen=True)
class FitCell:
    """A `fit`, ready to run.

    Attributes:
        config: Its flags, as its config.yaml will have them.
        under_earlier_defaults: Gives the settings that an earlier release made of those flags.
    """

    cell: Cell
    folder: Path
    trainer: Trainer
    probes: LayerProbes
    data: HiddenStateDataModule
    config: dict[str, Any]
    under_earlier_defaults: Callable[[], ProbeSettings]

    def run(self) -> tuple[str | None, bool]:
        """The gist, on rank 0, and whether the run is new."""
        group = self._start_ranks()
        is_new = not group.gather(lambda: group.rank == 0 and self._is_done())[0]
        if is_new:
            self._fit(group.rank == 0)
        if group.rank != 0:
            return None, is_new
        if CellNames.read(self.folder) != self.cell.typed:
            self.cell.typed.write(self.folder)
        return _gist(read_run(self.folder, RunRecord)), is_new

    def preview(self) -> Preview:
        """Plans the cell without the weights, which are neither downloaded nor hashed."""
        plan = self._plan(dry_run=True)
        tree = build_tree(list(plan.prompts.values()))
        count = len(set(plan.keys.values()))
        size = count * plan.cache.spec.bytes_per_prompt(plan.extractor.width)
        work = repr(
            [values(plan.settings, Tag.LOADING), plan.cache.folder, plan.fingerprints.prompts]
        )
        is_done = self._is_done(plan)
        if not is_done:
            check_twins(plan)
        return Preview(count, len(tree), size, is_done, work)

    def earlier_flags(self) -> list[str]:
        """The flags in which the finished cell differs from what today's defaults would give."""
        stored = read_run(self.folder, RunRecord)
        are_imbalanced = is_imbalanced(stored.data.class_counts)
        today = self.probes.settings.for_task(stored.settings).for_labels(are_imbalanced)
        then = {name: getattr(stored.settings, name) for name in EARLIER_DEFAULTS}
        changed = [name for name in differences(then, vars(today)) if not then[name]]
        return [f"--model.{name} {json.dumps(then[name])}" for name in changed]

    def _plan(self, dry_run: bool = False) -> Plan:
        """The plan to hold against the folder. If that is an earlier release's, by its rules."""
        settings = self.data.settings
        with suppress(*_UNREADABLE):
            if is_earlier(yaml.safe_load((self.folder / CONFIG).read_bytes())):
                settled = rows_as_they_were(read_run(self.folder, RunRecord))
                settled |= {"task": "classification", "occurrence": "last"}
                settled["trust_remote_code"] = False
                left_open = {k: each for k, each in settled.items() if not getattr(settings, k)}
                settings = replace(settings, **left_open)
        return plan_fit(settings, self.trainer.strategy.root_device, dry_run=dry_run)

    def _start_ranks(self) -> ProcessGroup:
        """Starts them ahead of `fit`, since all must hear whether there is to be one."""
        strategy = self.trainer.strategy
        if strategy.launcher is not None:
            strategy.launcher.launch(strategy.setup_environment, trainer=self.trainer)
        return ProcessGroup.of(self.trainer)

    def _is_done(self, plan: Plan | None = None) -> bool:
        """Whether the folder holds this very run. Devices, folders and memory do not count."""
        with suppress(*_UNREADABLE):
            stored = read_run(self.folder, RunRecord)
            saved = yaml.safe_load((self.folder / CONFIG).read_bytes())
            plan = plan or self._plan()
            then = facts(stored.settings, stored.provenance.fingerprints)
            now = plan.facts | vars(plan.resolved(self.probes.settings))
            now["weights"] = now["weights"] or then["weights"]  # A preview has not hashed them.
            if is_earlier(saved) and differences(now, then):
                # A changed default is no reason to make a cell again.
                now |= vars(plan.resolved(self.under_earlier_defaults()))
            if differences(now, then) or _unrecorded(saved) != _unrecorded(self.config):
                return False
            return _has_same_places(stored, plan)
        return False

    def _fit(self, leads: bool) -> None:
        """Runs in a hidden folder, so that an old run stays until the new one is whole."""
        hidden = self.folder.with_name(f".{self.folder.name}.partial")
        ours = TensorBoardLogger(hidden.parent, "", hidden.name, default_hp_metric=False)
        chosen = self.config["trainer"]["logger"] not in (None, True, False)
        self.trainer.loggers = [ours, *(self.trainer.loggers if chosen else [])]
        self.trainer.callbacks.append(SilentDepth())  # type: ignore[attr-defined]
        try:
            if leads:
                shutil.rmtree(hidden, ignore_errors=True)
            self.trainer.fit(self.probes, datamodule=self.data)
            if leads:
                with writing_to(self.folder):
                    shutil.rmtree(self.folder, ignore_errors=True)
                    hidden.rename(self.folder)
        finally:
            if leads:
                shutil.rmtree(hidden, ignore_errors=True)


@dataclass(frozen=True)
class AnchorCell:
    """An anchor, ready to run. Rank 0 asks, and alone."""

    cell: Cell
    folder: Path
    trainer: Trainer
    data: DataSettings
    settings: AnchorSettings

    def run(self) -> tuple[str | None, bool]:
        """The gist, on rank 0, and whether anything was asked."""
        if rank() != 0:
            return None, False
        anchor, answers = self._evaluation().run(self.trainer.progress_bar_callback is not None)
        write_anchor(self.folder, anchor, answers)
        self.cell.typed.write(self.folder)
        gist = f"accuracy {anchor.accuracy:.3f} on {counted(anchor.n_rows, 'row')}"
        return gist + _codes(anchor.warnings), anchor.n_asked > 0

    def preview(self) -> Preview:
        """A hosted LLM's tokens are unknown, as are a local one's answers without its weights."""
        left = self._evaluation(dry_run=True).left
        tokens = 0 if self.settings.endpoint else len(build_tree(left))
        return Preview(len(left), tokens, 0, not left, self.folder)

    def _evaluation(self, dry_run: bool = False) -> AnchorEvaluation:
        return AnchorEvaluation(
            self.data, self.settings, self.trainer.strategy.root_device, dry_run
        )


def _has_same_places(stored: RunRecord, plan: Plan) -> bool:
    """Whether a run's files still name the right rows: one that is left out moves the others."""
    ids = sorted(row.id for row in plan.split.test)
    return stored.data.n_rows == plan.rows.n_rows and stored_scores(stored).ids == ids


def _gist(result: RunRecord) -> str:
    point = result.concept_depth
    layer = highest(result.metric_curve)
    parts = [
        f"concept depth at layer {point.layer} of {result.n_layers}"
        if point
        else "no concept depth"
    ]
    if layer is not None:
        parts.append(f"peak {METRIC_WORDS[result.metric]} {result.metric_curve[layer]:.3f}")
    parts += [result.verdict.type] if result.verdict else []
    return ", ".join(parts) + _codes(result.warnings)


def _codes(warnings: list[Notice]) -> str:
    return f", warnings: {' '.join(each.code for each in warnings)}" if warnings else ""


def _unrecorded(config: dict[str, Any]) -> list[object]:
    """The flags that change a run, but are not among its settings: an optimizer's arguments too."""
    trainer = config["trainer"]
    return [config["model"]["optimizer"], trainer["max_epochs"], trainer["max_steps"]]
