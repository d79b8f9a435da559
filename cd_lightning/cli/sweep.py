"""`cd-lightning sweep`: every model on every dataset in every variant."""

import argparse
from pathlib import Path

from cd_lightning.base.errors import InputError
from cd_lightning.cli.configs import find_config
from cd_lightning.cli.grid import read_cells, sliced
from cd_lightning.cli.importing import quick_imports

SUMMARY = "Run `fit` for every model, dataset and variant that a file names."


def run(args: list[str]) -> None:
    asked, extra = _parser().parse_known_args(args)
    path = Path(find_config(asked.config))
    cells = read_cells(path)
    if fixed := [
        each for each in extra if each.partition("=")[0] in ("--data.llm", "--data.dataset")
    ]:
        raise InputError(f"{fixed[0]} would make all cells alike. Change it in {path}.")
    cells = sliced(cells, asked.slice)
    with quick_imports():
        from cd_lightning.cli.sweeping import Sweep
    sweep = Sweep(asked.name or path.stem, cells, extra)
    sweep.check_flags()
    if asked.dry_run:
        sweep.preview()
    else:
        sweep.run()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cd-lightning sweep",
        description=SUMMARY,
        epilog="Any other flag is one of `fit`, such as --trainer.devices, for all cells.",
        allow_abbrev=False,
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
