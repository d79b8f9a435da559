"""Whole runs of regression, against scikit-learn on the plain states."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cd_lightning import LayerProbes, compare, load, probe
from cd_lightning.cli import main
from cd_lightning.probes.ridge_training import PENALTIES
from tests.first_letters import CITIES, QUIET, TEXTS, all_states
from tests.processes import all_finished, start_ranks
from tests.run_folders import plan_of, table

BOTH = ["--data.dataset=a.csv", "--data.task=regression", "--data.label_column=[length,north]"]


@pytest.fixture(autouse=True)
def frame():
    north = 100 + all_states()[:, 1, :4].sum(1) + np.random.default_rng(0).normal(size=len(TEXTS))
    rows = pd.DataFrame({"text": TEXTS, "length": map(len, TEXTS), "north": north, "city": CITIES})
    rows.to_csv("a.csv", index=False)
    return rows


def expected(frame, train, test, layer):
    states = all_states()[:, layer]
    targets = frame[["length", "north"]].to_numpy()
    ridge = make_pipeline(StandardScaler(), RidgeCV(PENALTIES, alpha_per_target=True))
    return ridge.fit(states[train], targets[train]).predict(states[test])


def test_a_run_its_weights_and_its_predictions_equal_ridge_cv(frame, fit, command):
    run = load(fit(*BOTH, "--data.folds=none"))
    test = pd.read_csv(run.folder / "test_scores.csv")["id"].to_numpy()
    train = np.setdiff1d(frame.index, test)
    truth = frame[["length", "north"]].to_numpy()[test]
    for layer in range(3):
        theirs = expected(frame, train, test, layer)
        assert run.r2[layer] == pytest.approx(r2_score(truth, theirs), abs=1e-4)
        assert run.r2_interval[layer][0] < run.r2[layer] < run.r2_interval[layer][1]
        exported = all_states()[test, layer] @ run.weight[layer].T.numpy() + run.bias[layer].numpy()
        assert exported == pytest.approx(theirs, abs=1e-3)
    assert (run.metric, run.metric_chance, run.peak.layer) == ("r2", 0, np.argmax(run.r2))
    assert run.concept_depth.layer == np.argmax(np.array(run.r2) >= max(run.r2) / 2)
    assert max(run.control_score) < 0.1 < run.baselines.text
    assert load(command("test", "--ckpt_path", run.folder)).r2 == pytest.approx(run.r2)
    frame[["text"]].to_csv("new.csv")
    folder = command("predict", "--ckpt_path", run.folder, "--data.dataset=new.csv", "--layer=2")
    found = pd.read_csv(folder / "predictions.csv")[["prediction_length", "prediction_north"]]
    assert found.to_numpy()[test] == pytest.approx(theirs, abs=1e-3)


def test_on_another_file_the_targets_are_found_by_name(frame, fit, command):
    run = fit(*BOTH, "--data.limit", 150, "--data.folds=none")
    frame[["north", "text", "length"]].to_csv("b.csv")
    other = load(command("test", "--ckpt_path", run, "--data.dataset", "b.csv"))
    states = torch.tensor(all_states()).transpose(0, 1)
    predicted = LayerProbes.from_run(run)(states).detach()
    unseen = pd.read_csv(other.folder / "test_scores.csv")["id"].to_list()
    truth = frame[["length", "north"]].iloc[unseen]
    assert other.r2[1] == pytest.approx(r2_score(truth, predicted[1, unseen]), abs=1e-4)
    assert other.transfer.n_unseen == len(unseen) == len(frame) - 120


def test_with_folds_each_row_is_predicted_by_probes_that_lacked_it(frame, fit, llama):
    run = load(fit(*BOTH, "--data.folds", 3))
    found = pd.read_csv(run.folder / "test_scores.csv")[["layer_1_target_0", "layer_1_target_1"]]
    parts = plan_of(
        llm=llama, dataset="a.csv", task="regression", label_column=["length", "north"], folds=3
    )
    for part in parts.split.test_parts():
        test = [row.id for row in part]
        theirs = expected(frame, np.setdiff1d(frame.index, test), test, 1)
        assert found.to_numpy()[test] == pytest.approx(theirs, abs=1e-3)


def test_ranks_that_share_groups_and_stream_give_the_numbers_of_one(fit, llama):
    flags = [*BOTH, "--data.group_column=city", "--data.repeats=2"]
    alone = load(fit(*flags))
    all_finished(start_ranks(llama, 2, *flags, "--data.memory_gb=1e-5"))
    shared = load("lightning_logs/version_1")
    assert shared.training.l2 == alone.training.l2
    assert np.allclose(shared.repeats.scores, alone.repeats.scores, atol=1e-6)
    assert compare(alone, shared).peak_score.interval == pytest.approx([0, 0], abs=1e-6)


def test_in_python_the_targets_may_be_a_table_an_array_or_names(frame, llama):
    names, flags = ["length", "north"], {"llm": llama, "task": "regression", **QUIET}
    ways = [(TEXTS, frame[names]), (TEXTS, frame[names].to_numpy()), (frame, names)]
    first, *others = (probe(*each, **flags).r2 for each in ways)
    assert others == [first, first]
    assert probe(TEXTS, frame["north"], **flags).weight.shape == (3, 1, 32)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.probe=mlp", "Leave out --model.probe"),
        ("--model.metric=auc", "no metric of --data.task regression"),
        ("--data.classes=[1,2]", "no classes"),
        ("--data.task=classification", "one column of classes"),
    ],
)
def test_what_does_not_suit_the_task_is_refused_before_the_llm_loads(
    flag, message, fit, monkeypatch
):
    monkeypatch.delattr("cd_lightning.llm.weights.loading.load_llm")
    with pytest.raises(SystemExit, match=message):
        fit(*BOTH, flag)


def test_a_sweep_and_its_report_take_numbers_beside_classes(llama, capsys):
    numbers = "{data.dataset: a.csv, data.task: regression, data.label_column: [length, north]}"
    Path("s.yaml").write_text(f"{{models: [{llama}], datasets: [{numbers}, geography]}}")
    for _ in range(2):
        main(["sweep", "--config", "s.yaml", "--data.limit=120", "--trainer.accelerator=cpu"])
    assert capsys.readouterr().out.count("done before") == 2
    main(["report"])
    assert [row["metric"] for row in table("report/depths.csv")] == ["R²", "accuracy"]
    main(["report", str(next(Path("lightning_logs").glob("s/*/a.csv")))])
    assert Path("report/predicted.pdf").exists()
