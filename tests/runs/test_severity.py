import re

from cd_lightning.config.errors import Notice
from cd_lightning.runs import terminal
from cd_lightning.runs.severity import warning_kinds
from tests.conftest import ROOT


def test_every_documented_warning_has_a_place():
    table = (
        (ROOT / "docs/reference/results.md")
        .read_text()
        .partition("| Warning |")[2]
        .partition("\n\n")[0]
    )
    codes = re.findall("`(.*?)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.M)))
    assert sorted(codes) == sorted(warning_kinds())


def test_the_gravest_is_printed_first():
    codes = ["slow_path", "few_test_rows", "below_chance"]
    printed = terminal.warnings([Notice(code, code) for code in codes])
    assert printed == [f"Warning: {code}" for code in reversed(codes)]
