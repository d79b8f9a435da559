"""The transfer matrix and unions, against scikit-learn on the plain states."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cosine
from sklearn.metrics import roc_auc_score

from cd_lightning import InputError, load, probe, transfer
from cd_lightning.cli import main
from cd_lightning.experiments.transfer.figure import _curves_figure, as_matrix
from cd_lightning.experiments.transfer.matrix import transfer_pairs
from tests import tiny
from tests.first_letters import LABELS, QUIET, TEXTS, all_states, logits_of
from tests.oracles import sklearn_probe
from tests.run_folders import assert_equals_sklearn, folds_of, loaded, scores, table
from tests.tables import write_csv

ROWS = {"a.csv": np.arange(140), "b.csv": np.arange(100, 240)}  # They share 40 rows.


@pytest.fixture
def runs(fit):
    write_csv("a.csv", ["text", "label"], [(TEXTS[at], LABELS[at]) for at in ROWS["a.csv"]])
    spelled = [(["no", "yes"][LABELS[at]], TEXTS[at]) for at in ROWS["b.csv"]]
    write_csv("b.csv", ["class", "sentence"], spelled)
    return {
        name: fit("--data.dataset", name, "--model.class_weight=null", "--data.folds=none")
        for name in ROWS
    }


def test_each_runs_probes_are_scored_on_test_rows_that_they_never_saw(runs, monkeypatch):
    monkeypatch.delattr("cd_lightning.llm.weights.loading.load_llm")
    main(["transfer", *map(str, runs.values()), "--output", "out"])
    found = transfer([load(each) for each in runs.values()])
    pd.testing.assert_frame_equal(found, pd.read_csv("out/transfer.csv"))
    tests = {name: ROWS[name][scores(run)[0]] for name, run in runs.items()}
    for row in found.itertuples():
        train = np.setdiff1d(ROWS[row.trained_on], tests[row.trained_on])
        test = np.setdiff1d(tests[row.tested_on], train)
        logits = logits_of(all_states()[:, row.layer], LABELS, train, test)
        assert (row.n_test, row.accuracy) == (len(test), np.mean((logits > 0) == LABELS[test]))
        assert row.auc == pytest.approx(roc_auc_score(LABELS[test], logits))
        assert row.auc_low < row.auc < row.auc_high
        both = (row.trained_on, row.tested_on)
        deviations = all_states()[np.concatenate([tests[name] for name in both]), row.layer].std(0)
        a, b = (load(runs[name]).weight[row.layer, 0].numpy() * deviations for name in both)
        assert row.cosine == pytest.approx(1 - cosine(a, b), abs=1e-4)
    assert found.n_test.min() < 28
    assert Path("out/transfer-curves.pdf").exists()


def test_after_folds_a_shared_row_is_scored_by_the_fold_that_held_it_out(llama):
    flags = {"llm": llama, "root_dir": ".", "class_weight": None, "statistics": False, **QUIET}
    first, second = (probe(np.array(TEXTS)[at], LABELS[at], **flags) for at in ROWS.values())
    known, new = ROWS.values()
    folds = np.full(len(TEXTS), -1)
    folds[known] = folds_of(first.folder)
    for row in transfer([first, second])[3:6].itertuples():
        logits = np.zeros(len(TEXTS))
        ranked = np.zeros(len(TEXTS))
        states = all_states()[:, row.layer]
        moved = states - states[new].mean(0) + states[known].mean(0)
        for fold in range(-1, 5):
            test = new[folds[new] == fold]
            train = known[folds[known] != fold]
            _, theirs = sklearn_probe(states[train], LABELS[train], standardize=True)
            logits[test] = theirs(states[test])
            ranked[test] = theirs(moved[test])
        assert row.n_test == len(new)
        assert row.accuracy == np.mean((logits[new] > 0) == LABELS[new])
        assert row.auc == pytest.approx(roc_auc_score(LABELS[new], ranked[new]), abs=5e-4)


def test_a_rescaled_feature_leaves_the_cosine_as_it_is(tmp_path):
    model = tiny.model()
    with torch.no_grad():
        for layer in model.model.layers:
            layer.post_attention_layernorm.weight[0] /= 1000
            layer.mlp.gate_proj.weight[:, 0] *= 1000
            layer.mlp.up_proj.weight[:, 0] *= 1000
    model.save_pretrained(tiny.save("scaled"))
    cosines = []
    for llm in (tiny.save("plain"), "scaled"):
        flags = {"llm": llm, "root_dir": ".", "statistics": False, "memory_gb": 1e-4, **QUIET}
        runs = [probe(np.array(TEXTS)[at], LABELS[at], **flags) for at in ROWS.values()]
        cosines.append(transfer(runs, memory_gb=1e-4).cosine.tolist())
    assert cosines[1] == pytest.approx(cosines[0], abs=2e-3)


def test_the_curves_have_accuracy_and_auc_with_their_intervals_and_chance(runs):
    pairs = transfer_pairs(list(runs.values()), torch.device("cpu"), False, {})
    panels = _curves_figure(as_matrix(pairs)).axes
    assert [axes.get_ylabel() for axes in panels] == ["Accuracy", "AUC"] * 2
    for axes, metric in zip(panels, ("accuracy", "auc"), strict=False):
        heights = [list(line.get_ydata()) for line in axes.lines]
        for pair, band in zip(pairs[:2], axes.collections, strict=True):
            curve = pair.curves[metric]
            assert curve.values in heights
            assert [curve.chance] * 2 in heights
            assert set(band.get_paths()[0].vertices[:, 1]) == set(np.ravel(curve.interval))


def test_a_report_scores_a_test_run_on_its_unseen_rows_alone(runs, command):
    other = load(command("test", "--ckpt_path", runs["a.csv"], "--data.dataset", "b.csv"))
    main(["report", str(other.folder)])
    row = table("report/table3.csv")[0]
    assert float(row["last"]) == other.accuracy[-1]
    assert other.n_test < len(ROWS["b.csv"])


def test_runs_of_another_llm_or_site_are_refused(runs, fit):
    others = {"site": fit("--data.limit=40", "--data.site=residual")}
    others["LLM"] = fit("--data.limit=40", llm=tiny.save("other", seed=1))
    for part, other in others.items():
        with pytest.raises(InputError, match=f"has another {part}"):
            transfer([runs["a.csv"], other])


def test_runs_whose_states_are_made_otherwise_get_a_warning(runs, fit, caplog):
    transfer(list(runs.values()))
    assert "The runs differ" not in caplog.text
    other = fit("--data.dataset=b.csv", "--data.template=Is it {text}", "--data.pooling=mean")
    transfer([runs["a.csv"], other])
    assert "The runs differ in --data.template and --data.pooling," in caplog.text


def test_a_union_is_trained_on_as_one_dataset(fit, command, monkeypatch, tmp_path):
    write_csv("a.csv", ["text", "label"], zip(TEXTS[:100], LABELS, strict=False))
    write_csv("b.csv", ["class", "sentence"], zip(LABELS[100:] == 1, TEXTS[100:], strict=True))
    run = fit("--data.dataset", "[a.csv,b.csv]")
    assert_equals_sklearn(run, all_states(), LABELS)
    assert load(run).title.endswith("on a.csv + b.csv")
    monkeypatch.chdir(tmp_path.parent)
    again = command("test", "--ckpt_path", run, "--trainer.default_root_dir", tmp_path)
    assert (load(again).auc, load(again).transfer) == (load(run).auc, None)


def test_in_a_union_each_dataset_keeps_its_template_and_its_groups():
    write_csv("a.csv", ["text", "label"], [("Mine.", "true"), ("Yours.", "false")])
    first, *_, last = loaded(["geography", "a.csv"]).rows
    assert first.text.startswith("Judge the statement")
    assert (first.group in first.text, last.text, last.group, last.label) == (
        True,
        "Yours.",
        None,
        0,
    )


def test_two_datasets_in_memory(runs, llama):
    flags = {"llm": llama, "root_dir": ".", "class_weight": None, "folds": None, **QUIET}
    results = [probe(np.array(TEXTS)[rows], LABELS[rows], **flags) for rows in ROWS.values()]
    assert transfer(results).auc.tolist() == transfer(list(runs.values())).auc.tolist()
    with pytest.raises(InputError, match="Pass the Result that probe gave"):
        transfer([each.folder for each in results])


def test_unlike_labels_are_paired_only_on_request(runs, fit):
    rows = [(TEXTS[at], ["spam", "ham"][LABELS[at]]) for at in ROWS["b.csv"]]
    flags = [
        "--data.dataset",
        write_csv("c.csv", ["text", "label"], rows),
        "--model.class_weight=null",
        "--data.folds=none",
    ]
    with pytest.raises(InputError, match=r"unclear which go together.* --match_positive"):
        transfer([runs["a.csv"], by_alphabet := fit(*flags)])
    expected = transfer(list(runs.values())).auc[3:6].to_numpy()
    chosen = transfer([runs["a.csv"], fit(*flags, "--data.positive_label=ham")])
    assert (chosen.auc[3:6] > 0.5).tolist() == (expected > 0.5).tolist()
    assert len(transfer([runs["a.csv"], by_alphabet], match_positive=True)) == 12


def test_groups_that_only_share_a_number_with_another_files_are_not_seen(fit):
    def run(name, first):
        rows = [(TEXTS[first + at], LABELS[first + at], at // 2) for at in range(100)]
        file = write_csv(name, ["text", "label", "pair"], rows)
        return fit("--data.dataset", file, "--data.group_column=pair", "--data.folds=none")

    assert set(transfer([run("a.csv", 0), run("b.csv", 100)]).n_test) == {20}
