"""`cd-lightning predict`: writes each row's label and probability at one layer."""

from pathlib import Path

from cd_lightning.analysis.threshold import Threshold
from cd_lightning.assessment.out_of_fold import check_rate, choose_threshold
from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
from cd_lightning.config.checks import members
from cd_lightning.config.settings import InMemory
from cd_lightning.data.sources import locate
from cd_lightning.experiments.predict import DEFAULT_NAME, PredictionWriter, check_output
from cd_lightning.experiments.trainer_defaults import rank
from cd_lightning.runs.checkpoints import CheckpointInfo


@worded_errors()
def run(args: list[str]) -> None:
    cli = ConceptDepthCLI("predict", args)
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
    check_rate(trained, rate)
    if rank() != 0:
        return None
    own_rows = trained.own_rows_beside(cli.datamodule.settings)
    device = cli.trainer.strategy.root_device
    progress = cli.trainer.progress_bar_callback is not None
    return choose_threshold(trained, layer, rate, own_rows, InMemory(), device, progress)
