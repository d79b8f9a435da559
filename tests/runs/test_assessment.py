"""The statistics of whole runs, against scikit-learn."""

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import Normalizer

from cd_lightning import LayerProbes, load
from cd_lightning.data.split import shuffled_labels, split
from cd_lightning.stats.baselines import Document, text_logits
from tests import tiny
from tests.first_letters import LABELS, TEXTS, all_states, file_flags, logits_of, sides, words
from tests.run_folders import plan_of, results, rows_of, scores, table


def words_alone(train, test):
    """The guesses of scikit-learn's pipeline on words and tokens, less those that all share."""
    shared = len(tiny.tokenizer()("The city of")["input_ids"])
    tokens = TfidfVectorizer(
        analyzer=lambda text: tiny.tokenizer()(text)["input_ids"][shared:-1], sublinear_tf=True
    )
    words = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    model = make_pipeline(make_union(words, tokens), Normalizer(), LogisticRegression(C=10))
    texts = np.array(TEXTS)
    return model.fit(texts[train].tolist(), LABELS[train]).predict(texts[test].tolist())


def test_a_run_has_intervals_baselines_and_a_control(fit, llama):
    flags = file_flags()
    states = all_states()
    folder = fit(*words(flags))
    run = results(folder)
    train, test = sides(folder)
    parts = plan_of(llm=llama, **flags).split
    assert all(
        a < x < b for x, (a, b) in zip(run["accuracy"], run["accuracy_interval"], strict=True)
    )
    assert run["peak"]["interval"][0] <= run["peak"]["layer"] <= run["peak"]["interval"][1]
    assert run["n_units"] == len({row["unit"] for row in table(folder / "test_scores.csv")}) == 24
    guesses = words_alone(train, test)
    majority = np.bincount(LABELS[train]).argmax()
    assert run["baselines"] == {
        "majority": np.mean(LABELS[test] == majority),
        "text": np.mean(guesses == LABELS[test]),
        "text_score": pytest.approx(balanced_accuracy_score(LABELS[test], guesses)),
        **dict.fromkeys(("confidence", "reference", "column", "column_score")),
    }
    moved = shuffled_labels([parts.train, parts.test], 0)
    shuffled = np.array([moved[row] for row in range(len(TEXTS))])
    assert sorted(shuffled[train]) == sorted(LABELS[train])
    assert 0.3 < np.mean(shuffled != LABELS) < 0.7
    for layer in range(3):
        control = np.mean(
            (logits_of(states[:, layer], shuffled, train, test) > 0) == shuffled[test]
        )
        assert run["control_accuracy"][layer] == control
        assert run["selectivity"][layer] == pytest.approx(run["accuracy"][layer] - control)


def test_one_flag_turns_the_statistics_off_and_changes_no_score(fit, command):
    flags = file_flags()
    on = fit(*words(flags))
    off = fit(*words(flags), "--model.statistics", "false")
    assert scores(off)[2] == pytest.approx(scores(on)[2], abs=1e-4)
    run = results(off)
    absent = ("accuracy_interval", "selectivity", "verdict", "onset")
    assert [run[key] for key in absent] + [run["baselines"]["text"]] == [None] * 5
    assert len(LayerProbes.from_run(off).stack.weight) == 1
    later = load(command("test", "--ckpt_path", off, "--model.statistics", "true"))
    assert (later.accuracy_interval, later.selectivity) == (load(on).accuracy_interval, None)


def test_twins_across_the_split_are_named_as_the_cause(fit):
    warnings = {
        each.code: each.message for each in load(fit("--data.group_column", "none")).warnings
    }
    assert "--data.group_column" in warnings["below_chance"]
    assert "below_chance" not in [each.code for each in load(fit("--data.folds=none")).warnings]


@pytest.mark.parametrize(("name", "accuracy"), [("stsa", 0.79), ("imdb", 0.89), ("cities", 0.5)])
def test_words_alone_score_what_is_known_of_the_papers_data(name, accuracy, paper_data):
    parts = split(rows_of(name, data_dir=paper_data), 0.2, 0)
    (old, labels), (new, truth) = (
        ([Document(row.text) for row in rows], [row.label for row in rows])
        for rows in (parts.train, parts.test)
    )
    assert np.mean((text_logits(old, labels, [1, 1], new)[0] > 0) == truth) == pytest.approx(
        accuracy, abs=0.05
    )
