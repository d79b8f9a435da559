"""`test` and `predict`."""

import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax

from cd_lightning import load
from tests import tiny
from tests.oracles import sklearn_probe
from tests.processes import all_finished, start, start_ranks
from tests.run_folders import results, scores, table
from tests.tables import TEXTS, facts, labelled, write_csv

FACTS = facts(120)
OTHERS = facts(60, start=120)
HEADER = ["statement", "label", "city"]
TEMPLATE = "True? {text}"


def states(texts):
    return tiny.states(TEMPLATE.format(text=text) for text in texts)


def oracle(run, texts, labels=tuple(row[1] for row in FACTS)):
    """scikit-learn's logits for other texts, by layer."""
    train = np.setdiff1d(range(len(FACTS)), scores(run)[0])
    old = states(row[0] for row in FACTS)
    new = states(texts)
    known = np.array(labels)[train]
    probes = (sklearn_probe(old[train, i], known, standardize=True)[1] for i in range(3))
    return np.array([logits(new[:, layer]) for layer, logits in enumerate(probes)])


@pytest.fixture
def run(fit):
    flags = ["--data.template", TEMPLATE, "--data.group_column", "city", "--seed_everything", 3]
    return fit("--data.dataset", write_csv("facts.csv", HEADER, FACTS), "--data.folds=none", *flags)


def test_without_another_dataset_the_runs_own_test_rows_are_scored(run, command, monkeypatch):
    monkeypatch.chdir(run)  # The run names its file by a relative path.
    again = command("test", "--ckpt_path", ".", "--trainer.default_root_dir", run.parent.parent)
    assert (again / "test_scores.csv").read_bytes() == (run / "test_scores.csv").read_bytes()
    assert (load(again).points, load(again).transfer) == (load(run).points, None)


@pytest.mark.parametrize("flag", ["--data.folds", "--data.repeats"])
def test_a_run_with_several_splits_predicts_its_own_rows(flag, fit, command):
    run = fit(
        "--data.dataset", write_csv("facts.csv", HEADER, FACTS), "--data.group_column=city", flag, 2
    )
    flags = ["--ckpt_path", run, "--data.dataset", "facts.csv", "--layer", 1]
    command("predict", *flags, "--output", "own.csv")
    assert len(table(Path("own.csv"))) == len(FACTS)
    with pytest.raises(SystemExit, match=f"{flag} belongs to `fit`"):
        command("predict", *flags, flag, 3)


def test_transfer_counts_what_was_in_training_and_scores_only_the_rest(run, command):
    train = set(range(120)) - set(scores(run)[0])
    negated = [(text.replace("is in", "is not in"), 1 - y, city.upper()) for text, y, city in FACTS]
    rows = negated + OTHERS + [(FACTS[row][0], 1, "") for row in sorted(train)[:3]]
    spelled = [(city, text, ["no", "yes"][label]) for text, label, city in rows]
    other = write_csv("other.csv", ["City", "text", "answer"], spelled)
    result = load(command("test", "--ckpt_path", run, "--data.dataset", other))
    right = (oracle(run, [row[0] for row in rows]) > 0) == [row[1] for row in rows]
    unseen = [row for row in range(180) if row not in train]
    transfer = result.transfer
    assert (transfer.seen_prompts, transfer.seen_groups, transfer.n_unseen) == (3, 48, 84)
    assert result.accuracy == transfer.unseen.accuracy == pytest.approx(right[:, unseen].mean(1))
    assert scores(result.folder)[0].tolist() == unseen
    assert [str(each) for each in result.data.left_out] == ["99 seen in training"]
    assert (result.n_train, result.n_test, result.settings.template) == (96, 84, TEMPLATE)
    assert "seen_in_training" in [warning.code for warning in result.warnings]


def test_rows_of_which_none_is_new_are_refused_with_the_way_out(run, command):
    trained_on = np.delete(np.array(FACTS), scores(run)[0], axis=0)
    same = write_csv("same.csv", HEADER, trained_on)
    with pytest.raises(SystemExit, match=r"trained on every row of same.csv.* `predict`"):
        command("test", "--ckpt_path", run, "--data.dataset", same)
    related = write_csv("related.csv", HEADER, [(f"{x}!", y, city) for x, y, city in trained_on])
    flags = ["--ckpt_path", run, "--data.dataset", related]
    with pytest.raises(SystemExit, match=r"or a group .* --data.group_column none"):
        command("test", *flags)
    assert load(command("test", *flags, "--data.group_column=none")).n_test == 96


def test_another_template_is_flagged_and_hides_no_seen_text(run, command):
    copy = write_csv("copy.csv", HEADER[:2], [row[:2] for row in FACTS])
    flags = ["--data.dataset", copy, "--data.template", "{text}!"]
    result = load(command("test", "--ckpt_path", run, *flags))
    assert (result.transfer.seen_prompts, result.transfer.seen_groups) == (96, None)
    assert {"other_settings", "groups_unknown"} <= {warning.code for warning in result.warnings}


def test_a_copy_of_the_llm_is_taken_and_anything_else_is_refused(run, command, llama, tmp_path):
    other = ["--data.dataset", write_csv("other.csv", HEADER, OTHERS)]
    shutil.copytree(llama, "retokenized")
    tokens = Path("retokenized/tokenizer.json")
    tokens.write_text(
        tokens.read_text().replace('"add_prefix_space": false', '"add_prefix_space": true')
    )
    refusals = {
        "another LLM .* weights": [*other, "--data.llm", tiny.save(tmp_path / "b", seed=1)],
        "another LLM .* tokenizer": [*other, "--data.llm", "retokenized"],
        "with --data.site mlp_input": [*other, "--data.site", "residual"],
        "with --data.pooling last": [*other, "--data.pooling", "mean"],
        "with --data.quantization None": [*other, "--data.quantization", "nf4"],
        "a, b, but the probes know 0, 1": ["--data.dataset", labelled(["a", "b"])],
        "positive_label is settled": [*other, "--data.positive_label", 0],
        "l2 belongs to `fit`": [*other, "--model.l2", 5],
        "limit_test_batches": [*other, "--trainer.limit_test_batches", 0],
        "no longer gives the run's rows": ["--data.seed", 9],
    }
    for message, flags in refusals.items():
        with pytest.raises(SystemExit, match=message):
            command("test", "--ckpt_path", run, *flags)
    assert list(tmp_path.glob("lightning_logs/*")) == [run]
    copied = command("test", "--ckpt_path", run, *other, "--data.llm", shutil.copytree(llama, "c"))
    assert results(copied)["extraction"]["computed"] == len(OTHERS)
    write_csv("facts.csv", HEADER, FACTS[2:])
    with pytest.raises(SystemExit, match="no longer gives the run's rows"):
        command("test", "--ckpt_path", run)


def test_predict_keeps_the_order_and_runs_only_as_deep_as_its_layer(run, command, monkeypatch):
    texts = [*(row[0] for row in OTHERS), "", OTHERS[0][0]]
    write_csv("new.csv", ["id", "statement"], enumerate(texts))
    called = set()
    hook = torch.nn.modules.module.register_module_forward_pre_hook
    with hook(lambda module, _: called.add(getattr(module, "layer_idx", 0))):
        folder = command("predict", "--ckpt_path", run, "--data.dataset", "new.csv", "--layer", 1)
    assert called == {0, 1}
    rows = table(folder / "predictions.csv")
    expected = expit(oracle(run, texts)[1])
    assert [row["statement"] for row in rows] == texts
    assert (rows[60]["probability"], rows[60]["prediction"]) == ("", "")
    for row, chance in zip(rows[:60] + rows[61:], np.delete(expected, 60), strict=True):
        assert float(row["probability"]) == pytest.approx(chance, abs=1e-4)
        assert row["prediction"] == str(int(chance > 0.5))


def test_predict_takes_the_peak_and_whatever_the_cache_holds(run, command, monkeypatch):
    monkeypatch.delattr("cd_lightning.llm.weights.loading.load_llm")
    texts = [row[0] for row in FACTS]
    expected = expit(oracle(run, texts)[results(run)["peak"]["layer"]])
    Path("bare.txt").write_text("\n".join(texts))
    Path("labelled.txt").write_text("".join(f"{y} {text}\n" for text, y, _ in FACTS))
    for name in ("bare.txt", "labelled.txt", "facts.csv"):
        command("predict", "--ckpt_path", run, "--data.dataset", name, "--output", "out/p.parquet")
        assert pd.read_parquet("out/p.parquet")["probability"].tolist() == pytest.approx(
            expected, abs=1e-4
        )


def test_predict_gives_each_of_several_labels_its_probability(fit, command):
    labels = [0, 1, 2] * 40
    rows = [(text, "abc"[label]) for (text, _, _), label in zip(FACTS, labels, strict=True)]
    run = fit(
        "--data.dataset",
        write_csv("abc.csv", HEADER[:2], rows),
        "--data.template",
        TEMPLATE,
        "--data.folds=none",
    )
    Path("new.csv").write_text("text\nOne, two\nThree\n")
    flags = ["--data.dataset", "new.csv", "--layer", 2, "--output", "p.jsonl"]
    assert command("predict", "--ckpt_path", run, *flags) is None
    found = pd.read_json("p.jsonl", lines=True)[[f"probability_{name}" for name in "abc"]]
    expected = softmax(oracle(run, ["One, two", "Three"], labels)[2], axis=1)
    assert found.to_numpy() == pytest.approx(expected, abs=1e-3)


def test_text_that_looks_like_a_formula_stays_text(run, command):
    texts = [*TEXTS, "@SUM(A1)", "-2+3", "-5", "a;=1+1", "bell\x07"]
    new = write_csv("new.csv", ["text", "=evil()", "probability"], [(x, x, 7) for x in texts])
    for name in ("p.csv", "p.xlsx"):
        command("predict", "--ckpt_path", run, "--data.dataset", new, "--output", name)
    rows = table("p.csv")
    assert list(rows[0]) == [
        "row",
        "text",
        "'=evil()",
        "input_probability",
        "prediction",
        "probability",
        "too_long",
    ]
    risky = ("=1+1", "@SUM(A1)", "-2+3")
    assert [row["text"] for row in rows] == [f"'{x}" if x in risky else x for x in texts]
    assert '"a;=1+1"' in Path("p.csv").read_text()
    sheet = openpyxl.load_workbook("p.xlsx").active
    assert [cell.value for cell in sheet["B"]][1:] == [*texts[:-1], "bell_x0007_"]
    assert {cell.data_type for column in "BC" for cell in sheet[column]} == {"s"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.dataset new.csv --layer 3", "--layer from 0 to 2"),
        ("--data.dataset new.csv --output new.csv", "would replace the dataset"),
        ("--data.dataset new.csv --output p.doc", "ends in .csv"),
        ("--data.dataset new.csv --output new.csv/p.csv", "Cannot write to new.csv"),
        ("--data.dataset new.csv --output p.xlsx", "does not fit into xlsx"),
        ("", "needs rows"),
    ],
)
def test_predict_refuses_a_mistake_before_the_llm_loads(flags, message, run, command, monkeypatch):
    write_csv("new.csv", ["text"], [["long " * 7000]])
    monkeypatch.delattr("cd_lightning.llm.weights.loading.load_llm")
    with pytest.raises(SystemExit, match=message):
        command("predict", "--ckpt_path", run, *flags.split())


def test_trained_probes_are_needed(command):
    with pytest.raises(SystemExit, match="Pass a run's folder as --ckpt_path"):
        command("test")


@pytest.mark.parametrize(("subcommand", "strategy"), [("predict", "ddp_spawn"), ("test", "ddp")])
def test_several_ranks_give_each_row_once_and_in_order(subcommand, strategy, run, llama, tmp_path):
    rows = OTHERS[:7][::-1]
    flags = ["--ckpt_path", run, "--data.dataset", write_csv("new.csv", HEADER, rows)]
    if strategy == "ddp":
        ranks = start_ranks(llama, 2, *flags, subcommand=subcommand)
    else:
        flags += ["--trainer.devices", 2, "--trainer.strategy", strategy]
        ranks = [start(llama, *flags, subcommand=subcommand)]
    assert all_finished(ranks).stderr == ""
    folder = tmp_path / "lightning_logs/version_1"
    expected = oracle(run, [row[0] for row in rows])
    if subcommand == "test":
        assert scores(folder)[2] == pytest.approx(expected, abs=1e-3)
    else:
        found = [float(row["probability"]) for row in table(folder / "predictions.csv")]
        assert found == pytest.approx(expit(expected[results(run)["peak"]["layer"]]), abs=1e-4)
