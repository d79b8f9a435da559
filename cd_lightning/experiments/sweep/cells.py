"""A sweep's cells: each an ordinary `fit` or an anchor in its own folder, unless it is done."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from cd_lightning.base.files import writing_to
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.callbacks.concept_depth import SilentDepth
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, differences, values
from cd_lightning.config.wording import counted
from cd_lightning.experiments.paper.anchor.evaluation import AnchorEvaluation
from cd_lightning.experiments.paper.anchor.record import write_anchor
from cd_lightning.experiments.paper.anchor.settings import AnchorSettings
from cd_lightning.experiments.sweep.grid import Cell
from cd_lightning.llm.passes.tree import build_tree
from cd_lightning.report.caveats import Caveat, from_warnings, of_run
from cd_lightning.runs.baselines import check_twins
from cd_lightning.runs.cell_names import CellNames
from cd_lightning.runs.checkpoints import find_checkpoint
from cd_lightning.runs.files import CONFIG, read_run
from cd_lightning.runs.plan import Context
from cd_lightning.runs.planning import NotStoredError, draft_fit, finished, plan_fit
from cd_lightning.runs.record import RunRecord, facts
from cd_lightning.runs.scores import stored_scores
from cd_lightning.stats.metrics import METRICS
from cd_lightning.trainer import rank


class Fit(Protocol):
    """A `fit` as the command line has parsed it, ready to run."""

    trainer: Trainer
    model: Any
    datamodule: Any
    config: Any

    def config_text(self) -> str: ...

    def fit(self) -> None: ...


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
    """A cell that trains probes.

    Attributes:
        as_stored: The same flags under the defaults that the folder's run was made with, if those
            are not today's. A changed default is no reason to make a cell again.
    """

    cell: Cell
    folder: Path
    fit: Fit
    as_stored: Fit | None

    def run(self) -> tuple[str | None, bool]:
        """Fits the cell unless it is done. Returns a summary (on rank 0), and whether it ran."""
        trainer = self.fit.trainer
        strategy = trainer.strategy
        if strategy.launcher is not None:  # Before `fit`, since all ranks must learn if it is done.
            strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
        group = ProcessGroup.of(trainer)
        is_first = group.rank == 0
        is_done = group.gather(lambda: is_first and self._holds(self.fit))[0]
        is_kept = not is_done and group.gather(lambda: is_first and self._holds(self.as_stored))[0]
        is_new = not (is_done or is_kept)
        if is_new:
            self._fit(is_first)
        if not is_first:
            return None, is_new
        if CellNames.read(self.folder) != self.cell.typed:
            self.cell.typed.write(self.folder)
        summary = _summary(read_run(self.folder, RunRecord))
        return f"{summary}; keeps an earlier release's defaults" if is_kept else summary, is_new

    def preview(self) -> Preview:
        """Plans the cell without the weights, which are neither downloaded nor hashed."""
        draft = draft_fit(self.fit.datamodule.settings, _context(self.fit, weights=""))
        is_done = any(self._holds(each, dry_run=True) for each in (self.fit, self.as_stored))
        prompts = list(draft.prompts.values())
        keys = frozenset(prompts)  # All that is known, if the LLM has yet to respond.
        with suppress(NotStoredError):
            plan = finished(draft)
            prompts = list(plan.prompts.values())
            keys = frozenset(plan.keys.values())
            if not is_done:
                check_twins(plan)
        cache = draft.extractor.cache
        size = len(keys) * cache.spec.bytes_per_prompt(draft.extractor.width)
        loaded = values(self.fit.datamodule.settings, Tag.LOADING)
        work_key = repr([loaded, cache.folder, hash(keys)])
        return Preview(len(keys), len(build_tree(prompts)), size, is_done, work_key)

    def _holds(self, fit: Fit | None, dry_run: bool = False) -> bool:
        """Whether the folder holds this very run. Devices, folders and memory do not count."""
        if fit is None:
            return False
        with suppress(InputError, NotStoredError, OSError, KeyError, TypeError, yaml.YAMLError):
            stored = read_run(self.folder, RunRecord)
            saved = (self.folder / CONFIG).read_bytes()
            if _unrecorded_flags(saved) != _unrecorded_flags(fit.config_text()):
                return False
            then = facts(stored.settings, stored.provenance.fingerprints)
            # A dry run has not hashed the weights, and takes them to be the stored ones.
            weights = stored.provenance.fingerprints.weights if dry_run else None
            trained = None
            if stored.settings.generates:
                with suppress(InputError):  # It has the responses' grades, which then stand.
                    _, trained = find_checkpoint(self.folder)
            plan = plan_fit(fit.datamodule.settings, _context(fit, weights), trained)
            now = plan.facts | vars(plan.resolved(fit.model.settings))
            now["weights"] = now["weights"] or weights
            if differences(now, then) or stored.data.n_rows != plan.rows.n_rows:
                return False
            # Removing a row shifts the ids after it.
            return stored_scores(stored).ids == sorted(row.id for row in plan.split.test)
        return False

    def _fit(self, is_rank_zero: bool) -> None:
        """Runs in a hidden folder, so that an old run stays until the new one is whole."""
        trainer = self.fit.trainer
        hidden = self.folder.with_name(f".{self.folder.name}.partial")
        ours = TensorBoardLogger(hidden.parent, "", hidden.name, default_hp_metric=False)
        chosen = self.fit.config.trainer.logger not in (None, True, False)
        trainer.loggers = [ours, *(trainer.loggers if chosen else [])]
        trainer.callbacks.append(SilentDepth())  # type: ignore[attr-defined]
        try:
            if is_rank_zero:
                shutil.rmtree(hidden, ignore_errors=True)
            self.fit.fit()
            if is_rank_zero:
                with writing_to(self.folder):
                    shutil.rmtree(self.folder, ignore_errors=True)
                    hidden.rename(self.folder)
        finally:
            if is_rank_zero:
                shutil.rmtree(hidden, ignore_errors=True)


@dataclass(frozen=True)
class AnchorCell:
    """A cell that asks the LLM, on rank 0 alone. Of its `fit` it takes the data and the device."""

    cell: Cell
    folder: Path
    fit: Fit
    settings: AnchorSettings

    def run(self) -> tuple[str | None, bool]:
        """Runs the anchor. Returns a summary (on rank 0), and whether anything was asked."""
        if rank() != 0:
            return None, False
        progress = self.fit.trainer.progress_bar_callback is not None
        anchor, answers = self._evaluation().run(progress)
        write_anchor(self.folder, anchor, answers)
        self.cell.typed.write(self.folder)
        summary = f"accuracy {anchor.accuracy:.3f} on {counted(anchor.n_rows, 'row')}"
        return summary + _in_brief(from_warnings(anchor.warnings, "", "")), anchor.n_asked > 0

    def preview(self) -> Preview:
        """A hosted LLM's tokens are unknown, as are a local one's answers without its weights."""
        left = self._evaluation(dry_run=True).unanswered
        tokens = 0 if self.settings.endpoint else len(build_tree(left))
        return Preview(len(left), tokens, 0, not left, self.folder)

    def _evaluation(self, dry_run: bool = False) -> AnchorEvaluation:
        device = self.fit.trainer.strategy.root_device
        return AnchorEvaluation(self.fit.datamodule.settings, self.settings, device, dry_run)


def _context(fit: Fit, weights: str | None) -> Context:
    """For planning on this rank alone, without running the LLM."""
    return Context(fit.trainer.strategy.root_device, only_stored=True, weights=weights)


def _summary(result: RunRecord) -> str:
    point = result.concept_depth
    peak = result.headline.top
    if point:
        parts = [f"concept depth at layer {point.layer} of {result.n_layers}"]
    else:
        parts = ["no concept depth"]
    if peak is not None:
        parts.append(f"peak {METRICS[result.metric].words} {peak:.3f}")
    parts += [words for part in result.parts.values() for words in part.brief(result)]
    return ", ".join(parts) + _in_brief(of_run(result))


def _in_brief(caveats: list[Caveat]) -> str:
    return "".join(f"; {each.label}" for each in caveats if each.is_grave)


def _unrecorded_flags(config: str | bytes) -> list[object]:
    """The flags that affect a run but are not in its settings: optimizer and step limits."""
    flags = yaml.safe_load(config)
    trainer = flags["trainer"]
    return [flags["model"]["optimizer"], trainer["max_epochs"], trainer["max_steps"]]
