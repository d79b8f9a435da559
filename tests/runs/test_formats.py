import json

import pytest

from cd_lightning import InputError, LayerProbes, load
from cd_lightning.experiments.paper.anchor.record import load_anchor
from cd_lightning.runs.cell_names import CellNames
from cd_lightning.runs.files import write_run
from cd_lightning.runs.migrations import MIGRATIONS
from tests.conftest import ROOT

RUN = ROOT / "tests/released/format-1/lightning_logs/study/tiny/rows.csv/default"


def test_a_step_in_the_table_migrates_an_old_run_once(monkeypatch, tmp_path):
    before = load(RUN)
    steps = MIGRATIONS["run"]
    monkeypatch.setitem(
        MIGRATIONS, "run", [*steps, lambda old: old | {"n_test": old["n_test"] + 1}]
    )
    after = load(RUN)
    assert after.n_test == before.n_test + 1
    write_run(tmp_path, after, {})
    assert json.loads((tmp_path / "results.json").read_text())["format"] == len(steps) + 2
    assert load(tmp_path) == after
    monkeypatch.setitem(MIGRATIONS, "run", steps)
    with pytest.raises(InputError, match="from a newer cd_lightning"):
        load(tmp_path)


def test_checkpoints_anchors_and_cells_go_through_the_table_too(monkeypatch):
    changes = {
        "checkpoint": {"llm_location": "new"},
        "anchor": {"llm": "new"},
        "cell": {"model": "new"},
    }
    for kind, change in changes.items():
        monkeypatch.setitem(MIGRATIONS, kind, [lambda old, change=change: old | change])
    assert LayerProbes.from_run(RUN).trained.llm_location == "new"
    assert load_anchor(RUN.with_name("anchor")).llm == CellNames.read(RUN).model == "new"
