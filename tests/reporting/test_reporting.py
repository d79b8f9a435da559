import csv
import io
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from matplotlib.image import imread

from cd_lightning.analysis.points import depth_points
from cd_lightning.base.errors import InputError, Notice
from cd_lightning.llm.supply import Extraction
from cd_lightning.probes.training import Outcome
from cd_lightning.reporting import terminal
from cd_lightning.reporting.files import Scores, claim_version, write_run
from cd_lightning.reporting.plot import curve_figure
from cd_lightning.reporting.result import Fingerprints, Rank, Result, Settings
from tests.runs import results, scores

ACCURACY = [0.45, 0.6, 0.68, 0.6]
SCORES = Scores([7, 3], torch.tensor([1, 0]), torch.arange(8.0).reshape(4, 2))
RESULT = Result(
    settings=Settings(
        llm=r"模型/$\nonsense$",
        revision=None,
        dataset="cities",
        classes=["false", "true"],
        template="{text}",
        chat_template=False,
        max_tokens=None,
        site="mlp_input",
        pooling="last",
        dtype="float32",
        quantization=None,
        limit=None,
        test_size=0.2,
        group_column="city",
        seed=0,
    ),
    l2=1.0,
    optimizer="StackedLBFGS",
    n_train=8,
    n_test=2,
    accuracy=ACCURACY,
    f1=[None, 0.5, 0.6, 0.7],
    auc=[0.5, 0.6, 0.7, None],
    points=depth_points(ACCURACY),
    state_scale=[1.0] * 4,
    extraction=Extraction(10, 9, 50, 12, 0.5),
    training=Outcome([True, True, True, False], [0.6] * 4, [0, 0, 0, math.inf], 5, 0.1),
    notices=[Notice("not_converged", "Short of the optimum.")],
    fingerprints=Fingerprints("w", "d", "s", "p"),
    versions={"torch": "2"},
    ranks=[Rank("cpu", 9, 8, 2)],
    n_truncated=0,
)


def test_a_runs_files_hold_its_result(tmp_path):
    write_run(tmp_path, RESULT, SCORES)
    run = results(tmp_path)
    promised = {
        "format": 1,
        "llm": RESULT.settings.llm,
        "dataset": "cities",
        "n_layers": 4,
        "n_train": 8,
        "n_test": 2,
        "accuracy": ACCURACY,
        "f1": [None, 0.5, 0.6, 0.7],
        "auc": [0.5, 0.6, 0.7, None],
        "jump": {"layer": 1, "depth": 0.25, "accuracy": 0.6},
        "converge": None,
        "peak": {"layer": 2, "depth": 0.5, "accuracy": 0.68},
        "comprehension": None,
        "saturation": {"layer": 2, "depth": 0.5, "accuracy": 0.68},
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
    assert logits.tolist() == SCORES.logits.tolist()
    assert imread(tmp_path / "curve.png").shape[:2] == (720, 1350)


def test_the_plot_marks_the_points_and_the_unconverged_layers():
    lines = {
        line.get_label(): line.get_xydata().tolist() for line in curve_figure(RESULT).axes[0].lines
    }
    assert lines["Accuracy"] == [[layer, value] for layer, value in enumerate(ACCURACY)]
    assert lines["Jump: layer 1"] == [[1, 0.6]]
    assert lines["Converge: none"] == []
    assert lines["Not converged"] == [[3, 0.6]]


@pytest.mark.parametrize(("encoding", "bar"), [("utf-8", "████"), ("ascii", "####")])
def test_the_table_marks_the_points_in_any_terminal(encoding, bar, tmp_path, monkeypatch):
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, encoding))
    terminal.show(RESULT, tmp_path)
    lines = output.getvalue().decode(encoding).splitlines()
    assert ["1", "0.25", "0.500", "0.600", "0.600", bar, "jump"] in map(str.split, lines)
    assert "This curve has no converge or comprehension point." in lines
    assert lines[-2:] == ["Warning: Short of the optimum.", f"Saved in {tmp_path}"]


def test_runs_that_start_together_get_folders_of_their_own(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(claim_version, [tmp_path / "logs"] * 40)) == list(range(40))


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="default_root_dir"):
        claim_version(tmp_path / "file")
