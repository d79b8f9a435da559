"""`Result.predict`, its threshold for a false-positive rate, and its mark on long rows."""

import pickle
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from cd_lightning import InputError, load, probe
from cd_lightning.data import geography
from cd_lightning.experiments.predict import threshold
from cd_lightning.experiments.predict.threshold import threshold_for
from tests import tiny

ROWS = geography.statements()
TEXTS = ROWS.texts("statement")[:160]
LABELS = ROWS.texts("label")[:160]
GROUPS = ROWS.texts("city")[:160]
NEW = ROWS.texts("statement")[160:200]
QUIET = {"device": "cpu", "progress": False}


@pytest.fixture
def result(llama):
    return probe(TEXTS, LABELS, groups=GROUPS, llm=llama, statistics=False, folds=None, **QUIET)


def test_a_result_without_a_folder_predicts_from_the_plain_states(result):
    table = result.predict(NEW, layer=1, **QUIET)
    logits = tiny.states(NEW)[:, 1] @ result.weight[1, 0] + result.bias[1, 0]
    assert list(table) == ["row", "text", "prediction", "probability", "too_long"]
    assert table.probability.tolist() == pytest.approx(logits.sigmoid().tolist(), abs=1e-3)
    assert pickle.loads(pickle.dumps(result)).predict(NEW, layer=1, **QUIET).equals(table)


def test_a_model_in_memory_predicts_as_long_as_it_is_the_same():
    model = tiny.model()
    options = {"tokenizer": tiny.tokenizer(), "statistics": False, "template": "Is {claim}"}
    result = probe({"claim": TEXTS}, LABELS, groups=GROUPS, llm=model, **options, **QUIET)
    assert len(result.predict(NEW, false_positive_rate=0.1, **QUIET)) == len(NEW)
    with pytest.raises(InputError, match="differs in its weights"):
        result.predict(NEW, llm=tiny.model(seed=1), **QUIET)


def test_a_loaded_result_gives_the_table_of_the_command(fit, command, capsys):
    run = fit("--data.limit", 120, "--model.statistics", "false", "--model.l2", "[1,100]")
    pd.DataFrame({"statement": [*NEW, "", NEW[0] * 9], "prediction": 1}).to_csv("new.csv")
    flags = ("--data.dataset", "new.csv", "--false_positive_rate", 0.1, "--output", "out.parquet")
    command("predict", "--ckpt_path", run, *flags)
    table = load(run).predict("new.csv", false_positive_rate=0.1, **QUIET)
    pd.testing.assert_frame_equal(table, pd.read_parquet("out.parquet"))
    assert table.too_long.tolist() == [False] * len(NEW) + [None, True]
    printed = " ".join(capsys.readouterr().out.split())
    assert "flags at most 10% of the 60" in printed
    assert "too_long marks 1 row" in printed


def test_a_long_row_is_marked_even_where_a_long_template_or_a_cut_hides_it(llama, caplog):
    options = {"template": "Read this. " * 8 + "{text}", "max_tokens": 90, "pooling": "max"}
    result = probe(TEXTS, LABELS, groups=GROUPS, llm=llama, statistics=False, **options, **QUIET)
    table = result.predict([NEW[0], NEW[0] + " So it is." * 20], **QUIET)
    assert table.too_long.tolist() == [False, True]
    assert "too_long marks 1 row" in caplog.text


def test_the_threshold_is_that_of_scikit_learn_s_scores_out_of_fold_by_group(result, monkeypatch):
    folds = {}
    fold_numbers = threshold.fold_numbers

    def noted(*args):
        folds.update(fold_numbers(*args))
        return folds

    monkeypatch.setattr(threshold, "fold_numbers", noted)
    table = result.predict(NEW, layer=2, false_positive_rate=0.1, **QUIET)
    assert len(folds) == result.n_train
    assert len({(GROUPS[row], fold) for row, fold in folds.items()}) == result.n_train / 2
    states = tiny.states([TEXTS[row] for row in folds])[:, 2].double().numpy()
    labels = np.array([int(LABELS[row]) for row in folds])
    oracle = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=2000))
    with threadpool_limits(1):
        split = PredefinedSplit(list(folds.values()))
        scores = cross_val_predict(oracle, states, labels, cv=split, method="predict_proba")[:, 1]
    # Of 64 negative rows, the sixth highest: 6 / 65 is the last such share within 10%.
    assert table.threshold[0] == pytest.approx(np.sort(scores[labels == 0])[-6], abs=5e-3)
    assert (table.prediction == "1").equals(table.probability > table.threshold)


@pytest.mark.parametrize("options", [{"probe": "mean_difference"}, {"probe": "mlp"}, {"folds": 3}])
def test_other_probes_and_a_run_in_folds_get_a_threshold_too(llama, options):
    rows = slice(0, 60)
    run = probe(
        TEXTS[rows],
        LABELS[rows],
        groups=GROUPS[rows],
        llm=llama,
        statistics=False,
        **options,
        **QUIET,
    )
    strict, lax = (run.predict(NEW, false_positive_rate=rate, **QUIET) for rate in (0.05, 0.9))
    assert strict.threshold[0] > lax.threshold[0]
    assert (strict.prediction == "1").sum() < (lax.prediction == "1").sum()


def named(llama, no, yes, **options):
    labels = [[no, yes][int(each)] for each in LABELS]
    return probe(TEXTS, labels, groups=GROUPS, llm=llama, statistics=False, **options, **QUIET)


@pytest.mark.parametrize(
    ("no", "yes", "is_plain"),
    [
        ("low", "high", False),
        ("safe", "unsafe", False),
        ("No", "Yes", True),
        ("not spam", "spam", True),
    ],
)
def test_a_rate_is_refused_unless_it_is_plain_which_label_to_flag(no, yes, is_plain, llama):
    run = named(llama, no, yes)
    refusal = pytest.raises(InputError, match=r"Name it as --data\.positive_label")
    with nullcontext() if is_plain else refusal:
        assert yes in run.predict(NEW, false_positive_rate=0.5, **QUIET).prediction.tolist()


def test_a_label_that_is_named_in_predict_is_flagged_as_if_fit_had_named_it(llama, command, capsys):
    pd.DataFrame(
        {"text": TEXTS, "label": [["low", "high"][int(y)] for y in LABELS], "city": GROUPS}
    ).to_csv("a.csv")
    pd.DataFrame({"text": NEW}).to_csv("new.csv")
    options = {"llm": llama, "groups": "city", "statistics": False, "root_dir": ".", **QUIET}
    asked = {"layer": 2, "false_positive_rate": 0.2, **QUIET}
    expected = probe("a.csv", positive_label="high", **options).predict("new.csv", **asked)
    run = probe("a.csv", **options)
    assert run.positive_label == "low"
    run.predict("new.csv", positive_label="low", **asked)  # Its threshold must not be reused.
    found = run.predict("new.csv", positive_label="HIGH", **asked)
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)
    flags = ["--ckpt_path", run.folder, "--data.dataset=new.csv", "--layer=2", "--output=p.parquet"]
    command("predict", *flags, "--false_positive_rate=0.2", "--data.positive_label=high")
    pd.testing.assert_frame_equal(pd.read_parquet("p.parquet"), found)
    printed = " ".join(capsys.readouterr().out.split())
    assert 'Threshold: "high" is' in printed
    assert 'probability of "high"' in printed


def test_a_threshold_keeps_its_rate_on_new_rows():
    generator = np.random.RandomState(0)
    labels = np.arange(100) % 2
    thresholds = [threshold_for(generator.rand(100), labels, 0.05).logit for _ in range(2000)]
    assert 0.03 < 1 - np.mean(thresholds) <= 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"false_positive_rate": 0.01}, r"needs 100 different training rows.* has 64. Pass 0.016"),
        ({"false_positive_rate": 5}, "Pass a share"),
        ({"positive_label": "2"}, "Pass one of: 0, 1"),
        ({"layer": 3}, "from 0 to 2"),
        ({"text_colum": "x"}, "Did you mean text_column"),
    ],
)
def test_what_cannot_be_predicted_is_refused(result, options, message):
    with pytest.raises(InputError, match=message):
        result.predict(NEW, **options, **QUIET)
