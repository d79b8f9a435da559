"""The file that `predict` writes: the input's rows, each with its label and probability."""

import os
from functools import partial
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from cd_lightning.base.files import write_whole
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import counted
from cd_lightning.data.writers import WRITERS, check_fits_xlsx
from cd_lightning.datamodule import data_of
from cd_lightning.experiments.predict.page import page_of
from cd_lightning.experiments.predict.question import Question, check_writable
from cd_lightning.experiments.predict.table import copied_columns, predictions
from cd_lightning.experiments.predict.threshold import Threshold, threshold_in_words
from cd_lightning.experiments.predict.tokens import piece_limit
from cd_lightning.experiments.predict.windows import scan_of
from cd_lightning.module import LayerProbes
from cd_lightning.runs import terminal
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.severity import grave
from cd_lightning.runs.states import StateLoader

DEFAULT_NAME = "predictions.csv"


def check_output(path: Path, dataset: str) -> None:
    if path.suffix.lower() not in WRITERS or path.is_dir():
        raise InputError(f"--output is {path}. Pass a file that ends in {', '.join(WRITERS)}.")
    if path.exists() and os.path.exists(dataset) and path.samefile(dataset):
        raise InputError(f"--output would replace the dataset, {path}. Choose another name.")


class PredictionWriter(Callback):
    """Writes all ranks' predictions on rank 0: to `output`, or into the run's folder."""

    def __init__(self, output: Path | None, question: Question) -> None:
        self._output = output
        self._question = question
        self._threshold: Threshold | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._path = self._output or Path(trainer.log_dir or trainer.default_root_dir, DEFAULT_NAME)
        data_of(trainer).before_extraction.append(partial(self._prepare, trainer))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, LayerProbes)
        states = data_of(trainer).extract()
        plan = states.plan
        question = self._question
        scores = pl_module.predicted
        table = predictions(states, pl_module.trained, scores, self._threshold)
        if trainer.is_global_zero:
            content = WRITERS[self._path.suffix.lower()](table.columns)
            write_whole(self._path, content, durable=True)
        saved = f"Saved in {self._path}"
        if question.page:
            page = page_of(plan, pl_module.stack, question.layer, scores, table)
            if trainer.is_global_zero:
                write_whole(question.page, page, durable=True)
            saved += f" and {question.page}"
        if not trainer.is_global_zero:
            return
        layer = f"layer {question.layer}"
        if pl_module.layer is None:
            is_peak = pl_module.trained.outcome.best_layer is None
            layer += " (the peak)" if is_peak else " (as chosen)"
        unsaid = [each for each in grave(table.notices) if each not in plan.notices]
        terminal.show(
            [
                *_work(states),
                *terminal.warnings(unsaid),
                *threshold_in_words(self._threshold, table.task.classes),
                f"The {table.task.answer_words} at {layer}, for {counted(len(scores.ids), 'row')}",
                saved,
            ]
        )

    def _prepare(self, trainer: Trainer, plan: Plan) -> None:
        """Refuses a file that could not be written, before the LLM runs."""
        if self._path.suffix.lower() == ".xlsx":
            plan.context.group.on_first(lambda: check_fits_xlsx(copied_columns(plan)))
        plan.context.group.on_first(lambda: check_writable(self._path))
        probes = trainer.lightning_module
        assert isinstance(probes, LayerProbes)
        with data_of(trainer).stopping_at_once():
            self._threshold = self._question.prepare(plan, probes.stack)


def _work(states: StateLoader) -> list[str]:
    """The lines on what went through the LLM."""
    plan = states.plan
    lines = [terminal.work(states.coverage.extraction, states.group.size)] if plan.keys else []
    scan = scan_of(plan)
    if not scan.rows:
        return lines
    lengths = [len(prompt.ids) for prompt in scan.rows.values()]
    line = (
        f"Scanned: {counted(len(lengths), 'row')} ({sum(lengths):,} tokens), in windows of "
        f"{counted(scan.size, 'token')}"
    )
    limit = piece_limit(plan)
    if in_pieces := sum(length > limit for length in lengths if limit):
        line += f". {in_pieces:,} went in overlapping pieces of {limit:,} tokens"
    return lines + terminal.wrapped([line])
