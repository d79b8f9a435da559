"""`--data.positions`: each place's curve, its baseline, and the claim that follows from both."""

import math
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score

from cd_lightning import InputError, load, probe, trace
from cd_lightning.cli import main
from cd_lightning.stats import significance
from tests import processes, tiny
from tests.first_letters import CITIES, LABELS, QUIET, TEXTS, THREE, file_flags, words
from tests.oracles import plain_states, sklearn_probe
from tests.plain_generation import OPTIONS, columns, questions
from tests.run_folders import folds_of, results, scores

WORDS = [" is", " in", " of", " city", " the", " sentence"]  # Each is one token.
COLUMNS = ["position", "layer", "score", "score_low", "score_high", "baseline"]


def states_at(place, count, texts=TEXTS):
    """The plain states of each prompt's token ⌈place · length / count⌉: [rows, layers, width]."""
    prompts = tiny.tokenizer()(texts)["input_ids"]
    tokens = [[math.ceil(place * len(ids) / count) - 1] for ids in prompts]
    return plain_states(tiny.model(), prompts, spans=tokens).double().numpy()


def curves(result):
    return result.positions.pivot(index="position", columns="layer", values="score").to_numpy()


def random_words(generator, count):
    return "".join(generator.choices(WORDS, k=count))


def test_each_position_is_scikit_learn_on_that_token_in_the_runs_folds(fit, on_load):
    tokens = []

    def watch(tower):
        tower.layers[0].register_forward_pre_hook(lambda _, given: tokens.append(given[0].shape[1]))

    on_load(watch)
    folder = fit(*words(file_flags() | {"folds": 3, "positions": 3}))
    result = load(folder)
    assert sum(tokens) < 1.2 * (result.extraction.tokens + result.extraction.check_tokens)
    folds = np.array([folds_of(folder)[row] for row in range(len(TEXTS))])
    for place, curve in enumerate(curves(result), 1):
        states = states_at(place, 3)
        for layer, score in enumerate(curve):
            logits = np.zeros(len(TEXTS))
            for is_test in (folds == fold for fold in range(3)):
                _, theirs = sklearn_probe(states[~is_test, layer], LABELS[~is_test], 1, None, True)
                logits[is_test] = theirs(states[is_test, layer])
            assert score == pytest.approx(accuracy_score(LABELS, logits > 0), abs=0.005)
    table = pd.read_csv(folder / "positions.csv")
    assert list(table) == COLUMNS
    pd.testing.assert_frame_equal(table, result.positions)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (LABELS, {}),
        (LABELS, {"repeats": 2, "l2": [1, 100], "metric": "auc"}),
        (LABELS, {"probe": "mean_difference", "memory_gb": 1e-4}),
        (THREE, {"folds": None}),
        ([len(text) + at % 7 for at, text in enumerate(TEXTS)], {"task": "regression"}),
    ],
)
def test_the_last_position_is_the_run_that_reads_the_spans_last_token(llama, labels, options):
    options = {"template": "So: {text} Yes?", "span": "text", "groups": CITIES, **options, **QUIET}
    result = probe(TEXTS, labels, llm=llama, positions=2, pooling="mean", **options)
    alone = probe(TEXTS, labels, llm=llama, **options)
    last = result.positions.query("position == 2")
    assert last.score.tolist() == pytest.approx(alone.headline.values, abs=1e-3)
    ends = last[["score_low", "score_high"]].to_numpy()
    assert ends == pytest.approx(np.array(alone.headline.interval), abs=1e-3)
    assert alone.positions is None


def test_positions_along_a_response_end_at_its_last_token(llama):
    rows = columns(questions())
    options = {"span": "response", "llm": llama, **OPTIONS, **QUIET}
    result = probe(rows, positions=10, **options)
    assert curves(result)[-1] == pytest.approx(result.auc, abs=1e-3)
    assert "along the response" in result.verdict.sentence.lower()
    assert "neighbouring positions are often the same token" in repr(result).replace("\n  ", " ")


@pytest.mark.parametrize(
    "rule",
    [lambda n: n > 20, lambda n: n % 2 == 1, lambda n: 15 < n <= 26],
    ids=["long", "odd", "mid"],
)
def test_a_label_that_only_the_length_gives_away_is_no_finding(rule):
    generator = random.Random(0)
    lengths = [generator.randint(10, 31) for _ in range(500)]
    texts = [random_words(generator, length) for length in lengths]
    model = tiny.model("gpt2")  # Its states hold their token's position.
    labels = list(map(rule, lengths))
    result = probe(texts, labels, llm=model, tokenizer=tiny.tokenizer(), positions=4, **QUIET)
    assert result.positions.score.max() > 0.8
    assert not any(each.layers_above_baseline for each in result.along_span.positions)
    assert "t none of 4 positions along the prompt does a layer" in result.verdict.sentence


def ordered_pairs(rows=400):
    """Texts of 8 tokens, whose label is the order of the fifth and the sixth."""
    generator = random.Random(0)
    labels = [at % 2 for at in range(rows)]
    pairs = [" True False", " False True"]
    texts = [random_words(generator, 4) + pairs[y] + random_words(generator, 2) for y in labels]
    return texts, labels


def test_the_claim_is_the_first_place_where_the_states_know_more_than_the_words(llama):
    texts, labels = ordered_pairs()
    result = probe(texts, labels, llm=llama, span="text", positions=8, root_dir=".", **QUIET)
    baselines = result.positions.groupby("position").baseline.first().to_numpy()
    # The fifth token gives the label away to a bag of words, and the sixth hides it again.
    assert baselines[4] == 1
    assert np.delete(baselines, 4).max() < 0.6
    assert curves(result)[:4].max() < 0.6
    claim = "at position 6 of 8 (about token 6), from layer 0 (accuracy 1.00 against"
    assert claim in result.verdict.sentence
    assert "correction for all 24 pairs" in result.methods


def test_an_encoders_baseline_sees_the_later_words_as_its_tokens_do():
    generator = random.Random(0)
    labels = [at % 2 for at in range(200)]
    texts = [random_words(generator, 5) + [" True", " False"][y] for y in labels]
    model = tiny.model("bert")
    result = probe(texts, labels, llm=model, tokenizer=tiny.tokenizer(), positions=3, **QUIET)
    assert (result.positions.baseline == 1).all()


def test_the_test_is_corrected_for_every_position_and_layer(llama, monkeypatch):
    tried = []
    is_significant = significance.is_significant

    def noted(excess, *others):
        tried.append(excess.shape[-1])
        return is_significant(excess, *others)

    monkeypatch.setattr(significance, "is_significant", noted)
    probe(TEXTS, LABELS, groups=CITIES, llm=llama, positions=5, **QUIET)
    assert tried[-2:] == [5 * 3] * 2  # Against the baselines, and against chance.


def test_two_ranks_give_the_table_of_one(llama, fit, tmp_path, monkeypatch):
    monkeypatch.setattr("cd_lightning.stats.bootstrap.RESAMPLES", 1000)  # As in other processes.
    flags = words(file_flags() | {"positions": 3, "folds": 3})
    processes.all_finished(processes.start_ranks(llama, 2, *flags))
    (folder,) = tmp_path.glob("lightning_logs/*")
    alone = fit(*flags, "--data.cache_dir=other")
    pd.testing.assert_frame_equal(load(folder).positions, load(alone).positions, atol=0.005)


@pytest.mark.draws
def test_the_run_has_a_map_and_the_report_a_section(llama):
    texts, labels = ordered_pairs(100)
    result = probe(texts, labels, llm=llama, span="text", positions=8, root_dir=".", **QUIET)
    assert (result.folder / "positions.png").read_bytes().startswith(b"\x89PNG")
    part = load(result.folder).along_span
    _, scores_map, _ = part.picture(result, "map", "Title").figure.axes
    assert scores_map.collections[0].get_array().data == pytest.approx(curves(result))
    dots = [each.get_offsets()[:, 0].tolist() for each in scores_map.collections[1:]]
    assert dots == [each.layers_above_baseline for each in part.positions]
    main(["report", "lightning_logs"])
    page = Path("report/index.html").read_text()
    section = re.search(r'<article id="section-positions".*?</article>', page, re.S)[0]
    assert "at position 6 of 8" in section
    assert "by position and layer" in section
    assert pd.read_csv("report/first-positions.csv")["first position"].tolist() == [6]


def test_the_runs_own_probes_are_tested_and_predict_as_without_positions(fit, command):
    flags = words(file_flags())
    folder = fit(*flags, "--data.positions=2")
    assert scores(folder)[2] == pytest.approx(scores(fit(*flags))[2], abs=1e-3)
    tested = results(command("test", "--ckpt_path", folder))
    assert (tested["accuracy"], tested["along_span"]) == (results(folder)["accuracy"], None)
    assert (command("predict", "--ckpt_path", folder, flags[0]) / "predictions.csv").exists()
    with pytest.raises(SystemExit, match="positions belongs to `fit`"):
        command("test", "--ckpt_path", folder, "--data.positions=3")


def test_positions_that_cannot_be_probed_are_refused(llama):
    for count, message in ((0, "Pass a number of places"), (101, "Pass at most 100")):
        with pytest.raises(InputError, match=message):
            probe(TEXTS, LABELS, llm=llama, positions=count, **QUIET)
    with pytest.raises(InputError, match="Leave out positions"):
        probe(states=np.ones((len(LABELS), 2, 4)), labels=LABELS, positions=2, **QUIET)
    with pytest.raises(InputError, match=r"Leave out --data\.positions"):
        trace("agreement", llm=llama, positions=2, **QUIET)
