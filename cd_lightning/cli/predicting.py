"""What `predict` adds to the command line: `--layer`, `--output`, and the writing of the file."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from cd_lightning.base.words import counted, shown
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.reporting import terminal
from cd_lightning.reporting.predictions import DEFAULT_NAME, PredictionFile

if TYPE_CHECKING:
    from cd_lightning.module import LayerProbes
    from cd_lightning.pipeline.planning import Plan


def add_arguments(parser: LightningArgumentParser) -> None:
    parser.add_argument(
        "--layer",
        type=int | None,
        help="The layer whose probe answers, counted from 0. By default the one that the run "
        "chose, or else its peak.",
    )
    parser.add_argument(
        "--output",
        type=str | None,
        help="The file to write: csv, tsv, xlsx, jsonl or parquet. By default predictions.csv in "
        "a new folder of lightning_logs.",
    )


class PredictionWriter(Callback):
    """Rank 0 writes all ranks' rows."""

    def __init__(self, output: Path | None) -> None:
        self._output = output

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._path = self._output or Path(trainer.log_dir or trainer.default_root_dir, DEFAULT_NAME)
        trainer.datamodule.reviewers.append(self._review)  # type: ignore[attr-defined]

    def _review(self, plan: "Plan") -> None:
        assert plan.table is not None
        self._file = PredictionFile(
            self._path, plan.table, not is_confidential(plan.settings.dataset)
        )

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        probes = cast("LayerProbes", pl_module)
        scores, server, classes = probes.scores, probes.server, probes.trained.settings.classes
        self._file.write(scores.ids, scores.logits[0], classes)
        which = f'of "{shown(classes[1])}"' if len(classes) == 2 else "of each label"
        layer = f"layer {probes.chosen_layer()}"
        if probes.layer is None:
            layer += " (the peak)" if probes.trained.outcome.best_layer is None else " (as chosen)"
        terminal.show(
            [
                terminal.work(server.supply.extraction, trainer.world_size),
                *terminal.warnings(server.notices()),
                f"The probability {which} at {layer}, for {counted(len(scores.ids), 'row')}",
                f"Saved in {self._path}",
            ]
        )
