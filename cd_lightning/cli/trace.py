"""`cd-lightning trace`: probes and patches every span and layer."""

from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningArgumentParser

from cd_lightning.callbacks.tracing import TraceWriter
from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
from cd_lightning.experiments.tracing import (
    DATA_DEFAULTS,
    PROBE_DEFAULTS,
    SpanDataModule,
    SpanProbes,
)
from cd_lightning.experiments.trainer_defaults import rank
from cd_lightning.runs.files import CONFIG
from cd_lightning.runs.traces import trace_folder

# The cache is what a stopped trace goes on from, and its probes serve no later command.
_TRAINER_DEFAULTS = {"logger": False, "enable_checkpointing": False}


class TraceCLI(ConceptDepthCLI):
    """Parses the flags of `fit`, for the classes of a trace."""

    classes = (SpanProbes, SpanDataModule)

    def add_own_arguments(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--output",
            type=str | None,
            help="The trace's folder. By default a new one in lightning_logs.",
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        sections = {"data": DATA_DEFAULTS, "model": PROBE_DEFAULTS, "trainer": _TRAINER_DEFAULTS}
        for section, defaults in sections.items():
            parser.set_defaults({f"{section}.{name}": value for name, value in defaults.items()})

    def own_callbacks(self) -> list[Callback]:
        return []


@worded_errors()
def run(args: list[str]) -> None:
    cli = TraceCLI("trace", args)
    root = cli.trainer.default_root_dir if rank() == 0 else None
    with trace_folder(cli.config.output, root) as folder:
        config = {CONFIG: cli.config_text().encode()}
        writer = TraceWriter(folder, shows_rows=True, shows_result=True, others=config)
        cli.trainer.callbacks.append(writer)  # type: ignore[attr-defined]
        cli.trainer.fit(cli.model, datamodule=cli.datamodule)
