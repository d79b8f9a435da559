"""The concept depth, the rise and the sentence, on curves of known shape."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.isotonic import IsotonicRegression

from cd_lightning.stats.depth import halfway_layer, rise_of, steady_curve
from cd_lightning.stats.points import Rise
from cd_lightning.stats.significance import most_gain_over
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
            "sudden",
            ["read from layer 6 of 8", "after a temporary rise at layer 1."],
        ),
        (np.linspace(0.5, 0.98, 13), "gradual", ["is 0.74 there and peaks at 0.98, against 0.50"]),
        ([0.9] * 4, "early", ["Accuracy peaks there, at 0.90, against 0.50 by chance."]),
        ([0.5, 0.5, 0.9, 0.9, 0.55], "sudden", ["by the last layer it has fallen to 0.55."]),
        ([0.5, 0.5, 0.62, 0.62], "hard", ["can be read only weakly, from layer 2 of 4"]),
        ([0.5, 0.52, 0.5], "hard", ["The labels cannot be read", "peaks at 0.52, at layer 1"]),
        # What lies below chance is no part of the rise.
        ([0.3, 0.4, 0.5, 0.55, 0.6, 0.65, 0.9, 0.9], "sudden", []),
    ],
)
def test_two_sentences_tell_where_and_how_well(accuracy, kind, phrases):
    found = judged(list(accuracy))
    assert found.type == kind
    assert [phrase for phrase in phrases if phrase not in found.sentence] == []
    assert found.sentence.count(". ") == 1


def test_the_usual_answer_has_nothing_but_the_depth_the_scores_and_the_bag_of_words():
    assert judged([0.5, 0.55, 0.82, 0.92], 0.44).sentence == (
        "The labels can be read from layer 2 of 4 (95% interval 2 to 2). Accuracy is 0.82 there "
        "and peaks at 0.92, against 0.44 for a bag of words."
    )


def test_a_step_is_sudden_although_its_luckiest_layer_comes_late():
    found = judged([0.55] * 10 + [0.8] * 12 + [0.84] + [0.8] * 7, rows=300)
    assert found.type == "sudden"


@pytest.mark.parametrize(
    ("words", "rows", "kind", "phrase"),
    [
        (0.7, 1000, "gradual", "0.70 for a bag of words, which the probe beats only from layer 3."),
        (0.9, 1000, "lexical", "), but no better than from a bag of words."),
        (0.99, 1000, "lexical", "against 0.99 for a bag of words."),
        (0.85, 60, "gradual", "but not significantly better than from a bag of words."),
        (0.2, 1000, "gradual", "against 0.50 by chance and 0.20 for a bag of words."),
    ],
)
def test_the_sentence_says_how_the_probe_fares_against_the_words(words, rows, kind, phrase):
    found = judged([0.5, 0.6, 0.7, 0.8, 0.9, 0.9], words, rows)
    assert (found.type, phrase in found.sentence) == (kind, True), found.sentence


def test_with_folds_the_gain_over_the_words_has_a_wider_interval():
    curve, text = (accuracy_curve(right([share], 1000)) for share in (0.8, 0.78))
    folded = replace(curve, resamples=replace(curve.bootstrap, variance_factor=2))
    gain = curve.top - text.top
    margins = [most_gain_over(each, text) - gain for each in (curve, folded)]
    assert margins[1] == pytest.approx(2**0.5 * margins[0], rel=0.02)


def test_a_few_rows_that_all_agree_do_not_make_a_curve_lexical():
    assert judged([1, 1], 1, rows=80).type == "lexical"
    assert "not significantly better" in judged([1, 1], 1, rows=20).sentence
