"""docs/tutorial.md, run as it stands."""

import re
import shlex
from pathlib import Path

import pytest

from tests.run_folders import results

pytestmark = [pytest.mark.real, pytest.mark.draws]


def test_the_tutorial_gives_the_verdict_and_the_methods_that_it_quotes(command):
    page = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    exec(blocks["python"], {})
    folder = command(*shlex.split(blocks["console"].splitlines()[0])[2:])
    quoted = " ".join(page.replace("\n>", "").split())

    def without_intervals(text):  # One row that rounds the other way can move them.
        return re.sub(r" \([^)]*\)|\d\.\d\d", "", text)

    assert without_intervals(results(folder)["verdict"]["sentence"]) in without_intervals(quoted)
    methods = (folder / "methods.txt").read_text().strip()
    assert without_intervals(methods) in without_intervals(quoted)
    assert (folder / "curve.pdf").exists()
