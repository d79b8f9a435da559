"""A report with one experiment more."""

import html
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

from cd_lightning import experiments
from cd_lightning.base import style
from cd_lightning.cli import main
from cd_lightning.report.assembly import make_report
from cd_lightning.report.collecting import collect
from cd_lightning.runs.parts import Part
from cd_lightning.stats.curve import Curve
from tests.planted import planted, probed
from tests.report.copies import RISE, store

NORMS = [1.0, 2.0, 4.0, 3.0, 2.0, 1.0]


@dataclass(frozen=True)
class Norms(Part):
    key = "state_norms"
    curves: ClassVar = {"norm": "norm"}

    @classmethod
    def added_to(cls, run, evidence):
        return run.with_part(cls(), [Curve("norm", NORMS)])

    def sentence(self, run):
        return f"The norm peaks at layer {run.curves['norm'].peak}."


def test_a_part_with_a_curve_and_a_sentence_gets_a_section(monkeypatch, without_figures, capsys):
    module = SimpleNamespace(EXPERIMENT=experiments.Experiment(part=Norms))
    monkeypatch.setitem(sys.modules, "cd_lightning.experiments.norms", module)
    monkeypatch.setattr(experiments, "EXPERIMENTS", [*experiments.EXPERIMENTS, "norms"])
    store(run=probed(*planted(RISE, rows=100)))
    main(["report", "logs"])
    assert "State norms: m on cities\nThe norm peaks at layer 2." in capsys.readouterr().out
    page = Path("report/index.html").read_text()
    section = re.search(r'<article id="section-state_norms".*?</article>', page, re.S)[0]
    assert "The norm peaks at layer 2." in html.unescape(section)
    assert "<img" in section

    (section,) = make_report(collect(["logs"])).sections
    with style.house_style():
        _, lower = section.draw().figure.axes
    assert list(lower.lines[0].get_ydata()) == NORMS
