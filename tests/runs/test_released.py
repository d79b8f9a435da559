"""What a release has stored opens whole. Each folder has a tiny random LLM and a sweep on it."""

import shutil
from pathlib import Path

import pytest

from cd_lightning import compare, load
from cd_lightning.cli import main
from cd_lightning.experiments.paper.difficulty import NamedAnchor
from cd_lightning.report.collecting import collect
from cd_lightning.runs.scores import Projection
from tests.conftest import ROOT
from tests.run_folders import results

RUN = Path("lightning_logs/study/tiny/rows.csv/default")


@pytest.fixture(autouse=True, params=["format-1"])
def released(request, tmp_path):
    shutil.copytree(ROOT / "tests/released" / request.param, tmp_path, dirs_exist_ok=True)


def test_its_results_and_its_anchor_load():
    run = load(RUN)
    study = collect(["lightning_logs"])
    assert run.accuracy == results(RUN)["accuracy"]
    assert run.weight.shape == (2, 1, 16)
    assert Projection.from_csv(run.files["projection.csv"], 2).points.shape == (2, 2, run.n_test)
    assert compare(run, RUN).peak_accuracy.interval == [0, 0]
    (anchor,) = study.of_kind(NamedAnchor)
    assert (anchor.model, anchor.anchor.accuracy) == ("tiny", 1 / 3)


@pytest.mark.parametrize(
    "flags", [("test", "--ckpt_path", RUN), ("fit", "--config", RUN / "config.yaml")]
)
def test_its_checkpoint_and_its_config_give_its_curve_from_its_cache(command, flags):
    again = load(command(*flags))
    assert again.extraction.computed == 0
    for name in ("accuracy", "balanced_accuracy", "f1", "auc"):
        assert getattr(again, name) == pytest.approx(results(RUN)[name], abs=1e-6)


def test_its_sweep_has_nothing_left_to_do(capsys):
    main(["sweep", "--config", "study.yaml"])
    assert capsys.readouterr().out.count("(done before)") == 2
