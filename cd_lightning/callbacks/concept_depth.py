"""The callback that turns the probes' scores into a concept-depth curve and its points."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from cd_lightning.base.signals import TERMINATED
from cd_lightning.callbacks.loggers import give_folder, log_run
from cd_lightning.config.errors import InputError
from cd_lightning.datamodule import data_of
from cd_lightning.runs import terminal
from cd_lightning.runs.device_lines import show_device
from cd_lightning.runs.files import PICTURE, RESULTS, new_folder, write_run
from cd_lightning.runs.methods import methods_file
from cd_lightning.runs.result import Result
from cd_lightning.runs.severity import grave, log_warnings
from cd_lightning.stats.points import Points

if TYPE_CHECKING:
    from cd_lightning.runs.plan import Plan


class ConceptDepth(Callback):
    """Finds the jump and converge points of the probes' curves, and the concept depth.

    After `fit` and `test` it takes the curves from `LayerProbes`, adds their statistics, writes the
    run's folder and prints the result. `LayerProbes` adds one to any Trainer. List one yourself to
    read its `result` afterwards.
    """

    def __init__(self) -> None:
        self.result: Result | None = None
        self._said: list[str] = []

    @property
    def points(self) -> Points | None:
        return self.result.points if self.result else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero:
            data_of(trainer).before_extraction.append(self._introduce)
            if stage != "predict":
                self._claim_folder(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, SIGTERMException):  # It would end the program as a success.
            exception.code = TERMINATED

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        from cd_lightning.runs.assessment import assess  # Slow to import.

        data = data_of(trainer)
        scored: Any = pl_module.scored
        if scored is None:
            raise InputError(
                "No iteration was left to run. Raise --trainer.max_epochs or --trainer.max_steps."
            )
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self.result = Result(**vars(assess(data.extract(), data.further_states, scored, callbacks)))
        self._save(trainer, self.result)
        if trainer.is_global_zero:
            self._show(self.result)

    on_test_end = on_fit_end

    def _claim_folder(self, trainer: Trainer) -> None:
        give_folder(trainer)

    def _introduce(self, plan: "Plan") -> None:
        """Says what was read, so that a mistake can be seen before the LLM runs."""
        show_device(plan.llm, plan.context)
        self._said = [*terminal.introduction(plan), *terminal.warnings(grave(plan.notices))]
        terminal.show(self._said)

    def _show(self, result: Result) -> None:
        terminal.show(terminal.summary(result, self._said))

    def _save(self, trainer: Trainer, result: Result) -> None:
        from cd_lightning.runs.pictures import pictures  # Slow to import.

        folder = Path(trainer.log_dir or trainer.default_root_dir)  # A broadcast: all ranks ask.
        if not trainer.is_global_zero:
            return
        loggers = trainer.loggers
        if trainer.testing and (folder / RESULTS).exists():
            # One Trainer has one folder, and the result of `fit` in it must not be lost.
            folder = new_folder(folder, "test_")
            loggers = []
        write_run(folder, result, pictures(result) | methods_file(result.methods))
        self.result = replace(result, folder=folder)
        for logger in loggers:
            log_run(logger, result, folder / PICTURE)


class SilentDepth(ConceptDepth):
    """Prints no result, and saves only where there is a logger. It may still show the rows."""

    def __init__(self, shows_rows: bool = False) -> None:
        super().__init__()
        self._shows_rows = shows_rows

    def _claim_folder(self, trainer: Trainer) -> None:
        pass

    def _introduce(self, plan: "Plan") -> None:
        if self._shows_rows:
            super()._introduce(plan)
            return
        if plan.context.progress:
            show_device(plan.llm, plan.context)
        log_warnings(each for each in plan.notices if each.code == "many_labels")  # It cannot wait.

    def _show(self, result: Result) -> None:
        pass

    def _save(self, trainer: Trainer, result: Result) -> None:
        if trainer.loggers:
            super()._save(trainer, result)
