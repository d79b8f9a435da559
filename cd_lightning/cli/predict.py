"""`cd-lightning predict`: writes each row's label and probability at one layer."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

from lightning.pytorch.cli import LightningArgumentParser

from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
from cd_lightning.config.checks import members
from cd_lightning.data.sources import locate
from cd_lightning.experiments.predict.question import Question
from cd_lightning.experiments.predict.writer import DEFAULT_NAME, PredictionWriter, check_output
from cd_lightning.llm.saved import reusing_llms


class PredictCLI(ConceptDepthCLI):
    """Parses the flags of `test`, and those that only `predict` has."""

    def add_own_arguments(self, parser: LightningArgumentParser) -> None:
        super().add_own_arguments(parser)
        add = parser.add_argument
        add(
            "--layer",
            type=int | None,
            help="The layer whose probe is used, counted from 0. By default the one that the "
            "run chose by cross-validation, or else the one with the highest score.",
        )
        add(
            "--false_positive_rate",
            type=float | None,
            help="With two labels, the share of negative rows that may be predicted as "
            "positive, such as 0.05. Its threshold is chosen on --negatives, or else on the run's "
            "own rows. --data.positive_label names the label to flag.",
        )
        add(
            "--negatives",
            type=str | None,
            help="A file of negative rows like the new ones, which set the threshold for "
            "--false_positive_rate. Rows that are scored by windows need it.",
        )
        add(
            "--window",
            type=int | None,
            help="Score each row by its highest-scoring window of this many tokens. It needs a "
            "linear probe with mean pooling. By default only rows far longer than any training "
            "row are scored so, in windows as long as the median training row's span.",
        )
        add(
            "--page",
            type=str | None,
            help="Also write this HTML file: the highest-scoring rows, with shaded tokens.",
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
    probes.window = cli.config.window
    given = cli.datamodule.settings
    datasets = [given.dataset]
    negatives = None
    if cli.config.negatives:
        negatives = replace(given, dataset=cli.config.negatives, subset=None, limit=None), None
        datasets.append(cli.config.negatives)
    # All of this is checked before ranks are started.
    question = Question(
        layer=probes.trained.layer_to_predict(probes.layer),
        window=probes.window,
        rate=cli.config.false_positive_rate,
        negatives=negatives,
        page=Path(cli.config.page).expanduser() if cli.config.page else None,
    )
    question.check(probes.trained, given)
    output = Path(cli.config.output).expanduser() if cli.config.output else None
    if output is not None:
        for dataset in chain(*(members(locate(each)) for each in datasets)):
            check_output(output, dataset)
    cli.trainer.callbacks.append(PredictionWriter(output, question))  # type: ignore[attr-defined]
    with cli.new_folder(kept_if=DEFAULT_NAME), reusing_llms():
        cli.trainer.predict(probes, datamodule=cli.datamodule, return_predictions=False)
