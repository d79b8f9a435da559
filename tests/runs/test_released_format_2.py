"""Runs of format 2 keep their settings and findings, although the defaults have changed since."""

import json
import shutil
from pathlib import Path

import pytest

from cd_lightning import load
from cd_lightning.cli import main
from cd_lightning.report.collecting import collect
from tests.conftest import ROOT
from tests.run_folders import results

CELLS = Path("lightning_logs/study/tiny/rows.csv")
# Three labels that counted as imbalanced; two targets that shared their λ.
VARIANTS = ["sizes", "numbers", "auc", "edits"]


@pytest.fixture(autouse=True)
def released(tmp_path):
    shutil.copytree(ROOT / "tests/released/format-2", tmp_path, dirs_exist_ok=True)


def stored_files():
    return {path: path.read_bytes() for path in CELLS.rglob("*") if path.is_file()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_load_test_and_the_config_give_what_was_stored(variant, command):
    stored = results(CELLS / variant)
    old = load(CELLS / variant)
    assert (old.verdict.sentence, old.metric) == (stored["verdict"]["sentence"], stored["metric"])
    tested = command("test", "--ckpt_path", old.folder, "--data.cache_dir=cache")
    refitted = command("fit", "--config", old.folder / "config.yaml")
    for again in map(load, (tested, refitted)):
        assert again.metric == old.metric
        assert again.headline.values == pytest.approx(stored[old.metric], abs=1e-6)
        assert (again.settings.standardize, again.settings.class_weight) == (False, None)
        assert (again.training.l2, again.extraction.computed) == (stored["training"]["l2"], 0)


def test_where_auto_once_gave_bfloat16_the_config_and_the_sweep_keep_it(command, capsys):
    """On a GPU it did so for every checkpoint, and this one is in float32."""
    folder = CELLS / "auc"
    stored = results(folder)
    stored["settings"]["dtype"] = "bfloat16"
    (folder / "results.json").write_text(json.dumps(stored))
    assert load(command("fit", "--config", folder / "config.yaml")).settings.dtype == "bfloat16"
    main(["sweep", "--config", "study.yaml", "--slice", "2/5"])
    assert "auc\n" in (printed := capsys.readouterr().out)
    assert "(done before)" in printed


def test_predict_keeps_its_layer(command, capsys):
    run = results(CELLS / "auc")
    assert run["auc"][0] > run["auc"][1]
    command("predict", "--ckpt_path", CELLS / "auc", "--data.dataset=rows.csv")
    assert "at layer 1 " in capsys.readouterr().out


def test_a_sweep_keeps_its_cells_until_it_asks_for_other_settings(capsys):
    before = stored_files()
    main(["sweep", "--config", "study.yaml"])
    printed = capsys.readouterr().out
    assert printed.count("(done before)") == printed.count("an earlier release's defaults") == 5
    assert stored_files() == before
    main(["sweep", "--config", "study.yaml", "--slice", "2/5", "--model.standardize=true"])
    assert load(CELLS / "auc").settings.standardize
    departures = {run.variant: run.departures for run in collect([CELLS]).runs}
    assert ("raw states" in departures["twins"], departures["auc"]) == (True, ["by auc"])


def assert_as_stored(old, command, *flags):
    stored = results(old)
    for arguments in (["test", "--ckpt_path", old], ["fit", "--config", old / "config.yaml"]):
        again = load(command(*arguments, "--trainer.default_root_dir=.", *flags))
        assert again.classes == stored["classes"]
        assert again.headline.values == pytest.approx(stored[stored["metric"]], abs=1e-5)


@pytest.mark.parametrize("name", ["pairs", "years", "subject"])
def test_rows_that_a_new_run_would_read_otherwise_stay_as_they_were(name, command):
    assert_as_stored(Path("doubts", name), command)


@pytest.mark.parametrize(
    ("old", "flags"),
    [
        ("doubts/minus_one", "--data.classes [0,1]"),
        ("doubts/merged", "--data.classes [0,1]"),
        ("doubts/span", "--data.occurrence last"),
        ("doubts/placeholder", "--data.decimal_mark . --data.missing_value none"),
        ("doubts/endings", "--data.answers_are_endings true"),
        (CELLS / "twins", "--data.group_column none"),
    ],
)
def test_a_guess_is_refused_with_the_flag_that_repeats_the_run(old, flags, command):
    with pytest.raises(SystemExit, match=flags.split()[0]):
        command("fit", "--config", Path(old, "config.yaml"))
    assert_as_stored(Path(old), command, *flags.split())
