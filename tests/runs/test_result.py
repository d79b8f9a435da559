import base64
import csv
import io
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from cd_lightning import load
from cd_lightning.config.errors import InputError
from cd_lightning.runs import terminal
from cd_lightning.runs.figure import curve_figure
from cd_lightning.runs.files import claim_version, write_run
from cd_lightning.runs.migrations import MIGRATIONS
from tests.report.examples import ACCURACY, RESULT, SCORES
from tests.run_folders import results, scores

pytestmark = pytest.mark.draws


def test_a_runs_files_hold_its_result(tmp_path):
    write_run(tmp_path, RESULT, {})
    run = results(tmp_path)
    promised = {
        "format": 1 + len(MIGRATIONS["run"]),
        "llm": RESULT.settings.llm,
        "dataset": "cities",
        "n_layers": 4,
        "n_train": 8,
        "n_test": 2,
        "accuracy": ACCURACY,
        "f1": [None, 0.5, 0.6, 0.7],
        "auc": [0.5, 0.6, 0.7, None],
        "jump": {"layer": 1, "depth": 0.25, "accuracy": 0.6, "interval": None, "share": None},
        "converge": None,
        "peak": {"layer": 2, "depth": 0.5, "accuracy": 0.68, "interval": None, "share": None},
        "comprehension": None,
        "saturation": {"layer": 2, "depth": 0.5, "accuracy": 0.68, "interval": None, "share": None},
        "classes": ["false", "true"],
        "positive_label": "true",
        "state_scale": [1.0] * 4,
        "warnings": [{"code": "not_converged", "message": "Short of the optimum."}],
    }
    assert {key: run[key] for key in promised} == promised
    assert run["extraction"].items() >= {"prompts": 10, "computed": 9, "tokens": 50}.items()
    assert run["training"]["gap"][3] is None
    assert run["settings"].items() >= {"l2": 1.0, "site": "mlp_input", "seed": 0}.items()
    assert run["provenance"]["fingerprints"] == {
        "weights": "w",
        "tokenizer": "t",
        "data": "d",
        "split": "s",
        "prompts": "p",
    }

    with (tmp_path / "layers.csv").open() as file:
        layers = list(csv.DictReader(file))
    assert [row["points"] for row in layers] == ["", "jump", "peak saturation", ""]
    assert [row["f1"] for row in layers] == ["", "0.5", "0.6", "0.7"]
    ids, labels, logits = scores(tmp_path)
    assert (ids.tolist(), labels.tolist()) == ([7, 3], [1, 0])
    assert logits.tolist() == SCORES.outputs[:, 0].tolist()


def test_the_plot_marks_the_concept_depth_and_the_unconverged_layers():
    lines = {
        line.get_label(): line.get_xydata().tolist() for line in curve_figure(RESULT).axes[0].lines
    }
    assert lines["Accuracy"] == [[layer, value] for layer, value in enumerate(ACCURACY)]
    assert lines["Concept depth"] == [[1, 0.6]]
    assert lines["Not converged"] == [[3, 0.6]]


@pytest.mark.parametrize(
    ("encoding", "bars"),
    [("utf-8", ["      ▄▄▄▄▄▄", "▆▆▆▆▆▆██████▆▆▆▆▆▆"]), ("ascii", ["      ######", "#" * 18])],
)
def test_the_curve_is_drawn_in_any_terminal(encoding, bars, tmp_path, monkeypatch):
    """Four lines go from 0.5 to 1, so 0.6 fills 6 eighths of one, and 0.68 one and a half."""
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, encoding))
    terminal.show(terminal.summary(replace(RESULT, folder=tmp_path)))
    assert output.getvalue().decode(encoding).splitlines()[-12:] == [
        "Accuracy by layer (chance is 0.50):",
        " 1.00 |",
        "      |",
        f"      |      {bars[0]}",
        f" 0.50 |      {bars[1]}",
        "layer  0     1     2     3",
        "             ^ concept depth",
        "Points of Jin et al.: jump at layer 1, no converge point.",
        f"Saved in {tmp_path}",
        "Warning: Short of the optimum.",
        "",
        "The labels can be read from layer 1 of 4, where accuracy is 0.60.",
    ]


def test_runs_that_start_together_get_folders_of_their_own(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(claim_version, [tmp_path / "logs"] * 40)) == list(range(40))


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="default_root_dir"):
        claim_version(tmp_path / "file")


def test_a_result_is_loaded_as_it_was_written(tmp_path):
    write_run(tmp_path, RESULT, {})
    assert load(tmp_path) == load(tmp_path / "results.json") == RESULT
    assert load(tmp_path).folder == tmp_path
    with pytest.raises(InputError, match=r"lacks its probes\.safetensors"):
        _ = load(tmp_path).weight


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "newer cd_lightning"),
        ({"accuracy": ["high"]}, r"damaged: .*accuracy\.values\.0"),
        ({"settings": None}, "damaged: .*settings"),
    ],
)
def test_a_result_that_cannot_be_read_is_refused(change, message, tmp_path):
    write_run(tmp_path, RESULT, {})
    (tmp_path / "results.json").write_text(json.dumps(results(tmp_path) | change))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_loading_the_folder_of_all_runs_names_one(tmp_path):
    write_run(tmp_path / "lightning_logs/version_7", RESULT, {})
    with pytest.raises(InputError, match=r"like .*version_7"):
        load(tmp_path / "lightning_logs")


def test_a_notebook_shows_the_curve_and_the_users_text_as_text():
    page = RESULT._repr_html_()
    assert "&lt;b&gt;text&lt;/b&gt;" in page
    assert "<b>" not in page
    assert "<td>jump</td><td>1</td><td>0.25</td><td>0.600</td>" in page
    assert "Short of the optimum." in page
    picture = base64.b64decode(page.split("base64,")[1].split('"')[0])
    assert imread(io.BytesIO(picture)).shape[:2] == (459, 515)
    assert "jump at layer 1" in repr(RESULT)
    assert RESULT.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_result_becomes_a_dataframe_and_draws_into_given_axes():
    frame = RESULT.to_dataframe()
    assert frame["accuracy"].tolist() == ACCURACY
    assert frame["f1"].isna().tolist() == [True, False, False, False]
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert RESULT.plot(right) is figure
    assert right.lines
    assert not left.lines


def test_a_reader_that_has_gone_does_not_end_the_run(monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        monkeypatch.setattr("sys.stdout", pipe)
        terminal.show(["lost"])
        assert os.path.samestat(os.fstat(writing), os.stat(os.devnull))
