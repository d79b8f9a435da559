"""The callback that turns the probes' scores into a concept-depth curve and its points."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from cd_lightning.analysis.points import Points
from cd_lightning.base.signals import TERMINATED
from cd_lightning.callbacks.device_lines import show_device
from cd_lightning.callbacks.folder_logger import give_folder
from cd_lightning.reporting import logged, terminal
from cd_lightning.reporting.methods import methods_file
from cd_lightning.reporting.result import Result
from cd_lightning.run_batch import RunBatch, fit_batch
from cd_lightning.runs.files import PICTURE, RESULTS, claim_version, write_run

if TYPE_CHECKING:
    from cd_lightning.planning.plan import Plan

log = logging.getLogger(__name__)


class ConceptDepth(Callback):
    """Finds the points of the test rows' curve after `fit` and `test`, and reports them.

    `LayerProbes` adds it to any Trainer. List one yourself to read its `result` afterwards.
    """

    def __init__(self) -> None:
        self.result: Result | None = None
        self._tested: RunBatch | None = None

    @property
    def points(self) -> Points | None:
        return self.result.points if self.result else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero and stage != "predict":
            give_folder(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._introduce(trainer, fit_batch(trainer).plan)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: RunBatch, *_: Any, **__: Any
    ) -> None:
        self._tested = batch
        if trainer.is_global_zero:
            self._introduce(trainer, batch.plan)

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: RunBatch, *_: Any, **__: Any
    ) -> None:
        if trainer.is_global_zero:
            self._introduce(trainer, batch.plan)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, SIGTERMException):  # It would end the program as a success.
            exception.code = TERMINATED

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._conclude(trainer, fit_batch(trainer))

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batch, self._tested = self._tested, None
        assert batch is not None
        self._conclude(trainer, batch)

    def _conclude(self, trainer: Trainer, batch: RunBatch) -> None:
        from cd_lightning.assessment.assess import assess  # Slow to import.

        scored = batch.scored_probes()
        record = assess(batch.loader, scored)
        for findings in batch.findings:
            record = findings.added_to(record)
        self.result = Result(**vars(record))
        self._save(trainer, self.result)
        self._show(trainer, terminal.summary(self.result))

    def _introduce(self, trainer: Trainer, plan: "Plan") -> None:
        """Says what was read, so that a mistake can be seen before the LLM runs."""
        show_device(trainer, plan.llm)
        lines = terminal.introduction(plan.settings, plan.rows, plan.first_rows)
        if plan.own_answers is not None:
            lines += terminal.wrapped(terminal.answered(plan.own_answers.summary))
        terminal.show([*lines, *terminal.warnings(plan.notices)])

    def _show(self, trainer: Trainer, lines: list[str]) -> None:
        if trainer.is_global_zero:
            terminal.show(lines)

    def _save(self, trainer: Trainer, result: Result) -> None:
        from cd_lightning.reporting.pictures import pictures  # Slow to import.

        folder = Path(trainer.log_dir or trainer.default_root_dir)  # A broadcast: all ranks ask.
        if not trainer.is_global_zero:
            return
        loggers = trainer.loggers
        if trainer.testing and (folder / RESULTS).exists():
            # One Trainer has one folder, and the result of `fit` in it must not be lost.
            folder = folder / f"test_{claim_version(folder, 'test_')}"
            loggers = []
        write_run(folder, result, pictures(result) | methods_file(result.methods))
        self.result = replace(result, folder=folder)
        for logger in loggers:
            _log(logger, result, folder / PICTURE)


def _log(logger: Logger, result: Result, picture: Path) -> None:
    settings, points = logged.hparams(result)
    for layer, scores in enumerate(logged.by_layer(result)):
        logger.log_metrics(scores, step=layer)
    if isinstance(logger, TensorBoardLogger):
        logged.write_boards(logger.experiment, result, picture)
        # The logger has saved this empty by now, and saves it again only if it is gone.
        Path(logger.log_dir, logger.NAME_HPARAMS_FILE).unlink(missing_ok=True)
        logger.log_hyperparams(settings, points)
    else:
        logger.log_hyperparams(settings)
        logger.log_metrics({k: v for k, v in points.items() if not math.isnan(v)}, step=0)
    logger.finalize("success")  # Lightning has done so already, before this hook.


class SilentDepth(ConceptDepth):
    """Prints no result, and saves only where there is a logger. It may still show the rows."""

    def __init__(self, shows_rows: bool = False) -> None:
        super().__init__()
        self._shows_rows = shows_rows

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pass

    def _introduce(self, trainer: Trainer, plan: "Plan") -> None:
        if self._shows_rows:
            super()._introduce(trainer, plan)
            return
        if trainer.progress_bar_callback is not None:
            show_device(trainer, plan.llm)
        for notice in plan.notices:
            if notice.code == "many_labels":  # It cannot wait for the end.
                log.warning("Warning: %s", notice.message)

    def _show(self, trainer: Trainer, lines: list[str]) -> None:
        pass

    def _save(self, trainer: Trainer, result: Result) -> None:
        if trainer.loggers:
            super()._save(trainer, result)
