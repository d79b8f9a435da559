"""The file that `predict` writes: the input's rows, each with its label and probability."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from cd_lightning.analysis.threshold import Threshold
from cd_lightning.assessment.predictions import copied_columns, predictions
from cd_lightning.base.files import write_whole, writing_to
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import counted
from cd_lightning.data.writers import WRITERS, check_fits_xlsx
from cd_lightning.planning.plan import Plan
from cd_lightning.reporting import terminal
from cd_lightning.run_batch import RunBatch
from cd_lightning.tasks import task_for

DEFAULT_NAME = "predictions.csv"


def check_output(path: Path, dataset: str) -> None:
    if path.suffix.lower() not in WRITERS or path.is_dir():
        raise InputError(f"--output is {path}. Pass a file that ends in {', '.join(WRITERS)}.")
    if path.exists() and os.path.exists(dataset) and path.samefile(dataset):
        raise InputError(f"--output would replace the dataset, {path}. Choose another name.")


class PredictionWriter(Callback):
    """Writes all ranks' predictions on rank 0: to `output`, or into the run's folder."""

    def __init__(self, output: Path | None, threshold: Threshold | None = None) -> None:
        self._output = output
        self._threshold = threshold

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: RunBatch, *_: Any, **__: Any
    ) -> None:
        self._path = self._output or Path(trainer.log_dir or trainer.default_root_dir, DEFAULT_NAME)
        self._batch = batch

        def check() -> None:
            if trainer.is_global_zero:
                _check_writable(self._path, batch.plan)

        ProcessGroup.of(trainer).gather(check)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batch = self._batch
        if not trainer.is_global_zero or batch.scored is None:
            return
        trained = batch.scored.info
        scores = batch.scored.scores
        table = predictions(batch.loader, trained, scores, self._threshold)
        write_whole(self._path, WRITERS[self._path.suffix.lower()](table.columns), durable=True)
        task = task_for(trained.settings)
        layer = f"layer {trained.layer_to_predict(batch.layer)}"
        if batch.layer is None:
            layer += " (the peak)" if trained.outcome.best_layer is None else " (as chosen)"
        terminal.show(
            [
                terminal.work(batch.loader.coverage.extraction, trainer.world_size),
                *terminal.warnings(table.notices),
                *terminal.threshold_in_words(self._threshold, task.classes),
                f"The {task.answer_words} at {layer}, for {counted(len(scores.ids), 'row')}",
                f"Saved in {self._path}",
            ]
        )


def _check_writable(path: Path, plan: Plan) -> None:
    """Refuses a file that could not be written, before the LLM runs."""
    if path.suffix.lower() == ".xlsx":
        check_fits_xlsx(copied_columns(plan))
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(0, "Permission denied")
