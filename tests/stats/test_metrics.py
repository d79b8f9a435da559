import pytest
import torch
from sklearn.metrics import (
    accuracy_score,
    balanced_accuracy_score,
    f1_score,
    matthews_corrcoef,
    roc_auc_score,
)

from cd_lightning.stats.metrics import measure
from cd_lightning.stats.metrics.of_classes import CLASS_METRICS
from cd_lightning.stats.scores import Scores

SHAPES = {
    "usual": lambda z: z,
    "very large": lambda z: z * 1e30,
    "very large and close": lambda z: z + 1e9,
    "very small": lambda z: z * 1e-30,
    "all between 0 and 1": torch.sigmoid,
    "tied": torch.round,
    "all zero": torch.zeros_like,
}


def layer_curves(logits, labels):
    scores = Scores.of(logits.double().numpy(), labels.numpy())
    curves = measure(scores, [each.name for each in CLASS_METRICS])
    return {name: curve.values for name, curve in curves.items()}


@pytest.mark.parametrize("layers", [1, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_metrics_equal_scikit_learns(shape, layers):
    torch.manual_seed(0)
    labels = (torch.rand(301) < 0.4).long()
    logits = SHAPES[shape](torch.randn(layers, 301, dtype=torch.float64) + labels - 0.5)
    curves = layer_curves(logits[:, None], labels)
    assert curves["accuracy"] == pytest.approx([accuracy_score(labels, z > 0) for z in logits])
    balanced = [balanced_accuracy_score(labels, z > 0) for z in logits]
    assert curves["balanced_accuracy"] == pytest.approx(balanced)
    assert curves["f1"] == pytest.approx([f1_score(labels, z > 0) for z in logits])
    assert curves["mcc"] == pytest.approx([matthews_corrcoef(labels, z > 0) for z in logits])
    assert curves["auc"] == pytest.approx([roc_auc_score(labels, z) for z in logits], abs=1e-6)


def four_classes():
    torch.manual_seed(0)
    labels = torch.multinomial(torch.tensor([5.0, 3, 1, 1]), 301, replacement=True)
    return torch.randn(4, 301, dtype=torch.float64) + torch.eye(4)[labels].T, labels


def test_more_classes_get_macro_f1_and_one_against_the_rest_auc():
    logits, labels = four_classes()
    curves = layer_curves(logits[None], labels)
    guesses = logits.argmax(0)
    assert curves["accuracy"] == pytest.approx([accuracy_score(labels, guesses)])
    assert curves["balanced_accuracy"] == pytest.approx([balanced_accuracy_score(labels, guesses)])
    assert curves["f1"] == pytest.approx([f1_score(labels, guesses, average="macro")])
    assert curves["mcc"] == pytest.approx([matthews_corrcoef(labels, guesses)])
    auc = roc_auc_score(labels, logits.softmax(0).T, multi_class="ovr")
    assert curves["auc"] == pytest.approx([auc], abs=1e-6)


def test_probabilities_that_round_to_1_still_rank_the_rows():
    logits, labels = four_classes()
    margins = [logits[k] - logits[torch.arange(4) != k].amax(0) for k in range(4)]
    auc = sum(roc_auc_score(labels == k, margins[k]) for k in range(4)) / 4
    assert layer_curves(1e9 * logits[None], labels)["auc"] == pytest.approx([auc], abs=1e-6)


def test_seven_of_ten_is_not_below_the_threshold_of_comprehension():
    logits = torch.tensor([[[1.0] * 7 + [-1.0] * 3]])
    assert layer_curves(logits, torch.ones(10, dtype=torch.long))["accuracy"] == [0.7]


def test_undefined_metrics_are_none():
    curves = layer_curves(-torch.ones(1, 1, 5), torch.zeros(5, dtype=torch.long))
    assert (curves["accuracy"], curves["f1"], curves["auc"]) == ([1.0], [None], [None])
    assert curves["mcc"] == [None]
