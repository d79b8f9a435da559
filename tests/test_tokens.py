"""Whole runs on spans, on words, and on states from elsewhere."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from cd_lightning import InputError, load, probe
from cd_lightning.cli import main
from tests import tiny
from tests.first_letters import CITIES, LABELS, QUIET, TEXTS, all_states
from tests.llm.test_spans import expected
from tests.run_folders import assert_equals_sklearn, results, scores, table
from tests.tables import write_csv


@pytest.fixture
def rows():
    countries = [text.rpartition(" in ")[2][:-1] for text in TEXTS]
    content = zip(TEXTS, LABELS, CITIES, countries, strict=True)
    return write_csv("a.csv", ["text", "label", "city", "country"], content)


def test_a_span_serves_fit_test_and_predict_and_no_later_token_is_computed(
    rows, fit, command, capsys
):
    run = fit(
        "--data.dataset", rows, "--data.span", "city", "--data.pooling", "max", "--data.folds=none"
    )
    assert f"The city of[[ {CITIES[0]}]] is in" in capsys.readouterr().out
    places = [
        (at := text.rindex(city), at + len(city)) for text, city in zip(TEXTS, CITIES, strict=True)
    ]
    assert_equals_sklearn(run, expected(tiny.model(), TEXTS, places, "mlp_input", "max"), LABELS)
    ids = tiny.tokenizer()([text[:stop] for text, (_, stop) in zip(TEXTS, places, strict=True)])
    prefixes = {tuple(each[:end]) for each in ids["input_ids"] for end in range(1, len(each) + 1)}
    assert results(run)["extraction"]["tokens"] == len(prefixes)
    assert results(command("test", "--ckpt_path", run))["auc"] == results(run)["auc"]
    folder = command("predict", "--ckpt_path", run, "--data.dataset", rows, "--layer", 2)
    test, _, logits = scores(run)
    found = table(folder / "predictions.csv")
    assert [float(found[row]["probability"]) for row in test] == pytest.approx(
        1 / (1 + np.exp(-logits[2]))
    )
    with pytest.raises(SystemExit, match=r"trained with --data\.span city"):
        command("test", "--ckpt_path", run, "--data.span", "country")


def test_a_sweep_of_spans_takes_one_pass_and_is_drawn_as_a_map(rows, llama, fit):
    variants = {
        "city": {"data.span": "city"},
        "country": {"data.span": "country", "data.pooling": "mean"},
        "last": {},
        "first": {"data.span": "country", "data.pooling": "first"},
        "deep": {"data.span": "text", "data.site": "residual"},
        "wrong": {"data.site": "self_attn.rotary"},
    }
    Path("s.yaml").write_text(
        json.dumps({"models": [llama], "datasets": [rows], "variants": variants})
    )
    with pytest.raises(SystemExit, match="1 cell failed"):
        main(["sweep", "--config", "s.yaml", "--trainer.accelerator", "cpu"])
    cells = {path.name: load(path) for path in Path("lightning_logs/s").glob("*/*/*")}
    flags = ["--data.dataset", rows, "--data.cache_dir", "other"]
    assert (
        sum(each.extraction.tokens for each in cells.values())
        == load(fit(*flags)).extraction.tokens
    )
    alone = fit(*flags, "--data.span", "country", "--data.pooling", "mean")
    assert scores(cells["country"].folder)[2] == pytest.approx(scores(alone)[2], abs=1e-3)
    main(["report", "lightning_logs/s"])
    assert Path("report/spans.pdf").exists()


def test_a_label_on_every_word(fit):
    sentences = [text.split() for text in TEXTS[:80]]
    tags = [
        ["long" if len(word) + n % 2 > 5 else "short" for word in s]
        for n, s in enumerate(sentences)
    ]
    content = ({"tokens": s, "tags": t} for s, t in zip(sentences, tags, strict=True))
    Path("a.jsonl").write_text("\n".join(map(json.dumps, content)))
    run = load(fit("--data.dataset", "a.jsonl", "--data.folds=none"))
    prompts = [" ".join(each) for each in sentences for _ in each]
    ends = [len(" ".join(each[: at + 1])) for each in sentences for at in range(len(each))]
    words = [word for sentence in sentences for word in sentence]
    labels = np.concatenate(tags) == "short"
    states = expected(tiny.model(), prompts, [(end - 1, end) for end in ends], "mlp_input", "last")
    assert_equals_sklearn(run.folder, states, labels, class_weight="balanced")
    test = scores(run.folder)[0]
    counts = defaultdict(Counter)
    assert not {prompts[at] for at in test} & set(np.delete(prompts, test))
    assert run.extraction.tokens < sum(map(len, tiny.tokenizer()(TEXTS[:80])["input_ids"]))
    for at in np.setdiff1d(range(len(words)), test):
        counts[words[at]][labels[at]] += 1 / np.sum(np.delete(labels, test) == labels[at])
    known = [at for at in test if words[at] in counts]
    right = sum(counts[words[at]].most_common(1)[0][0] == labels[at] for at in known)
    assert 0 <= round(run.baselines.text * len(test)) - right <= len(test) - len(known) < 20
    assert min(run.control_accuracy) > 0.75  # Most words are the template's, and are memorized.


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
def test_states_from_elsewhere_give_the_run_of_their_llm(kind, llama, tmp_path):
    found = probe(states=kind(all_states()), labels=LABELS, groups=CITIES, root_dir=".", **QUIET)
    assert_equals_sklearn(found.folder, all_states(), LABELS)
    assert (found.baselines.text, list(tmp_path.glob("cache/**/*.safetensors"))) == (None, [])
    own = probe(TEXTS, LABELS, groups=CITIES, llm=llama, **QUIET)
    with_texts = probe(TEXTS, LABELS, groups=CITIES, states=kind(all_states()), **QUIET)
    assert with_texts.accuracy == own.accuracy
    assert with_texts.baselines.text > 0.8


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda x: x.swapaxes(0, 1), {}, r"\[rows, layers, width\].* Swap"),
        (lambda x: x[:, 0], {}, r"\[rows, layers, width\].* one layer"),
        (lambda x: x[1:], {}, "one label for each row"),
        (lambda x: np.where(x > 2, np.nan, x), {}, "not finite"),
        (lambda x: x, {"site": "residual"}, "Leave out site"),
    ],
)
def test_states_that_cannot_be_meant_are_refused(change, flags, message):
    with pytest.raises(InputError, match=message):
        probe(states=change(all_states()), labels=LABELS, **flags, **QUIET)


@pytest.mark.parametrize(
    "states",
    [
        np.ones((20, 2, 3), dtype=complex),
        np.full((20, 2, 3), "1"),
        torch.ones(20, 2, 3).to(torch.float8_e4m3fn),
        torch.ones(20, 2, 3).to_sparse(),
    ],
    ids=["complex", "text", "float8", "sparse"],
)
def test_states_of_a_wrong_kind_are_refused(states):
    with pytest.raises(InputError, match="float32"):
        probe(states=states, labels=[0, 1] * 10, **QUIET)
