"""`cd-lightning predict`: writes each row's label and probability at one layer."""

from pathlib import Path

from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
from cd_lightning.config.checks import members
from cd_lightning.data.sources import locate
from cd_lightning.experiments.predict import DEFAULT_NAME, PredictionWriter, check_output


@worded_errors()
def run(args: list[str]) -> None:
    cli = ConceptDepthCLI("predict", args)
    probes = cli.trained_probes()
    probes.layer = cli.config.layer
    metric = probes.settings.metric
    if probes.layer is None and metric not in ("auto", probes.trained.settings.metric):
        probes.layer = probes.trained.peaks.get(metric)
    probes.trained.layer_to_predict(probes.layer)  # Refused now, before there are ranks to start.
    if output := cli.config.output and Path(cli.config.output).expanduser():
        for dataset in members(locate(cli.datamodule.settings.dataset)):
            check_output(output, dataset)
    cli.trainer.callbacks.append(PredictionWriter(output or None))  # type: ignore[attr-defined]
    with cli.new_folder(kept_if=DEFAULT_NAME):
        cli.trainer.predict(probes, datamodule=cli.datamodule, return_predictions=False)
