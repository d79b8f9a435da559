"""The concept depth, the rise and the sentence, on curves of known shape."""

import numpy as np
import pytest
from sklearn.isotonic import IsotonicRegression

from cd_lightning.stats.depth import halfway_layer, rise_of, steady_curve
from cd_lightning.stats.points import Rise
from cd_lightning.stats.verdict import verdict
from tests.stats.test_statistics import accuracy_curve, right


def judged(accuracy, words=None, rows=1000):
    text = None if words is None else accuracy_curve(right([words], rows))
    return verdict(accuracy_curve(right(accuracy, rows)), text=text)


@pytest.mark.parametrize("seed", range(20))
def test_depth_and_rise_equal_those_on_scikit_learns_isotonic_fit(seed):
    scores = 0.6 + np.random.default_rng(seed).normal(0.02, 0.05, 12).cumsum().clip(min=-0.05)
    rising = scores[: scores.argmax() + 1]
    fitted = IsotonicRegression().fit_transform(range(len(rising)), rising)
    start, end = np.searchsorted(fitted, fitted[0] + np.ptp(fitted) * np.array([0.1, 0.9]))
    assert halfway_layer(steady_curve(scores), 0.5) == np.searchsorted(
        fitted, 0.25 + max(scores) / 2
    )
    assert rise_of(steady_curve(scores)) == Rise(start, end)


@pytest.mark.parametrize(
    ("accuracy", "kind", "phrases"),
    [
        (
            [0.5, 0.85, 0.5, 0.5, 0.5, 0.5, 0.99, 0.99],
            "gradual",
            ["read from layer 6 of 8", "a bump at layer 1 does not last", "ends at layer 6"],
        ),
        (np.linspace(0.5, 0.98, 13), "gradual", ["starts at layer 2 and ends at layer 11."]),
        ([0.6] * 5 + [0.9] * 3, "sudden", ["one step, at layer 5"]),
        ([0.9] * 4, "early", ["no rise"]),
        ([0.9, 0.9, 0.902, 0.9], "early", ["ends at layer 2 and is not significant"]),
        ([0.5, 0.5, 0.9, 0.9, 0.55], "sudden", ["has fallen to 0.55"]),
    ],
)
def test_the_sentence_tells_the_curves_shape(accuracy, kind, phrases):
    found = judged(list(accuracy))
    assert found.type == kind
    assert [phrase for phrase in phrases if phrase not in found.sentence] == []
    assert "nderst" not in found.sentence


def test_a_step_is_sudden_although_its_luckiest_layer_comes_late():
    found = judged([0.55] * 10 + [0.8] * 12 + [0.84] + [0.8] * 7, rows=300)
    assert found.type == "sudden"
    assert "ends at layer 22, though most of it is at layer 10" in found.sentence


@pytest.mark.parametrize(
    ("words", "rows", "kind", "phrase"),
    [
        (0.7, 1000, "gradual", "beats the words alone (0.70) from layer 3."),
        (0.9, 1000, "lexical", "no better than the words alone (0.90)"),
        (0.99, 1000, "lexical", "no better than the words alone (0.99)"),
        (0.85, 60, "gradual", "cannot tell whether the probe beats the words alone (0.85)"),
        (0.2, 1000, "gradual", "(0.20) from layer 1."),  # Layer 0 beats them, but not chance.
    ],
)
def test_the_sentence_says_how_the_probe_fares_against_the_words(words, rows, kind, phrase):
    found = judged([0.5, 0.6, 0.7, 0.8, 0.9, 0.9], words, rows)
    assert (found.type, phrase in found.sentence) == (kind, True), found.sentence


def test_a_few_rows_that_all_agree_do_not_make_a_curve_lexical():
    assert judged([1, 1], 1, rows=80).type == "lexical"
    assert "cannot tell" in judged([1, 1], 1, rows=20).sentence
