"""`cd-lightning sweep`: every model on every dataset in every variant."""

import json
from argparse import ArgumentError, ArgumentParser
from pathlib import Path

from cd_lightning.cli.arguments import CONFIG_FLAGS, about, find_config
from cd_lightning.cli.process import quick_imports
from cd_lightning.config.errors import InputError
from cd_lightning.experiments.sweep.grid import Flags, read_cells, sliced


def run(args: list[str]) -> None:
    asked, for_all = _parser().parse_known_args(args)
    path = Path(find_config(asked.config))
    cells = sliced(read_cells(path), asked.slice)
    for flag in for_all:
        if flag.partition("=")[0] in ("--data.llm", "--data.dataset"):
            raise InputError(f"{flag} would make all cells alike. Change it in {path}.")
    with quick_imports():  # Slow, so the file is checked first.
        from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
        from cd_lightning.experiments.sweep.progress import Sweep

    @worded_errors()
    def parse(flags: Flags) -> ConceptDepthCLI:
        """A cell's `fit`. Flags on the command line override the file's."""
        config = json.dumps(flags, default=str)
        try:
            return ConceptDepthCLI("fit", ["--config", config, *for_all], exit_on_error=False)
        except ArgumentError as error:
            raise InputError(str(error)) from error

    sweep = Sweep(asked.name or path.stem, cells, parse)
    sweep.check_flags()
    with worded_errors():
        if asked.dry_run:
            sweep.preview()
        else:
            sweep.run()


def _parser() -> ArgumentParser:
    epilog = "Any other flag is one of `fit`, such as --trainer.devices, for all cells."
    parser = ArgumentParser(**about("sweep"), epilog=epilog, allow_abbrev=False)
    add = parser.add_argument
    add(*CONFIG_FLAGS, required=True, help="a file, or paper, ablation or laptop")
    add("--name", help="the sweep's folder in lightning_logs; by default the file's")
    add("--slice", default="0/1", metavar="I/N", help="only part I of N, from 0")
    add("--dry_run", "--dry-run", action="store_true", help="list the runs, with tokens and space")
    return parser
