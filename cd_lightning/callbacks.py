"""The callback that turns trained probes into a concept-depth curve and its points."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from cd_lightning.analysis.points import Points
from cd_lightning.base.errors import InputError
from cd_lightning.reporting import tensorboard, terminal
from cd_lightning.reporting.result import Result

if TYPE_CHECKING:
    from cd_lightning.module import LayerProbes
    from cd_lightning.reporting.scores import Scores


class ConceptDepth(Callback):
    """Scores the test rows after `fit` and in `test`, finds the points, and reports them.

    `LayerProbes` adds it to any Trainer. List one yourself to read its `result` afterwards.
    """

    def __init__(self) -> None:
        self.result: Result | None = None

    @property
    def points(self) -> Points | None:
        return self.result.points if self.result else None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        probes = cast("LayerProbes", pl_module)
        if not probes.has_iterated:
            raise InputError(
                "No iteration was left to run. Raise --trainer.max_epochs or --trainer.max_steps."
            )
        server = probes.server
        result = self._conclude(
            trainer, probes, probes.score(server.own_rows(server.plan.split.test))
        )
        probes.trained = replace(probes.trained, peak=result.peak.layer if result.peak else None)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        probes = cast("LayerProbes", pl_module)
        self._conclude(trainer, probes, probes.scores)

    def _conclude(self, trainer: Trainer, probes: "LayerProbes", scores: "Scores") -> Result:
        from cd_lightning.pipeline.assessment import (
            assess,  # Slow to import, and `--help` must be quick.
        )

        self.result = assess(
            probes.server, probes.trained, probes.stack, scores, probes.settings.statistics
        )
        self._report(trainer, self.result)
        return self.result

    def _report(self, trainer: Trainer, result: Result) -> None:
        self._save(trainer, result)
        if trainer.is_global_zero and self.result is not None:
            terminal.show(terminal.summary(self.result))

    def _save(self, trainer: Trainer, result: Result) -> None:
        from cd_lightning.reporting.files import PICTURE, claim_version, write_run

        folder = Path(trainer.log_dir or trainer.default_root_dir)  # A broadcast: all ranks ask.
        if not trainer.is_global_zero:
            return
        loggers = trainer.loggers
        if trainer.testing and (folder / "results.json").exists():
            # One Trainer has one folder, and the result of `fit` in it must not be lost.
            folder, loggers = folder / f"test_{claim_version(folder, 'test_')}", []
        write_run(folder, result)
        self.result = replace(result, folder=folder)
        for logger in loggers:
            if isinstance(logger, TensorBoardLogger):
                tensorboard.write_curves(logger.experiment, result, folder / PICTURE)
                # The logger has saved this empty by now, and saves it again only if it is gone.
                Path(logger.log_dir, logger.NAME_HPARAMS_FILE).unlink(missing_ok=True)
                logger.log_hyperparams(*tensorboard.hparams(result))
                logger.finalize("success")  # Lightning has done so already, before this hook.


class SilentDepth(ConceptDepth):
    """Prints nothing, and saves only where there is a logger."""

    def _report(self, trainer: Trainer, result: Result) -> None:
        if trainer.loggers:
            self._save(trainer, result)
