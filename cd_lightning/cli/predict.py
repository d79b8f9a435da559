"""`cd-lightning predict`: writes each row's label and probability at one layer."""

from dataclasses import replace
from pathlib import Path

from lightning.pytorch.cli import LightningArgumentParser

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
from cd_lightning.config.checks import members
from cd_lightning.config.settings import InMemory
from cd_lightning.data.sources import locate
from cd_lightning.experiments.predict.threshold import Threshold, check_rate, choose_threshold
from cd_lightning.experiments.predict.writer import DEFAULT_NAME, PredictionWriter, check_output
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.plan import Context
from cd_lightning.trainer import rank


class PredictCLI(ConceptDepthCLI):
    """Parses the flags of `test`, and those that only `predict` has."""

    def add_own_arguments(self, parser: LightningArgumentParser) -> None:
        super().add_own_arguments(parser)
        add = parser.add_argument
        add(
            "--layer",
            type=int | None,
            help="The layer whose probe answers, counted from 0. By default the one that the "
            "run chose, or else its peak.",
        )
        add(
            "--false_positive_rate",
            type=float | None,
            help="With two labels, the share of negative rows that may be predicted as "
            "positive, such as 0.05. Its threshold is chosen on the run's own rows. "
            "--data.positive_label names the label to flag.",
        )
        add(
            "--output",
            type=str | None,
            help="The file to write: csv, tsv, xlsx, jsonl or parquet. By default "
            "predictions.csv in a new folder of lightning_logs.",
        )


@worded_errors()
def run(args: list[str]) -> None:
    cli = PredictCLI("predict", args)
    probes = cli.trained_probes()
    probes.layer = cli.config.layer
    metric = probes.settings.metric
    if probes.layer is None and metric not in ("auto", probes.trained.settings.metric):
        probes.layer = probes.trained.peaks.get(metric)
    # Refuses a bad layer before ranks are started.
    layer = probes.trained.layer_to_predict(probes.layer)
    output = Path(cli.config.output).expanduser() if cli.config.output else None
    if output is not None:
        for dataset in members(locate(cli.datamodule.settings.dataset)):
            check_output(output, dataset)
    writer = PredictionWriter(output, _threshold(cli, probes.trained, layer))
    cli.trainer.callbacks.append(writer)  # type: ignore[attr-defined]
    with cli.new_folder(kept_if=DEFAULT_NAME):
        cli.trainer.predict(probes, datamodule=cli.datamodule, return_predictions=False)


def _threshold(cli: ConceptDepthCLI, trained: CheckpointInfo, layer: int) -> Threshold | None:
    """The threshold for any --false_positive_rate, on the one rank that writes the file."""
    rate = cli.config.false_positive_rate
    if rate is None:
        return None
    positive_label = cli.datamodule.settings.positive_label
    check_rate(trained, rate, positive_label)
    if rank() != 0:
        return None
    own_rows = trained.own_rows_beside(cli.datamodule.settings)
    context = replace(Context.of(cli.trainer, InMemory()), group=ProcessGroup(), devices=1)
    return choose_threshold(trained, layer, rate, positive_label, own_rows, context)
