"""The file that `predict` writes: the input's rows, each with its label and probability."""

import os
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from cd_lightning.base.files import write_whole, writing_to
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import counted
from cd_lightning.data.writers import WRITERS, check_fits_xlsx
from cd_lightning.datamodule import data_of
from cd_lightning.experiments.predict.table import copied_columns, predictions
from cd_lightning.experiments.predict.threshold import Threshold, threshold_in_words
from cd_lightning.module import LayerProbes
from cd_lightning.runs import terminal
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.severity import grave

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

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._path = self._output or Path(trainer.log_dir or trainer.default_root_dir, DEFAULT_NAME)
        data_of(trainer).before_extraction.append(self._check_writable)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, LayerProbes)
        if not trainer.is_global_zero:
            return
        states = data_of(trainer).extract()
        trained = pl_module.trained
        scores = pl_module.predicted
        table = predictions(states, trained, scores, self._threshold)
        write_whole(self._path, WRITERS[self._path.suffix.lower()](table.columns), durable=True)
        task = table.task
        layer = f"layer {trained.layer_to_predict(pl_module.layer)}"
        if pl_module.layer is None:
            layer += " (the peak)" if trained.outcome.best_layer is None else " (as chosen)"
        unsaid = [each for each in grave(table.notices) if each not in states.plan.notices]
        terminal.show(
            [
                terminal.work(states.coverage.extraction, trainer.world_size),
                *terminal.warnings(unsaid),
                *threshold_in_words(self._threshold, task.classes),
                f"The {task.answer_words} at {layer}, for {counted(len(scores.ids), 'row')}",
                f"Saved in {self._path}",
            ]
        )

    def _check_writable(self, plan: Plan) -> None:
        plan.context.group.on_first(lambda: _check_writable(self._path, plan))


def _check_writable(path: Path, plan: Plan) -> None:
    """Refuses a file that could not be written, before the LLM runs."""
    if path.suffix.lower() == ".xlsx":
        check_fits_xlsx(copied_columns(plan))
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(0, "Permission denied")
