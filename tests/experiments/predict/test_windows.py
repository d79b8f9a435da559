"""A long row gets the score of its highest window, and a threshold from rows like it."""

import numpy as np
import pandas as pd
import pytest
from lightning.pytorch import Trainer

from cd_lightning import HiddenStateDataModule, InputError, LayerProbes, load, probe
from tests import processes, tiny
from tests.experiments.predict.long_rows import (
    LONG,
    SHORT,
    TRAINED,
    best_window,
    by_layer,
    chat,
    chat_tokenizer,
    ids_of,
    logits,
    trained,
)
from tests.first_letters import LABELS, QUIET, TEXTS
from tests.oracles import plain_token_scores
from tests.run_folders import scores

CLOSE = {"rel": 1e-3, "abs": 2e-3}
ASKED = {"layer": 1, **QUIET}


@pytest.fixture
def result(llama):
    return trained(llama, l2=100, root_dir=".")


def plain(result, text):
    return plain_token_scores(tiny.model(), ids_of(text), result)[1]


def median_length(result):
    train = np.setdiff1d(range(TRAINED.stop), scores(result.folder)[0])
    return int(np.median([len(ids_of(TEXTS[row])) for row in train]))


def test_a_long_row_gets_its_highest_window_and_a_short_one_its_mean(result, caplog):
    texts = [LONG[0], SHORT[0], "", *LONG[1:5]]
    table = result.predict(texts, **ASKED)
    size = median_length(result)
    assert list(table)[-3:] == ["probability", "too_long", "passage"]
    assert logits(table)[1] == pytest.approx(plain(result, SHORT[0]).mean(), **CLOSE)
    assert table.passage.isna().tolist() == [False, True, True, False, False, False, False]
    assert not table.too_long.any()
    for row in (0, 3, 4, 5, 6):
        logit, start = best_window(plain(result, texts[row]), size)
        passage = tiny.tokenizer().decode(ids_of(texts[row])[start : start + size])
        assert logits(table)[row] == pytest.approx(logit, **CLOSE)
        assert table.passage[row] == passage.strip()
    assert f"highest-scoring window of {size} tokens gives the probability of 5 rows" in caplog.text


@pytest.mark.parametrize("window", [1, 4, 10_000])
def test_a_typed_window_holds_for_every_row_and_for_the_label_that_is_named(result, window):
    texts = [SHORT[0], LONG[0]]
    for label, sign in (("1", 1), ("0", -1)):
        table = result.predict(texts, window=window, positive_label=label, **ASKED)
        expected = [best_window(sign * plain(result, text), window)[0] for text in texts]
        assert logits(table) == pytest.approx(expected, **CLOSE)


def test_a_long_row_takes_one_pass_that_stops_at_the_probes_layer(result, on_load):
    calls = [[], [], []]

    def watch(tower):
        for own, layer in zip(calls, tower.layers, strict=True):
            layer.register_forward_pre_hook(lambda _, given, own=own: own.append(given[0].shape[1]))

    on_load(watch)
    result.predict(LONG[:1], **ASKED)
    assert calls == [[len(ids_of(LONG[0]))]] * 2 + [[]]


def test_a_long_system_prompt_does_not_hide_a_long_request():
    def asked(text):
        return [{"role": "system", "content": LONG[1]}, *chat(text)]

    model = tiny.model()
    result = trained(model, list(map(asked, TEXTS)), chat_tokenizer(), span="user")
    table = result.predict([asked(SHORT[0]), asked(" ".join(SHORT[:4]))], **ASKED)
    assert table.passage.notna().tolist() == [False, True]


def test_windows_lie_in_every_turn_of_the_role_and_in_no_other():
    model = tiny.model(max_position_embeddings=64)
    result = trained(model, list(map(chat, TEXTS)), chat_tokenizer(), span="user", l2=100)
    turns = [SHORT[at : at + 9] for at in range(0, 90, 9)]  # None of these fits the model.
    chats = [chat(*own) for own in turns]
    table = result.predict(chats, window=3, **ASKED)
    tokens = result.token_scores(chats, **ASKED)
    found_in = set()
    for row, own in enumerate(turns):
        ends = np.cumsum([len(turn) + 1 for turn in own])
        own_tokens = tokens[tokens.row == row]
        by_turn = dict(list(own_tokens.groupby(np.searchsorted(ends, own_tokens.start, "right"))))
        assert list(by_turn) == [0, 2, 4, 6, 8]
        logit, turn = max((best_window(by_turn[at].score.to_numpy(), 3)[0], at) for at in by_turn)
        assert logits(table)[row] == pytest.approx(logit, **CLOSE)
        assert table.passage[row] in own[turn]
        found_in.add(turn)
    assert len(found_in) > 2


@pytest.mark.parametrize(
    "options",
    [{}, {"span": "text"}, {"answers": {"0": " no", "1": " yes"}}, {"template": "So: {text} Yes?"}],
)
def test_a_row_that_does_not_fit_is_neither_cut_nor_left_out(llama, options, caplog):
    result = trained(llama, max_tokens=48, l2=100, **options)
    caplog.clear()
    text = " ".join(LONG[:3])
    table = result.predict([text], window=5, **ASKED)
    tokens = result.token_scores([text], **ASKED)
    assert tokens.end.max() == len(text)
    assert logits(table)[0] == pytest.approx(best_window(by_layer(tokens)[0], 5)[0], **CLOSE)
    assert result.predict([text], **ASKED).passage.notna().all()
    assert " cut " not in caplog.text


def test_a_row_that_is_cut_as_the_training_rows_were_keeps_its_probability(llama, caplog):
    result = trained(llama, max_tokens=8, l2=100)
    caplog.clear()
    table = result.predict([SHORT[0], LONG[0]], **ASKED)
    assert logits(table)[0] == pytest.approx(plain(result, SHORT[0])[:8].mean(), **CLOSE)
    assert "reads only a part of 1 row" in caplog.text


@pytest.mark.parametrize("options", [{"pooling": "last"}, {"probe": "mlp"}])
def test_a_probe_that_cannot_scan_marks_a_long_row_and_says_what_can(llama, options, caplog):
    result = trained(llama, **options)
    table = result.predict([SHORT[0], LONG[0]], **ASKED)
    assert table.too_long.tolist() == [False, True]
    assert "passage" not in table
    assert "linear probe of two labels with --data.pooling mean" in caplog.text
    with pytest.raises(InputError, match=r"--window needs .* --data.pooling mean"):
        result.predict(LONG, window=5, **ASKED)


def test_negatives_set_the_threshold_by_their_own_windows(result, caplog):
    negatives = [*LONG[:20], LONG[0], TEXTS[0], TEXTS[1], TEXTS[2]]
    assert not {0, 1, 2} & set(scores(result.folder)[0])
    new = [*LONG[20:], " ".join(LONG[:4])]
    table = result.predict(new, false_positive_rate=0.1, negatives=negatives, **ASKED)
    size = median_length(result)
    highest = sorted(best_window(plain(result, text), size)[0] for text in LONG[:20])
    # Of 20 rows the second highest: 2 / 21 is the last such share within 10%.
    assert table.threshold[0] == pytest.approx(1 / (1 + np.exp(-highest[-2])), abs=1e-3)
    assert (table.prediction == "1").equals(table.probability > table.threshold)
    assert table.too_long.tolist() == [False] * 10 + [True]
    assert "Left out 4 rows of --negatives" in caplog.text
    assert "twice the length of any row of --negatives" in caplog.text


def test_negatives_serve_a_probe_that_cannot_scan(llama):
    result = trained(llama, pooling="last", l2=100)
    table = result.predict(SHORT[:2], false_positive_rate=0.1, negatives=SHORT[10:30], **ASKED)
    of_negatives = np.sort(result.predict(SHORT[10:30], **ASKED).probability)
    assert table.threshold[0] == pytest.approx(of_negatives[-2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"false_positive_rate": 0.1}, "Pass negative rows like the new ones as --negatives"),
        ({"negatives": LONG}, "Pass its --false_positive_rate too"),
        ({"false_positive_rate": 0.1, "negatives": SHORT}, "as long as the new ones"),
        ({"false_positive_rate": 0.1, "negatives": SHORT + LONG}, "only 16% of --negatives"),
        ({"false_positive_rate": 0.1, "negatives": LONG[:5]}, r"needs 10 different .* has 5"),
        (
            {"false_positive_rate": 0.1, "negatives": {"text": LONG, "label": LABELS[:30]}},
            "Keep only the negative rows",
        ),
        ({"false_positive_rate": 0.1, "negatives": "no.csv"}, "spelling of --negatives"),
        ({"window": 0}, "--window is 0"),
        ({"page": "page.csv"}, "ends in .html"),
    ],
)
def test_what_cannot_be_scanned_is_refused_before_the_llm_runs(result, options, message, on_load):
    result.predict(SHORT[:1], false_positive_rate=0.1, **ASKED)  # Its threshold must not serve.
    loads = []
    on_load(loads.append)
    with pytest.raises(InputError, match=message):
        result.predict(LONG, **options, **ASKED)
    assert not loads


def test_the_command_two_ranks_and_a_trainer_give_what_python_gives(result, command, capsys):
    pd.DataFrame({"text": [*LONG[:5], *SHORT[:3]]}).to_csv("new.csv")
    pd.DataFrame({"text": LONG[5:]}).to_csv("calm.csv")
    flags = ["--ckpt_path", result.folder, "--data.dataset=new.csv", "--layer=1"]
    flags += ["--false_positive_rate=0.1", "--negatives=calm.csv"]
    own = ["--output=ranks.parquet", "--page=ranks.html", "--data.cache_dir=other"]
    processes.all_finished(processes.start_ranks(None, 2, *flags, *own, subcommand="predict"))
    command("predict", *flags, "--output=alone.parquet")
    assert "Scanned: 5 rows" in capsys.readouterr().out
    asked = {"false_positive_rate": 0.1, "negatives": "calm.csv", **ASKED}
    expected = load(result.folder).predict("new.csv", **asked)
    for name in ("ranks", "alone"):
        pd.testing.assert_frame_equal(pd.read_parquet(f"{name}.parquet"), expected, atol=1e-4)

    probes = LayerProbes.from_run(result.folder)
    probes.layer = 1
    data = HiddenStateDataModule.from_run(result.folder, dataset="new.csv")
    (found,) = Trainer(accelerator="cpu", devices=1).predict(probes, datamodule=data)
    assert found.tolist() == pytest.approx(expected.probability.tolist(), abs=1e-4)


def test_the_command_fits_an_mlp_again_for_its_threshold(llama, command):
    rows = pd.DataFrame({"text": TEXTS[TRAINED], "label": LABELS[TRAINED]})
    rows.to_csv("a.csv")
    run = probe("a.csv", llm=llama, probe="mlp", group_column="none", root_dir=".", **QUIET)
    flags = ["--data.dataset=a.csv", "--false_positive_rate=0.2", "--output=p.parquet"]
    command("predict", "--ckpt_path", run.folder, *flags)
    expected = run.predict("a.csv", false_positive_rate=0.2, **QUIET)
    assert pd.read_parquet("p.parquet").threshold[0] == pytest.approx(expected.threshold[0])
