"""A sweep's cells: each an ordinary `fit` or an anchor in its own folder, unless it is done."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from cd_lightning.analysis.metrics import METRICS
from cd_lightning.assessment.twins import check_twins
from cd_lightning.base.files import writing_to
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.callbacks.concept_depth import SilentDepth
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, differences, values
from cd_lightning.config.settings import DataSettings, InMemory, ProbeSettings
from cd_lightning.config.wording import counted
from cd_lightning.data.imbalance import is_imbalanced
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.experiments.anchor.evaluation import AnchorEvaluation, AnchorSettings
from cd_lightning.experiments.grid import Cell
from cd_lightning.experiments.trainer_defaults import rank
from cd_lightning.forward.tree import build_tree
from cd_lightning.module import LayerProbes
from cd_lightning.planning.pending import PendingPlan, PlanDraft, finished_from_store
from cd_lightning.planning.plan import Plan
from cd_lightning.planning.planner import draft_fit
from cd_lightning.runs.anchors import write_anchor
from cd_lightning.runs.cell_names import CellNames
from cd_lightning.runs.configs import EARLIER_DEFAULTS, by_earlier_rules, is_earlier
from cd_lightning.runs.files import CONFIG, read_run
from cd_lightning.runs.record import RunRecord, facts
from cd_lightning.runs.scores import stored_scores

_UNREADABLE = (InputError, OSError, KeyError, TypeError, yaml.YAMLError)


@dataclass(frozen=True)
class Preview:
    """What a cell would compute. `size` is in bytes. Cells with one `work_key` share the work."""

    prompts: int
    tokens: int
    size: int
    is_done: bool
    work_key: object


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
        """Fits the cell unless it is done. Returns a summary (on rank 0), and whether it ran."""
        group = self._start_ranks()
        is_new = not group.gather(lambda: group.rank == 0 and self._is_done())[0]
        if is_new:
            self._fit(group.rank == 0)
        if group.rank != 0:
            return None, is_new
        if CellNames.read(self.folder) != self.cell.typed:
            self.cell.typed.write(self.folder)
        return _summary(read_run(self.folder, RunRecord)), is_new

    def preview(self) -> Preview:
        """Plans the cell without the weights, which are neither downloaded nor hashed."""
        plan = self._draft(dry_run=True)
        if isinstance(plan, PendingPlan):
            return self._preview_before_responses(plan)
        tree = build_tree(list(plan.prompts.values()))
        count = len(set(plan.keys.values()))
        size = count * plan.extractor.cache.spec.bytes_per_prompt(plan.extractor.width)
        work_key = repr(
            [
                values(plan.settings, Tag.LOADING),
                plan.extractor.cache.folder,
                plan.fingerprints.prompts,
            ]
        )
        is_done = self._is_done(plan)
        if not is_done:
            check_twins(plan)
        return Preview(count, len(tree), size, is_done, work_key)

    def _preview_before_responses(self, draft: PendingPlan) -> Preview:
        """Counts the prompts alone, since the responses' lengths are not known beforehand."""
        extractor = draft.extractor
        count = len(set(draft.prompts))
        size = count * extractor.cache.spec.bytes_per_prompt(extractor.width)
        is_done = False
        with suppress(*_UNREADABLE):
            weights = read_run(self.folder, RunRecord).provenance.fingerprints.weights
            plan = finished_from_store(draft, weights)
            is_done = plan is not None and self._is_done(plan)
        settings = extractor.llm.settings
        work_key = repr([values(settings, Tag.STATES), draft.facts])
        return Preview(count, len(build_tree(draft.prompts)), size, is_done, work_key)

    def flags_from_earlier_defaults(self) -> list[str]:
        """The flags in which the finished cell differs from what today's defaults would give."""
        stored = read_run(self.folder, RunRecord)
        are_imbalanced = is_imbalanced(stored.data.class_counts)
        today = stored.task.with_defaults(self.probes.settings).for_labels(are_imbalanced)
        then = {name: getattr(stored.settings, name) for name in EARLIER_DEFAULTS}
        changed = [name for name in differences(then, vars(today)) if not then[name]]
        return [f"--model.{name} {json.dumps(then[name])}" for name in changed]

    def _draft(self, dry_run: bool = False) -> PlanDraft:
        """The plan to compare with the stored run, made by the rules of the release that ran it."""
        settings = self.data.settings
        with suppress(*_UNREADABLE):
            if is_earlier(yaml.safe_load((self.folder / CONFIG).read_bytes())):
                settings = by_earlier_rules(settings, read_run(self.folder, RunRecord))
        return draft_fit(settings, self.trainer.strategy.root_device, InMemory(), dry_run)

    def _start_ranks(self) -> ProcessGroup:
        """Starts the ranks before `fit`, since all must learn whether the cell is done."""
        strategy = self.trainer.strategy
        if strategy.launcher is not None:
            strategy.launcher.launch(strategy.setup_environment, trainer=self.trainer)
        return ProcessGroup.of(self.trainer)

    def _is_done(self, plan: Plan | None = None) -> bool:
        """Whether the folder holds this very run. Devices, folders and memory do not count."""
        with suppress(*_UNREADABLE):
            stored = read_run(self.folder, RunRecord)
            saved = yaml.safe_load((self.folder / CONFIG).read_bytes())
            plan = plan or _if_answered(self._draft())
            if plan is None:
                return False
            then = facts(stored.settings, stored.provenance.fingerprints)
            now = plan.facts | vars(plan.resolved(self.probes.settings))
            now["weights"] = now["weights"] or then["weights"]  # A preview has not hashed them.
            if is_earlier(saved) and differences(now, then):
                # A changed default is no reason to make a cell again.
                now |= vars(plan.resolved(self.under_earlier_defaults()))
            if differences(now, then) or _unrecorded_flags(saved) != _unrecorded_flags(self.config):
                return False
            return _has_same_row_ids(stored, plan)
        return False

    def _fit(self, is_rank_zero: bool) -> None:
        """Runs in a hidden folder, so that an old run stays until the new one is whole."""
        hidden = self.folder.with_name(f".{self.folder.name}.partial")
        ours = TensorBoardLogger(hidden.parent, "", hidden.name, default_hp_metric=False)
        chosen = self.config["trainer"]["logger"] not in (None, True, False)
        self.trainer.loggers = [ours, *(self.trainer.loggers if chosen else [])]
        self.trainer.callbacks.append(SilentDepth())  # type: ignore[attr-defined]
        try:
            if is_rank_zero:
                shutil.rmtree(hidden, ignore_errors=True)
            self.trainer.fit(self.probes, datamodule=self.data)
            if is_rank_zero:
                with writing_to(self.folder):
                    shutil.rmtree(self.folder, ignore_errors=True)
                    hidden.rename(self.folder)
        finally:
            if is_rank_zero:
                shutil.rmtree(hidden, ignore_errors=True)


@dataclass(frozen=True)
class AnchorCell:
    """An anchor, ready to run. Only rank 0 asks the LLM."""

    cell: Cell
    folder: Path
    trainer: Trainer
    data: DataSettings
    settings: AnchorSettings

    def run(self) -> tuple[str | None, bool]:
        """Runs the anchor. Returns a summary (on rank 0), and whether anything was asked."""
        if rank() != 0:
            return None, False
        anchor, answers = self._evaluation().run(self.trainer.progress_bar_callback is not None)
        write_anchor(self.folder, anchor, answers)
        self.cell.typed.write(self.folder)
        summary = f"accuracy {anchor.accuracy:.3f} on {counted(anchor.n_rows, 'row')}"
        return summary + _warning_codes(anchor.warnings), anchor.n_asked > 0

    def preview(self) -> Preview:
        """A hosted LLM's tokens are unknown, as are a local one's answers without its weights."""
        left = self._evaluation(dry_run=True).unanswered
        tokens = 0 if self.settings.endpoint else len(build_tree(left))
        return Preview(len(left), tokens, 0, not left, self.folder)

    def _evaluation(self, dry_run: bool = False) -> AnchorEvaluation:
        return AnchorEvaluation(
            self.data, self.settings, self.trainer.strategy.root_device, dry_run
        )


def _if_answered(draft: PlanDraft) -> Plan | None:
    """The plan, unless it waits for responses that have yet to be generated."""
    return draft if isinstance(draft, Plan) else finished_from_store(draft)


def _has_same_row_ids(stored: RunRecord, plan: Plan) -> bool:
    """Whether a stored run's row ids still hold. Removing a row shifts the ids after it."""
    ids = sorted(row.id for row in plan.split.test)
    return stored.data.n_rows == plan.rows.n_rows and stored_scores(stored).ids == ids


def _summary(result: RunRecord) -> str:
    point = result.concept_depth
    layer = result.headline.peak
    if point:
        parts = [f"concept depth at layer {point.layer} of {result.n_layers}"]
    else:
        parts = ["no concept depth"]
    if responses := result.responses:
        parts.insert(0, f"{responses.share_right:.0%} right")
    if layer is not None:
        parts.append(f"peak {METRICS[result.metric].words} {result.headline.values[layer]:.3f}")
    if (confidence := result.baselines.confidence) is not None:
        parts.append(f"confidence AUC {confidence:.3f}")
    if verdict := result.significance.verdict:
        parts.append(verdict.type)
    return ", ".join(parts) + _warning_codes(result.warnings)


def _warning_codes(warnings: list[Notice]) -> str:
    return f", warnings: {' '.join(each.code for each in warnings)}" if warnings else ""


def _unrecorded_flags(config: dict[str, Any]) -> list[object]:
    """The flags that affect a run but are not in its settings: optimizer and step limits."""
    trainer = config["trainer"]
    return [config["model"]["optimizer"], trainer["max_epochs"], trainer["max_steps"]]
