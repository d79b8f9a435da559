import re

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import binomtest, bootstrap, spearmanr
from sklearn.metrics import (
    accuracy_score,
    balanced_accuracy_score,
    f1_score,
    mean_absolute_error,
    r2_score,
    roc_auc_score,
)

from cd_lightning.analysis.bands import band, number_curves, resampled
from cd_lightning.analysis.depths import PointFinder, with_intervals
from cd_lightning.analysis.significance import Units, beats, exceeds
from cd_lightning.analysis.text_baseline import Document, text_logits
from cd_lightning.analysis.verdict import verdict
from cd_lightning.analysis.warnings import chance_warnings, curve_warnings
from cd_lightning.probes.logits import log_odds, predictions
from cd_lightning.probes.metrics import regression_curves
from tests.simulations import curves_of


def right(accuracy, rows=400):
    """[layers, rows]: exactly these shares are right, on rows drawn anew for each layer."""
    generator = np.random.default_rng(0)
    return np.array([generator.permutation(rows) < round(each * rows) for each in accuracy])


def depths_of(accuracy, rows=400, labels=None, **options):
    labels = np.arange(rows) % 2 if labels is None else labels
    return PointFinder(
        right(accuracy, rows), np.bincount(labels).max() / rows, Units(np.arange(rows)), **options
    )


def layers(points):
    return {name: point and point.layer for name, point in points.named()}


@pytest.mark.parametrize("classes", [2, 3])
def test_a_resamples_metrics_equal_scikit_learns_on_the_repeated_rows(classes):
    generator = np.random.default_rng(0)
    labels, groups = generator.integers(classes, size=90), generator.integers(30, size=90)
    logits = torch.tensor(generator.normal(size=(2, 1 if classes == 2 else 3, 90)))
    logits = logits.round() if classes == 2 else logits  # With ties.
    units, guesses = Units(groups), predictions(logits).numpy()
    weights = next(units.resamples(0))[:3]
    found = resampled(guesses, log_odds(logits).numpy(), labels, units, weights)
    for draw, counts in enumerate(weights):
        assert counts.sum() == len(set(groups))
        rows = np.repeat(np.arange(90), counts[units.of_row].astype(int))
        for layer, own in enumerate(logits.numpy()):
            truth, guessed = labels[rows], guesses[layer, rows]
            chances = own[0, rows] if classes == 2 else softmax(own[:, rows], axis=0).T
            assert [each[draw, layer] for each in found.values()] == pytest.approx(
                [
                    accuracy_score(truth, guessed),
                    balanced_accuracy_score(truth, guessed),
                    f1_score(truth, guessed, average="binary" if classes == 2 else "macro"),
                    roc_auc_score(truth, chances, multi_class="ovr"),
                ]
            )


def accuracy_band(correct, units):
    labels = np.arange(len(correct)) % 2
    return band(accuracy_curve(correct[None], units), labels)[0]


def accuracy_curve(correct, units=None):
    rows = np.arange(correct.shape[1])
    logits = (2 * (rows % 2) - 1) * (2.0 * correct - 1)
    return curves_of(logits, rows % 2, Units(rows if units is None else units))["accuracy"]


def test_copies_of_a_row_make_the_band_no_narrower():
    (correct,) = right([0.7], 100)
    expected = bootstrap(
        [correct], np.mean, method="percentile", random_state=0
    ).confidence_interval
    assert accuracy_band(correct, np.arange(100)) == pytest.approx(expected, abs=0.015)
    copies = np.arange(900) // 9
    assert accuracy_band(correct[copies], copies) == pytest.approx(expected, abs=0.015)


def test_a_perfect_score_on_few_rows_is_not_certain():
    expected = binomtest(20, 20).proportion_ci(method="wilson")
    assert accuracy_band(np.ones(20), np.arange(20)) == pytest.approx(expected)


@pytest.mark.parametrize("rows", [12, 40, 300])
def test_on_single_rows_the_tests_decide_as_the_exact_ones_or_a_row_later(rows):
    units = Units(np.arange(rows))
    hits = (np.arange(rows) < np.arange(rows + 1)[:, None]) * 1.0
    exact = next(
        (
            k
            for k in range(rows + 1)
            if binomtest(k, rows, alternative="greater").pvalue * (rows + 1) <= 0.025
        ),
    )
    for found in (
        exceeds(hits, units, 0.5, units.unit_weights),
        beats(hits, 1 - hits, units.unit_weights),
    ):
        assert exact <= found[0].tolist().index(True) <= exact + 1


def test_the_significant_jump_passes_over_noise_at_chance():
    found = layers(depths_of([0.43, 0.49, 0.52, 0.54, 0.89, 0.9], 72).observed)
    assert (found["jump"], found["significant_jump"], found["onset"]) == (1, 4, 4)


@pytest.mark.parametrize(
    ("accuracy", "options"),
    [
        ([0.1, 0.5, 0.5], {}),  # It does not end above chance.
        ([0.9, 0.98, 0.98], {}),  # It is certain, but under 10%.
        ([0.5, 0.9, 0.9], {"constant_layers": [0]}),
        ([0.6, 0.9, 0.9], {"labels": 1 * (np.arange(400) < 40)}),  # So does the commonest label.
    ],
)
def test_what_is_no_significant_jump(accuracy, options):
    assert depths_of(accuracy, **options).observed.significant_jump is None


def test_the_onset_begins_the_run_of_layers_that_holds_the_peak():
    assert depths_of([0.5, 0.7, 0.5, 0.65, 0.7, 0.8, 0.5]).observed.onset.layer == 3
    assert depths_of([0.7, 0.8]).observed.onset.layer == 0
    assert depths_of([0.9]).observed.onset.layer == 0


def test_a_point_on_its_threshold_exists_in_half_of_the_resamples():
    depths = depths_of([0.4, 0.4, 0.7, 0.6])
    points, shares = with_intervals(depths.observed, depths.resampled(0))
    assert points.comprehension.share == shares["comprehension"] == pytest.approx(0.52, abs=0.06)
    assert (points.significant_jump.interval, points.significant_jump.share) == ([2, 2], 1)


@pytest.mark.parametrize(
    ("accuracy", "rows", "kind"),
    [
        ([0.6, 0.8, *[0.85] * 6], 400, "early"),
        ([0.5] * 4 + [0.85] * 4, 400, "sudden"),
        (np.linspace(0.5, 0.9, 16).tolist(), 400, "gradual"),
        ([0.5] * 4 + [0.63] * 4, 2000, "hard"),
        ([0.5] * 8, 400, "hard"),
        ([0.55] * 4 + [0.78] * 4, 100, "sudden"),  # A test between neighbours would miss it.
        ([0.5] * 7 + [0.75], 12, "undecided"),
    ],
)
def test_the_verdict_follows_its_rule(accuracy, rows, kind):
    ceiling = binomtest(round(max(accuracy) * rows), rows).proportion_ci().high
    assert verdict(accuracy_curve(right(accuracy, rows)), ceiling, None).type == kind


@pytest.mark.parametrize(
    ("accuracy", "text", "rows", "codes"),
    [
        ([0.47, 0.9], 0.5, 400, []),
        ([0.3, 0.9], 0.5, 400, ["below_chance"]),
        ([0.5, 0.9], 0.2, 400, ["below_chance"]),
        ([0.5, 0.9], 0.89, 400, ["text_baseline"]),
        ([0.5, 0.9], 0.5, 60, ["few_test_rows"]),
    ],
)
def test_doubts_are_raised_only_where_they_apply(accuracy, text, rows, codes):
    assert doubts(accuracy, text, rows) == codes


def doubts(accuracy, text, rows=400, widest=0.1, split="by row"):
    depths, words = depths_of(accuracy, rows), right([text], rows)
    found = chance_warnings(depths.hits, words[0], depths.units, 2, split)
    curves = accuracy_curve(right(accuracy, rows)), accuracy_curve(words)
    return [notice.code for notice in found + curve_warnings(*curves, widest, False)]


@pytest.mark.parametrize(
    "words", [("a good film", "a bad film"), ("这很好看", "这很难看"), ("+", "-")]
)
def test_the_text_baseline_reads_any_script(words):
    words = list(map(Document, words))
    assert (text_logits(words * 3, [1, 0] * 3, [1, 1], words) > 0).tolist() == [[1, 0]]


def test_in_a_split_by_group_words_that_mislead_are_no_sign_of_twins():
    assert not doubts([0.5, 0.9], 0.2, split="by group")
    assert doubts([0.5, 0.9], 0.2, widest=0.25, split="by group") == ["few_test_rows"]


def test_the_concept_depth_is_the_first_layer_halfway_from_chance_to_the_peak():
    point = accuracy_curve(right([0.5, 0.69, 0.7, 0.75, 0.9, 0.8])).concept_depth()
    assert (point.layer, point.depth, point.score, point.share) == (2, 2 / 6, 0.7, 1)
    assert point.interval == [1, 3]


@pytest.mark.parametrize(
    ("gain", "offset", "kind"), [(-2, 0, "inverted"), (2, 6, "shifted"), (0, 0, "hard")]
)
def test_a_transfer_that_fails_says_how(gain, offset, kind):
    labels, noise = np.arange(400) % 2, np.random.default_rng(0).normal(size=(4, 400))
    curves = curves_of(gain * (labels - 0.5) + offset + noise, labels, Units(np.arange(400)))
    found = verdict(curves["accuracy"], 0.6, curves["auc"], is_transfer=True)
    assert found.type == kind
    measured = {f"{each:.2f}" for curve in curves.values() for each in (*curve.values, 0.5)}
    assert set(re.findall(r"0\.\d\d", found.sentence)) <= measured


def test_a_regressions_resamples_equal_scikit_learns_on_the_repeated_rows():
    generator, units = np.random.default_rng(0), Units(np.arange(90) // 3)
    labels = generator.normal(size=(2, 90)) * [[1], [1e-4]] + 7
    predicted = labels + generator.normal(size=(3, 2, 90)) * [[1], [1e-4]]
    curves = regression_curves(torch.tensor(predicted), torch.tensor(labels.T))
    found = number_curves(curves, predicted, labels, units, 0)
    rows = np.repeat(np.arange(90), next(units.resamples(0))[0, units.of_row].astype(int))
    for layer, own in enumerate(predicted):
        for name, oracle in (("r2", r2_score), ("mae", mean_absolute_error)):
            assert curves[name][layer] == pytest.approx(oracle(labels.T, own.T))
            expected = oracle(labels.T[rows], own.T[rows])
            assert found[name].draws[0, layer] == pytest.approx(expected)
        ranks = [spearmanr(*pair).statistic for pair in zip(labels, own, strict=True)]
        assert curves.spearman[layer] == pytest.approx(np.mean(ranks))


@pytest.mark.parametrize(("groups", "kind"), [(10, "early"), (4, "undecided")])
def test_a_perfect_score_on_few_groups_counts_once_luck_cannot_explain_it(groups, kind):
    labels = np.arange(120) % 2
    curves = curves_of(
        np.tile(labels - 0.5, (30, 1)), labels, Units(np.arange(120) * groups // 120)
    )
    assert verdict(curves["accuracy"], 1, curves["auc"]).type == kind
