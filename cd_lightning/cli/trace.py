"""`cd-lightning trace`: probes and patches every span and layer."""

import sys
from functools import partial
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.experiments.trace.record import trace_folder
from cd_lightning.experiments.trace.run import (
    DATA_DEFAULTS,
    PROBE_DEFAULTS,
    check_traceable,
    run_trace,
)
from cd_lightning.experiments.trace.summary import trace_summary
from cd_lightning.module import LayerProbes
from cd_lightning.runs import terminal
from cd_lightning.runs.files import CONFIG
from cd_lightning.runs.plan import Context
from cd_lightning.trainer import on_ranks, rank

# The cache is what a stopped trace goes on from, and its probes serve no later command.
_TRAINER_DEFAULTS = {"logger": False, "enable_checkpointing": False}


class TraceCLI(ConceptDepthCLI):
    """Parses the flags of `fit`, with the defaults of a trace."""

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


@worded_errors()
def run(args: list[str]) -> None:
    cli = TraceCLI("trace", args)
    given = cli.datamodule.settings
    check_traceable(given)
    root = cli.trainer.default_root_dir if rank() == 0 else None
    with trace_folder(cli.config.output, root) as folder:
        on_ranks(cli.trainer, partial(_trace, given, cli.model, folder, cli.config_text()))


def _trace(
    given: DataSettings, probes: LayerProbes, folder: Path | None, config: str, trainer: Trainer
) -> None:
    """Runs on each rank. The Trainer gives the devices, and the limit on the probes' iterations."""
    limits = [each for each in (trainer.max_epochs or -1, trainer.max_steps) if each > 0]
    trace = run_trace(
        given,
        probes.settings,
        Context.of(trainer, InMemory()),
        folder,
        optimizer=probes.optimizer_factory,
        most_iterations=min(limits, default=sys.maxsize),
        other_files={CONFIG: config.encode()},
    )
    if trainer.is_global_zero:
        terminal.show(trace_summary(trace))
