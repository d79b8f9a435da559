"""--data.baseline_column, against scikit-learn and SciPy."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from cd_lightning import InputError, probe

ROWS = 400


def run(labels, scores, strengths=(0, 0, 4), **options):
    """Probes states in which the label can be read as strongly as each layer's strength says."""
    states = np.random.RandomState(0).randn(ROWS, len(strengths), 4)
    states[:, :, 0] += np.outer(labels, strengths)
    rows = {"text": [f"row {at}" for at in range(ROWS)], "judge": scores}
    options = {"test_size": 0.5, "progress": False, "device": "cpu"} | options
    result = probe(rows, labels, states=states, baseline_column="judge", **options)
    return result, pd.read_csv(io.BytesIO(result.files["test_scores.csv"])).id.to_numpy()


LABELS = np.arange(ROWS) % 2
NOISE = np.random.RandomState(1).randn(ROWS)


@pytest.mark.parametrize("spelled", [np.array, lambda x: -np.exp(9 * x)])
def test_a_score_has_its_own_auc_whatever_its_sign_and_scale(spelled):
    result, tested = run(LABELS, spelled(LABELS + NOISE))
    expected = roc_auc_score(LABELS[tested], (LABELS + NOISE)[tested])
    assert result.baselines.column == pytest.approx(expected)
    assert result.baselines.column_score == pytest.approx(0.69, abs=0.07)  # Φ(0.5).
    assert result.beats_column.layer == 2
    assert re.search(r'beats "judge" .accuracy 0.\d+. from layer 2.$', result.verdict.sentence)


def test_a_probe_above_chance_does_not_beat_a_better_score():
    result, _ = run(LABELS, 5 * LABELS + NOISE, strengths=(0, 2), metric="auc")
    assert result.concept_depth.layer == 1
    assert result.beats_column is None
    assert result.verdict.sentence.endswith('significantly beat "judge" (AUC 1.00).')


def test_a_regression_and_three_classes_take_a_score_too():
    numbers = np.random.RandomState(2).randn(ROWS)
    result, tested = run(numbers, NOISE - numbers, task="regression")
    expected = spearmanr(numbers[tested], (numbers - NOISE)[tested])[0]
    assert result.baselines.column == pytest.approx(expected)
    classes = np.arange(ROWS) % 3
    assert run(classes, 9 * classes + NOISE, statistics=False)[0].baselines.column > 0.99


def test_decimal_commas_are_read_and_a_cell_without_a_number_is_refused():
    scores = [f"{each:.4f}" for each in LABELS + NOISE]
    with_commas = [each.replace(".", ",") for each in scores]
    found = [run(LABELS, each, statistics=False)[0].baselines for each in (scores, with_commas)]
    assert found[0] == found[1]
    with pytest.raises(InputError, match='"judge" is "n/a" in row 399'):
        run(LABELS, [*scores[1:], "n/a"])
