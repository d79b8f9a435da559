import re

import numpy as np
import pytest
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

from cd_lightning.stats.baselines import Document, text_logits
from cd_lightning.stats.bootstrap import Units
from cd_lightning.stats.depth import concept_depth
from cd_lightning.stats.metrics import measure_and_resample
from cd_lightning.stats.scores import Scores
from cd_lightning.stats.significance import above_chance, above_previous_layer
from cd_lightning.stats.verdict import verdict
from cd_lightning.stats.warnings import chance_warnings, curve_warnings
from tests.simulations import curves_of, points_of, points_with_intervals


def right(accuracy, rows=400):
    """[layers, rows]: exactly these shares are right, on rows drawn anew for each layer."""
    generator = np.random.default_rng(0)
    return np.array([generator.permutation(rows) < round(each * rows) for each in accuracy])


def accuracy_curve(correct, units=None, labels=None):
    rows = np.arange(correct.shape[1])
    labels = rows % 2 if labels is None else labels
    logits = (2 * labels - 1) * (2.0 * correct - 1)
    return curves_of(logits, labels, rows if units is None else units, 0, ["accuracy"])["accuracy"]


def accuracy_band(correct, units):
    return accuracy_curve(correct[None], units).interval[0]


def points(accuracy, rows=400, labels=None, **options):
    return points_of(accuracy_curve(right(accuracy, rows), labels=labels), **options)


def repeated_rows(units, draw):
    """The rows of one of seed 0's resamples, each as often as it was drawn."""
    counts = next(Units(units).row_weights(0))[:, draw].astype(int)
    return np.repeat(np.arange(len(units)), counts)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_resamples_metrics_equal_scikit_learns_on_the_repeated_rows(classes):
    generator = np.random.default_rng(0)
    labels = generator.integers(classes, size=90)
    groups = generator.integers(30, size=90)
    logits = generator.normal(size=(2, 1 if classes == 2 else 3, 90))
    logits = logits.round() if classes == 2 else logits  # With ties.
    names = ["accuracy", "balanced_accuracy", "f1", "auc"]
    found = measure_and_resample(Scores(list(range(90)), labels, groups, logits), names, 0)
    for draw in range(3):
        rows = repeated_rows(groups, draw)
        for layer, own in enumerate(logits[..., rows]):
            truth = labels[rows]
            guessed = own[0] > 0 if classes == 2 else own.argmax(0)
            chances = own[0] if classes == 2 else softmax(own, axis=0).T
            assert [each.resamples.draws[draw, layer] for each in found.values()] == pytest.approx(
                [
                    accuracy_score(truth, guessed),
                    balanced_accuracy_score(truth, guessed),
                    f1_score(truth, guessed, average="binary" if classes == 2 else "macro"),
                    roc_auc_score(truth, chances, multi_class="ovr"),
                ]
            )


def test_a_resample_has_as_many_units_as_the_rows_have_and_each_of_them_whole():
    groups = np.repeat(np.arange(5), [1, 2, 3, 4, 5])
    (weights,) = Units(groups).row_weights(0)
    first_rows = np.searchsorted(groups, np.arange(5))
    assert (weights == weights[first_rows][groups]).all()
    assert (weights[first_rows].sum(0) == 5).all()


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


def fewest_by_the_exact_test(rows, tests):
    """The fewest hits of so many coin flips that are significant among so many tests."""
    p_values = [binomtest(k, rows, alternative="greater").pvalue for k in range(rows + 1)]
    return np.argmax(np.array(p_values) * tests <= 0.025)


@pytest.mark.parametrize("rows", [12, 40, 300])
def test_on_single_rows_the_test_against_chance_is_the_binomial_one_to_a_row(rows):
    with_k_hits = np.arange(rows) < np.arange(rows + 1)[:, None]
    found = above_chance(accuracy_curve(with_k_hits)).argmax()
    assert 0 <= found - fewest_by_the_exact_test(rows, rows + 1) <= 1


@pytest.mark.parametrize("changed", [12, 40, 300])
def test_on_single_rows_the_paired_test_is_mcnemars_to_a_row(changed):
    gained = np.arange(changed) < np.arange(changed + 1)[:, None]
    before_and_after = np.stack([~gained, gained], axis=1).reshape(-1, changed)
    unchanged = np.ones((len(before_and_after), 3 * changed), dtype=bool)
    curve = accuracy_curve(np.concatenate([before_and_after, unchanged], axis=1))
    found = above_previous_layer(curve, curve.array)[::2].argmax()
    assert abs(found - fewest_by_the_exact_test(changed, len(curve) - 1)) <= 1


def test_the_significant_jump_passes_over_noise_at_chance():
    found = points([0.43, 0.49, 0.52, 0.54, 0.89, 0.9], 72)
    assert (found.jump.layer, found.significant_jump.layer, found.onset.layer) == (1, 4, 4)


@pytest.mark.parametrize(
    ("accuracy", "options"),
    [
        ([0.1, 0.5, 0.5], {}),  # It does not end above chance.
        ([0.9, 0.98, 0.98], {}),  # It is certain, but under 10%.
        ([0.5, 0.9, 0.9], {"constant": [0]}),
        ([0.6, 0.9, 0.9], {"labels": 1 * (np.arange(400) < 40)}),  # So does the commonest label.
    ],
)
def test_what_is_no_significant_jump(accuracy, options):
    assert points(accuracy, **options).significant_jump is None


def test_the_onset_begins_the_run_of_layers_that_holds_the_peak():
    assert points([0.5, 0.7, 0.5, 0.65, 0.7, 0.8, 0.5]).onset.layer == 3
    assert points([0.7, 0.8]).onset.layer == 0
    assert points([0.9]).onset.layer == 0


def test_a_point_on_its_threshold_exists_in_half_of_the_resamples():
    points, shares = points_with_intervals(accuracy_curve(right([0.4, 0.4, 0.7, 0.6])))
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
    assert verdict(accuracy_curve(right(accuracy, rows))).type == kind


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


def doubts(accuracy, text, rows=400, split="by row"):
    curve = accuracy_curve(right(accuracy, rows))
    words = accuracy_curve(right([text], rows))
    found = chance_warnings(curve, words, 2, split) + curve_warnings(curve, words, False)
    return [notice.code for notice in found]


@pytest.mark.parametrize(
    "words", [("a good film", "a bad film"), ("这很好看", "这很难看"), ("+", "-")]
)
def test_the_text_baseline_reads_any_script(words):
    words = list(map(Document, words))
    assert (text_logits(words * 3, [1, 0] * 3, [1, 1], words) > 0).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("good", "bad", "frames"),
    [("好", "差", ("GPT很{}", "BERT真{}", "T5太{}")), ("ງາມ", "ຍາກ", ("ລາວ{}", "ນາງ{}", "ປາ{}"))],
    ids=["Chinese after a Latin word", "Lao"],
)
def test_the_text_baseline_finds_a_word_in_a_new_text_without_spaces(good, bad, frames):
    *known, new_good, new_bad = (Document(each.format(w)) for each in frames for w in (good, bad))
    logits = text_logits(known * 3, [1, 0] * 6, [1, 1], [new_good, new_bad])
    assert logits[0, 0] > 0.5
    assert logits[0, 1] < -0.5


def test_in_a_split_by_group_words_that_mislead_are_no_sign_of_twins():
    assert not doubts([0.5, 0.9], 0.2, split="by group")


def test_a_wide_interval_means_too_few_rows_however_many_there_are():
    groups = np.arange(400) // 10
    copies = accuracy_curve(right([0.5, 0.9], 40)[:, groups], groups)
    assert [each.code for each in curve_warnings(copies, None, False)] == ["few_test_rows"]


def test_the_concept_depth_is_the_first_layer_halfway_from_chance_to_the_peak():
    point = concept_depth(accuracy_curve(right([0.5, 0.69, 0.7, 0.75, 0.9, 0.8])))
    assert (point.layer, point.depth, point.score, point.share) == (2, 2 / 6, 0.7, 1)
    assert point.interval == [1, 3]


@pytest.mark.parametrize(
    ("gain", "offset", "kind"), [(-2, 0, "inverted"), (2, 6, "shifted"), (0, 0, "hard")]
)
def test_a_transfer_that_fails_says_how(gain, offset, kind):
    labels = np.arange(400) % 2
    noise = np.random.default_rng(0).normal(size=(4, 400))
    curves = curves_of(gain * (labels - 0.5) + offset + noise, labels, np.arange(400))
    found = verdict(curves["accuracy"], curves["auc"], is_transfer=True)
    assert found.type == kind
    measured = {f"{each:.2f}" for curve in curves.values() for each in (*curve.values, 0.5)}
    assert set(re.findall(r"0\.\d\d", found.sentence)) <= measured


def test_a_regressions_resamples_equal_scikit_learns_on_the_repeated_rows():
    generator = np.random.default_rng(0)
    units = np.arange(90) // 3
    labels = generator.normal(size=(2, 90)) * [[1], [1e-4]] + 7
    predicted = labels + generator.normal(size=(3, 2, 90)) * [[1], [1e-4]]
    scores = Scores(list(range(90)), labels.T, units, predicted)
    found = measure_and_resample(scores, ["r2", "spearman", "mae"], 0)
    rows = repeated_rows(units, 0)
    for layer, own in enumerate(predicted):
        for name, oracle in (("r2", r2_score), ("mae", mean_absolute_error)):
            assert found[name].values[layer] == pytest.approx(oracle(labels.T, own.T))
            expected = oracle(labels.T[rows], own.T[rows])
            assert found[name].resamples.draws[0, layer] == pytest.approx(expected)
        ranks = [spearmanr(*pair).statistic for pair in zip(labels, own, strict=True)]
        assert found["spearman"].values[layer] == pytest.approx(np.mean(ranks))


@pytest.mark.parametrize(("groups", "kind"), [(10, "early"), (4, "undecided")])
def test_a_perfect_score_on_few_groups_counts_once_luck_cannot_explain_it(groups, kind):
    labels = np.arange(120) % 2
    curves = curves_of(np.tile(labels - 0.5, (30, 1)), labels, np.arange(120) * groups // 120)
    assert verdict(curves["accuracy"], curves["auc"]).type == kind
