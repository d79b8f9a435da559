"""`cd-lightning transfer`: each run's probes on each run's test rows."""

from pathlib import Path

from cd_lightning.base.devices import find_device
from cd_lightning.cli.arguments import parser_for
from cd_lightning.config.wording import aligned, shown
from cd_lightning.experiments.transfer.figure import Pair, as_matrix
from cd_lightning.experiments.transfer.matrix import transfer_pairs, write_transfer
from cd_lightning.runs import terminal
from cd_lightning.trainer import set_up_logging


def run(args: list[str]) -> None:
    set_up_logging()
    parser = parser_for("transfer")
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="folders that fit wrote, on one LLM and site")
    add("--output", default="transfer", help="the folder to write; by default transfer")
    add("--device", help="for any states that the cache has lost; by default a GPU, if any")
    add(
        "--match_positive",
        type=bool,
        default=False,
        help="if the runs' labels have different names, match their positive labels",
    )
    for name in ("data_dir", "cache_dir"):
        add(f"--data.{name}", metavar="FOLDER", help="by default that of each run")
    add("--data.trust_remote_code", type=bool, help="as in fit")
    asked = parser.parse_args(args)
    flags = {name: value for name, value in vars(asked.data).items() if value is not None}
    pairs = transfer_pairs(asked.runs, find_device(asked.device), True, flags, asked.match_positive)
    output = Path(asked.output)
    write_transfer(output.expanduser(), pairs)
    matrix = as_matrix(pairs)
    rows = [["trained on", "layer", *(shown(pair.tested_on, 20) for pair in matrix[0])]]
    for row in matrix:
        rows.append([shown(row[0].trained_on), str(row[0].layer), *map(_cell, row)])
    title = (
        "Accuracy (and AUC) on each dataset. A row's layer is its concept depth, or else its peak:"
    )
    terminal.show([title, "", *aligned(rows, "<"), "", f"Saved in {output}"])


def _cell(pair: Pair) -> str:
    accuracy = pair.curves["accuracy"].values[pair.layer]
    auc = pair.curves["auc"].values[pair.layer]
    if accuracy is None:
        return "no rows"
    if auc is None:
        return f"{accuracy:.2f}"
    return f"{accuracy:.2f} ({auc:.2f})"
