"""`fit` on users' files."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open
from sklearn.metrics import balanced_accuracy_score, f1_score, roc_auc_score
from sklearn.utils.class_weight import compute_sample_weight
from tokenizers import normalizers
from transformers import AutoTokenizer

from tests import tiny
from tests.oracles import sklearn_probe
from tests.run_folders import assert_equals_sklearn, faults, results, scores
from tests.tables import facts, labelled, write_csv

FACTS = facts(150)
TEXTS, LABELS, _ = map(list, zip(*FACTS, strict=True))
HEADER = ["statement", "label", "city"]
BY_ROW = "--data.group_column=none"


def test_a_messy_file_gives_a_clean_ones_result_and_an_account_of_its_rows(fit, capsys):
    clean = fit("--data.dataset", write_csv("clean.csv", HEADER, FACTS), BY_ROW)
    assert_equals_sklearn(clean, tiny.states(TEXTS), LABELS)
    rows = [("Statement", "Label "), *((x, "YES" if y else "No") for x, y, _ in FACTS), ("x", "")]
    write_csv("messy.csv", ["Facts"], rows, "utf-16", delimiter=";", lineterminator="\r\n")
    capsys.readouterr()
    messy = fit("--data.dataset", "messy.csv", BY_ROW)
    assert (messy / "test_scores.csv").read_bytes() == (clean / "test_scores.csv").read_bytes()
    assert capsys.readouterr().out.splitlines()[:5] == [
        "Device: CPU, with the LLM in float32",
        "Rows: 150 of the 152 in messy.csv",
        'Columns: text "Statement", label "Label"',
        'Labels: "No" (75), "YES" (75). The positive label is "YES".',
        "Left out: 1 above the header (line 1); 1 without a label (line 153)",
    ]
    assert results(messy)["data"]["left_out"][1]["first"] == ["line 153"]
    assert "rows_left_out" in faults(messy)


def test_the_chosen_positive_label_is_the_one_that_f1_counts(fit):
    rows = write_csv("a.csv", HEADER, FACTS)
    folder = fit("--data.dataset", rows, "--data.positive_label", 0, BY_ROW)
    assert results(folder)["positive_label"] == "0"
    assert_equals_sklearn(folder, tiny.states(TEXTS), [1 - label for label in LABELS])


def test_a_template_takes_several_columns(fit):
    folder = fit(
        "--data.dataset",
        write_csv("a.csv", HEADER, FACTS),
        "--data.template",
        "{city}: {statement}",
        BY_ROW,
    )
    assert_equals_sklearn(folder, tiny.states(f"{city}: {x}" for x, _, city in FACTS), LABELS)


@pytest.mark.parametrize(
    ("classes", "weights"), [(4, None), (4, "auto"), (2, "auto"), (2, "balanced"), (2, {1: 5})]
)
def test_softmax_and_class_weights_equal_scikit_learns(classes, weights, fit):
    labels = np.array([0, 0, 0, 0, 1, 2, 3, 0, 1, 0] * 15).clip(max=classes - 1)
    rows = write_csv("a.csv", HEADER[:2], zip(TEXTS, labels, strict=True))
    flags = [] if weights == "auto" else ["--model.class_weight", str(weights or "null")]
    folder = fit("--data.dataset", rows, "--data.folds=none", *flags)
    run = results(folder)
    test = scores(folder)[0]
    states = tiny.states(TEXTS)
    train = np.setdiff1d(range(150), test)
    truth = labels[test]
    shares = compute_sample_weight("balanced" if weights == "auto" else weights, labels[train])
    for layer in range(3):
        best, logits = sklearn_probe(
            states[train, layer], labels[train], 1, shares, standardize=True
        )
        theirs = torch.tensor(logits(states[test, layer]))
        guesses, chances = (
            (theirs.argmax(1), theirs.softmax(1)) if classes > 2 else (theirs > 0, theirs)
        )
        assert run["training"]["objective"][layer] == pytest.approx(best, rel=1e-5)
        assert [run[key][layer] for key in ("balanced_accuracy", "f1", "auc")] == pytest.approx(
            [
                balanced_accuracy_score(truth, guesses),
                f1_score(truth, guesses, average="macro" if classes > 2 else "binary"),
                roc_auc_score(truth, chances, multi_class="ovr"),
            ]
        )
    assert run["baselines"]["majority"] == np.mean(truth == 0) == 0.6
    assert "imbalanced" in faults(folder)


def test_texts_that_the_tokenizer_cannot_tell_apart_stay_on_one_side(fit, llama):
    shutil.copytree(llama, "uncased")
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained("uncased")
    rows = [row for x, y, _ in FACTS[:50] for row in ((x, y), (x.upper(), 1 - y))]
    folder = fit("--data.dataset", write_csv("a.csv", HEADER[:2], rows), llm="uncased")
    test = set(scores(folder)[0])
    assert all(row ^ 1 in test for row in test)
    assert "conflicting_labels" in faults(folder)


def test_the_users_split_is_kept_less_the_test_rows_that_repeat_a_training_prompt(fit):
    sides = ["Train"] * 100 + ["dev"] * 10 + ["test"] * 40 + ["test"]
    rows = [(*row, side) for row, side in zip([*FACTS, FACTS[0]], sides, strict=True)]
    flags = ["--data.dataset", write_csv("a.csv", [*HEADER, "set"], rows), "--data.split_column"]
    folder = fit(*flags, "set")
    assert (results(folder)["n_train"], scores(folder)[0].tolist()) == (100, [*range(110, 150)])
    assert [each["count"] for each in results(folder)["data"]["left_out"]] == [10, 1]
    with pytest.raises(SystemExit, match=r"group of line 152 .* both sides"):
        fit(*flags, "set", "--data.group_column", "city")
    with pytest.raises(SystemExit, match="takes a column of train, test"):
        fit(*flags, "city")


def test_the_exported_probes_read_the_states_as_they_are(fit):
    folder = fit(
        "--data.dataset",
        write_csv("a.csv", HEADER, FACTS),
        "--data.site",
        "residual",
        BY_ROW,
        "--data.folds=none",
    )
    test, _, logits = scores(folder)
    states = tiny.states(TEXTS, site="residual")
    with safe_open(folder / "probes.safetensors", "pt") as file:
        weight, bias = map(file.get_tensor, ("weight", "bias"))
        about = json.loads(file.metadata()["cd_lightning"])
    read_as = [about[key] for key in ("site", "span", "special_tokens", "quantization")]
    assert read_as == ["residual", "prompt", "standard", None]
    for layer in range(3):
        found = states[test, layer] @ weight[layer].T + bias[layer]
        assert found[:, 0].numpy() == pytest.approx(logits[layer], abs=1e-3)


@pytest.mark.parametrize(
    ("labels", "flags", "message"),
    [
        ([1] * 20, [], "only the label"),
        ([0, 1] * 2, [], "too few"),
        ([0, 1] * 9, ["--data.text_column", "body"], 'no column "body". It has: text, label'),
        ([], [], "has no rows"),
        ([f"a b {i}" for i in range(20)], [], "free text"),
        ([0, 1] * 9, ["--data.template", "Say {it}"], "names {it}"),
        ([0, 1] * 9, ["--model.l2", -1], "--model.l2 is -1"),
        ([0, 1] * 9, ["--model.class_weight", "{1: -1}"], "positive weights"),
    ],
)
def test_a_mistake_is_refused_before_the_llm_is_even_looked_for(labels, flags, message, fit):
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as error:
        fit("--data.dataset", labelled(labels), *flags, llm="./not-there")
    assert len(str(error.value)) < 300


def test_weights_of_unknown_labels_are_refused_before_the_llm_runs(fit, tmp_path):
    with pytest.raises(SystemExit, match="names spam, but the labels are false, true"):
        fit("--model.class_weight", "{spam: 2}")
    assert not list(tmp_path.glob("cache/states"))


def test_the_first_rows_and_the_warnings_come_before_the_llm_runs(fit, monkeypatch, capsys):
    monkeypatch.setattr("cd_lightning.llm.weights.loading.load_llm", lambda *_: sys.exit("It ran."))
    with pytest.raises(SystemExit, match="It ran"):
        fit("--data.dataset", labelled([f"id{n // 3}" for n in range(180)] + [-1]))
    shown = capsys.readouterr().out
    assert '  line 2 is "id0": "row 0"\n  line 3 is "id0": "row 1"' in shown
    assert "There are 60 labels, most with 3 rows or fewer" in shown
    assert "Left out: 1 without a label" in shown


@pytest.mark.parametrize("flags", [["--data.folds", 3], ["--data.split_column", "split"]])
def test_the_refusal_of_a_rare_label_names_it(flags, fit):
    rows = [(f"row {n}", "ab"[n % 2], n, ["train", "test"][n > 20]) for n in range(30)]
    rows += [(f"rare {n}", "zebra", "one", "test") for n in range(2)]
    write_csv("a.csv", ["text", "label", "group", "split"], rows)
    with pytest.raises(SystemExit, match='it lacks "zebra"'):
        fit("--data.dataset", "a.csv", "--data.group_column", "group", *flags)
