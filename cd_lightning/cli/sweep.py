"""`cd-lightning sweep`: every model on every dataset in every variant."""

from pathlib import Path

from jsonargparse import ArgumentParser

from cd_lightning.cli.arguments import CONFIG_FLAGS, find_config, parser_for, split_flags
from cd_lightning.cli.process import quick_imports
from cd_lightning.config.errors import InputError
from cd_lightning.experiments.grid import read_cells, sliced

_SWITCHES = ("--dry_run", "--dry-run", "-h", "--help")


def run(args: list[str]) -> None:
    own, extra = split_flags(args, (*CONFIG_FLAGS, "--name", "--slice"), _SWITCHES)
    asked = _parser().parse_args(own)
    path = Path(find_config(asked.config))
    cells = read_cells(path)
    fixed = [flag for flag in extra if flag.partition("=")[0] in ("--data.llm", "--data.dataset")]
    if fixed:
        raise InputError(f"{fixed[0]} would make all cells alike. Change it in {path}.")
    cells = sliced(cells, asked.slice)
    with quick_imports():
        from cd_lightning.cli.sweep_progress import Sweep
    sweep = Sweep(asked.name or path.stem, cells, extra)
    sweep.check_flags()
    if asked.dry_run:
        sweep.preview()
    else:
        sweep.run()


def _parser() -> ArgumentParser:
    parser = parser_for(
        "sweep", epilog="Any other flag is one of `fit`, such as --trainer.devices, for all cells."
    )
    parser.add_argument(
        "-c", "--config", required=True, help="a file, or paper, ablation or laptop"
    )
    parser.add_argument(
        "--name", help="the sweep's folder in lightning_logs; by default the file's"
    )
    parser.add_argument("--slice", default="0/1", metavar="I/N", help="only part I of N, from 0")
    parser.add_argument(
        "--dry_run", "--dry-run", action="store_true", help="list the cells, with tokens and space"
    )
    return parser
