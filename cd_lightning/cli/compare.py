"""`cd-lightning compare`: the paired difference of two runs' depths."""

import json
from dataclasses import asdict

from cd_lightning.cli.arguments import parser_for
from cd_lightning.runs import terminal


def run(args: list[str]) -> None:
    parser = parser_for("compare")
    parser.add_argument("first", metavar="RUN_A", help="a run's folder")
    parser.add_argument("second", metavar="RUN_B", help="another, with the same test rows")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    asked = parser.parse_args(args)
    from cd_lightning.runs.comparison import compare  # It imports torch.

    found = compare(asked.first, asked.second)
    terminal.show([json.dumps(asdict(found), indent=2) if asked.json else repr(found)])
