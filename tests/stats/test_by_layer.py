"""torchmetrics' scores equal scikit-learn's, and the counts from which the resamples are made."""

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

from cd_lightning.stats.metrics import measure
from cd_lightning.stats.metrics.by_layer import LayerMetrics
from cd_lightning.stats.scores import Scores

NAMES = ["accuracy", "f1", "auc"]


def scored(outputs, labels):
    scores = Scores.of(np.array(outputs, dtype=float), np.array(labels))
    found = LayerMetrics().score(scores)
    for name, curve in measure(scores, NAMES).items():
        assert found[name] == pytest.approx(curve.values, abs=1e-12), name
    return found


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("size", [1e-3, 1, 1e9], ids=["tiny", "usual", "saturating"])
def test_two_labels_score_as_in_scikit_learn_whatever_the_logits_size(size, layers, seed):
    draw = np.random.default_rng(seed)
    labels = draw.integers(2, size=50)
    logits = size * (draw.normal(size=(layers, 50)) + labels).round(1)  # With ties.
    found = scored(logits[:, None], labels)
    assert found["accuracy"] == [accuracy_score(labels, each > 0) for each in logits]
    assert found["f1"] == pytest.approx([f1_score(labels, each > 0) for each in logits])
    assert found["auc"] == pytest.approx([roc_auc_score(labels, each) for each in logits])


def test_logits_between_0_and_1_are_not_taken_for_probabilities():
    assert scored([[[0.1, 0.2, 0.3, 0.4]]], [0, 1, 1, 1])["accuracy"] == [0.75]


@pytest.mark.parametrize("tested", [[0, 1, 2, 3], [0, 2, 3], [1, 3]])
@pytest.mark.parametrize("size", [1, 1000])
def test_more_labels_are_averaged_over_those_that_have_a_score(tested, size):
    draw = np.random.default_rng(0)
    labels = draw.choice(tested, 60)
    logits = draw.normal(size=(4, 60)) + (np.arange(4)[:, None] == labels)
    found = scored([size * logits], labels)
    assert found["accuracy"] == [accuracy_score(labels, logits.argmax(0))]
    assert found["f1"] == pytest.approx([f1_score(labels, logits.argmax(0), average="macro")])
    if size == 1:  # Larger logits give probabilities that round to ties.
        shares = torch.from_numpy(logits).softmax(0)
        by_label = [roc_auc_score(labels == label, shares[label]) for label in tested]
        assert found["auc"] == pytest.approx([np.mean(by_label)])


def test_a_score_that_the_rows_do_not_define_is_none_and_not_0():
    found = scored([[[-1, -2]], [[1, -2]]], [0, 0])
    assert found == {"accuracy": [1, 0.5], "f1": [None, 0], "auc": [None, None]}


def test_layers_with_equal_scores_tie_exactly_so_that_the_first_is_the_peak():
    draw = np.random.default_rng(0)
    labels = np.arange(999) % 2
    perfect = [(labels - draw.random(999)).round(digits) + labels for digits in range(1, 9)]
    assert set(scored(np.array(perfect)[:, None], labels)["auc"]) == {1}
    assert torch.get_default_dtype() == torch.float32
