"""The file that `predict` writes: the input's rows, each with its label and probability."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from cd_lightning.analysis.warnings import training_warnings
from cd_lightning.base.files import write_whole, writing_to
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import Settings
from cd_lightning.config.wording import counted, listed, shown
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.table import Table, as_text
from cd_lightning.data.writers import WRITERS, Cell, check_fits_xlsx
from cd_lightning.probes.logits import predictions, probabilities
from cd_lightning.reporting import terminal
from cd_lightning.runs.scored_probes import ScoredProbes

DEFAULT_NAME = "predictions.csv"


def check_output(path: Path, dataset: str) -> None:
    if path.suffix.lower() not in WRITERS or path.is_dir():
        raise InputError(f"--output is {path}. Pass a file that ends in {', '.join(WRITERS)}.")
    if path.exists() and os.path.exists(dataset) and path.samefile(dataset):
        raise InputError(f"--output would replace the dataset, {path}. Choose another name.")


class PredictionFile:
    """The file of predictions. It is checked before the LLM runs, and written after."""

    def __init__(self, path: Path, table: Table, with_input: bool) -> None:
        self.path, self._rows = path, len(table)
        self._columns: dict[str, Sequence[Cell]] = {}
        for at, name in enumerate(table.columns if with_input else []):
            self._add(name or "unnamed", _cells(table.values(at)))
        if path.suffix.lower() == ".xlsx":
            check_fits_xlsx(self._columns)
        with writing_to(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path.parent, os.W_OK):
                raise PermissionError(0, "Permission denied")

    def write(self, ids: Sequence[int], logits: Tensor, run: Settings) -> None:
        """Writes the file. logits: [outputs, those rows]. Any other row stays, with empty cells."""

        def spread(values: Sequence[Cell]) -> list[Cell]:
            by_id = dict(zip(ids, values, strict=True))
            return [by_id.get(row) for row in range(self._rows)]

        ours = {name: spread(values) for name, values in _answers(logits, run).items()}
        theirs, self._columns = self._columns, {"row": range(self._rows), **ours}
        placed = [self._add(name, cells) for name, cells in theirs.items()]
        columns = {name: self._columns[name] for name in ("row", *placed, *ours)}
        write_whole(self.path, WRITERS[self.path.suffix.lower()](columns), durable=True)

    def _add(self, name: str, cells: Sequence[Cell]) -> str:
        while name in self._columns:
            name = f"input_{name}"
        self._columns[name] = cells
        return name


def _answers(logits: Tensor, run: Settings) -> dict[str, list[Cell]]:
    if run.is_regression:
        names = [f"prediction_{target}" for target in run.label_columns]
        return dict(zip(names if len(names) > 1 else ["prediction"], logits.tolist(), strict=True))
    classes = run.classes or []
    names = ["probability"] if len(classes) == 2 else [f"probability_{k}" for k in classes]
    return {
        "prediction": [classes[number] for number in predictions(logits).tolist()],
        **dict(zip(names, probabilities(logits).tolist(), strict=True)),
    }


def _cells(values: list[object]) -> list[Cell]:
    """Numbers stay numbers where the whole column has one kind of them."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({int}, {bool}, {float}):
        return [value if value == value else None for value in values]  # type: ignore[misc]
    return [None if value is None else _text(value) for value in values]


def _text(value: object) -> str:
    text = as_text(value)
    if text is None:
        text = json.dumps(value, ensure_ascii=False, default=lambda odd: type(odd).__name__)
    return text.encode(errors="replace").decode()


class PredictionWriter(Callback):
    """Writes all ranks' predictions on rank 0: to `output`, or into the run's folder."""

    def __init__(self, output: Path | None) -> None:
        self._output = output

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        path = self._output or Path(trainer.log_dir or trainer.default_root_dir, DEFAULT_NAME)
        plan = trainer.datamodule.plan  # type: ignore[attr-defined]

        def prepare() -> None:
            if trainer.is_global_zero:
                self._file = PredictionFile(
                    path, plan.table, not is_confidential(plan.settings.dataset)
                )

        ProcessGroup.of(trainer).gather(prepare)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        scored, asked = cast(ScoredProbes, pl_module.scored), cast(int | None, pl_module.layer)
        loader, classes = trainer.datamodule.loader, scored.info.settings.classes or []  # type: ignore[attr-defined]
        self._file.write(scored.scores.ids, scored.scores.logits[0], scored.info.settings)
        which = f'of "{shown(classes[1])}"' if len(classes) == 2 else "of each label"
        which = f"probability {which}"
        if scored.info.settings.is_regression:
            which = f"predicted {listed(scored.info.settings.label_columns)}"
        layer, rows = f"layer {scored.info.layer_to_predict(asked)}", len(scored.scores.ids)
        if asked is None:
            layer += " (the peak)" if scored.info.outcome.best_layer is None else " (as chosen)"
        untrained = training_warnings(scored.info.outcome.converged, ())
        terminal.show(
            [
                terminal.work(loader.coverage.extraction, trainer.world_size),
                *terminal.warnings([*loader.notices, *untrained]),
                f"The {which} at {layer}, for {counted(rows, 'row')}",
                f"Saved in {self._file.path}",
            ]
        )
