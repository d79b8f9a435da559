"""Cross-validation as the default for few rows, and what its probes can be tested on."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from cd_lightning import InputError, LayerProbes, load
from cd_lightning.cli import main
from cd_lightning.data.examples import Example
from cd_lightning.data.split import folds_if_few, shuffled_labels
from cd_lightning.runs.scores import stored_scores
from cd_lightning.stats.metrics import measure
from tests import tiny
from tests.conftest import ROOT
from tests.first_letters import CITIES, LABELS, TEXTS, all_states, file_flags, logits_of, words
from tests.oracles import sklearn_probe
from tests.planted import planted, probed
from tests.run_folders import folds_of, plan_of, scores
from tests.tables import write_csv


@pytest.mark.parametrize(
    ("rows", "group_size", "has_folds"),
    [
        (1999, 1, True),
        (2000, 1, False),
        (3998, 2, True),
        (4000, 2, False),
        (4999, 10, True),
        (5000, 10, False),
        (50, 10, True),
        (40, 10, False),
    ],
)
def test_auto_is_five_folds_for_few_rows_in_enough_groups(rows, group_size, has_folds):
    examples = [Example(at, (str(at),), at % 2, str(at // group_size)) for at in range(rows)]
    folds = folds_if_few(examples, 0, {at: at for at in range(rows)})
    assert set(folds.values()) == set(range(5 if has_folds else 0))


@pytest.mark.parametrize(
    ("flags", "folds", "test_size", "n_test"),
    [
        ({}, 5, None, 100),
        ({"folds": 2}, 2, None, 100),
        ({"folds": "none"}, None, 0.2, 20),
        ({"folds": None}, None, 0.2, 20),
        ({"test_size": 0.2}, None, 0.2, 20),
        ({"repeats": 2}, None, 0.2, 20),
        ({"split_column": "side"}, None, None, 30),
    ],
)
def test_any_flag_that_asks_for_one_split_gets_it(flags, folds, test_size, n_test):
    states, labels = planted([1], rows=100)
    rows = pd.DataFrame({"text": map(str, range(100)), "side": ["test"] * 30 + ["train"] * 70})
    run = probed(states, labels, texts=rows, statistics=False, **flags)
    assert (run.settings.folds, run.settings.test_size, run.n_test) == (folds, test_size, n_test)


def test_a_label_in_one_group_leaves_one_split():
    states, labels = planted([1], rows=100)
    labels[:6] = 2
    assert (
        probed(states, labels, groups=np.arange(100) // 6, statistics=False).settings.folds is None
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"folds": 5, "test_size": 0.2}, "Leave out"),
        ({"folds": 1}, "none for one split"),
        ({"folds": "five"}, "none for one split"),
        ({"folds": 2.5}, "none for one split"),
    ],
)
def test_folds_that_cannot_be_meant_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        probed(*planted([1], rows=100), **flags)


def test_the_papers_configs_keep_its_split():
    configs = {path.stem: yaml.safe_load(path.read_text()) for path in ROOT.glob("configs/*.yaml")}
    assert configs["gemma2b_stsa"]["data"]["folds"] == "none"
    assert [configs[name]["flags"]["data.folds"] for name in ("paper", "ablation")] == ["none"] * 2


def test_a_sweep_makes_a_cell_again_when_its_one_split_is_no_longer_asked_for(llama, capsys):
    Path("study.yaml").write_text(f"{{models: [{llama}], datasets: [geography]}}")
    flags = ["sweep", "--config", "study.yaml", "--data.limit=40", "--model.statistics=false"]
    for more, is_done in (["--data.folds=none"], False), ([], False), (["--data.folds=5"], True):
        main([*flags, *more])
        assert ("done before" in capsys.readouterr().out) == is_done


@pytest.fixture
def run(fit):
    return fit(*words(file_flags() | {"folds": "auto"}), "--model.class_weight=null")


def test_the_control_is_fitted_on_the_first_fold_alone(run, llama):
    folds = folds_of(run)
    parts = plan_of(llm=llama, **file_flags() | {"folds": 5}).split.test_parts()
    moved = shuffled_labels(parts, 0)
    shuffled = np.array([moved[row] for row in range(len(TEXTS))])
    assert len(LayerProbes.from_run(run).stack.weight) == 1 + 5 + 1
    for layer, found in enumerate(load(run).control_accuracy):
        logits = logits_of(all_states()[:, layer], shuffled, folds != 0, folds == 0)
        assert found == np.mean((logits > 0) == shuffled[folds == 0])


def test_a_row_of_a_known_group_is_scored_by_the_fold_that_held_that_out(run, command):
    folds = folds_of(run)
    other_fold = int(np.argmax(folds != folds[0]))
    rows = [
        (f"{text}!", y, city.upper()) for text, y, city in zip(TEXTS, LABELS, CITIES, strict=True)
    ]
    rows += [("Of no known city.", 1, "Atlantis"), (TEXTS[0], LABELS[0], "")]
    expected_folds = [*folds, -1, folds[0]]
    # Every fold has trained on the prompt of this row, or on its group.
    seen_by_all = (TEXTS[0], LABELS[0], CITIES[other_fold])
    file = write_csv("b.csv", ["text", "label", "city"], [*rows, seen_by_all])
    tested = load(command("test", "--ckpt_path", run, "--data.dataset", file))
    ids, _, logits = scores(tested.folder)
    assert ids.tolist() == list(range(len(rows)))
    assert (tested.transfer.n_held_out, tested.control_accuracy) == (len(rows) - 1, None)
    assert "241 share a group or a prompt" in tested.methods
    states = tiny.states([row[0] for row in rows])[:, 2]
    for fold in range(-1, 5):
        known = folds != fold
        _, theirs = sklearn_probe(all_states()[known, 2], LABELS[known], standardize=True)
        own = np.equal(expected_folds, fold)
        assert logits[2, own] == pytest.approx(theirs(states[own]), abs=5e-3)


def test_the_auc_on_other_rows_follows_from_the_stored_logits_and_offsets(fit, command):
    def rows(name, form):
        texts = [form.format(text) for text in TEXTS]
        return write_csv(name, ["text", "label", "city"], zip(texts, LABELS, CITIES, strict=True))

    run = fit("--data.dataset", rows("a.csv", "{}"), "--data.group_column=city")
    other = rows("b.csv", "Die Stadt, die wir meinen: {}")
    tested = load(command("test", "--ckpt_path", run, "--data.dataset", other))
    _, labels, logits = scores(tested.folder)
    offsets = pd.read_csv(tested.folder / "test_scores.csv").filter(like="offset").to_numpy().T
    assert tested.auc == pytest.approx([roc_auc_score(labels, each) for each in logits - offsets])
    assert measure(stored_scores(tested), ["auc"])["auc"].values == pytest.approx(tested.auc)
    assert offsets.any()
    copy = load(command("test", "--ckpt_path", run, "--data.dataset", rows("c.csv", "{}")))
    assert copy.auc == pytest.approx(load(run).auc, abs=1e-4)


def test_a_run_in_folds_is_tested_again_as_it_was(run, command):
    again = load(command("test", "--ckpt_path", run))
    assert again.curves == load(run).curves
    assert (again.verdict, again.variance_factor) == (load(run).verdict, 2)
