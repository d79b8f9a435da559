import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

from cd_lightning.probes.metrics import layer_curves

SHAPES = {
    "usual": lambda z: z,
    "very large": lambda z: z * 1e30,
    "very large and close": lambda z: z + 1e9,
    "very small": lambda z: z * 1e-30,
    "all between 0 and 1": torch.sigmoid,
    "tied": torch.round,
    "all zero": torch.zeros_like,
}


@pytest.mark.parametrize("layers", [1, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_metrics_equal_scikit_learns(shape, layers):
    torch.manual_seed(0)
    labels = (torch.rand(301) < 0.4).long()
    logits = SHAPES[shape](torch.randn(layers, 301, dtype=torch.float64) + labels - 0.5)
    curves = layer_curves(logits, labels)
    assert curves.accuracy == pytest.approx([accuracy_score(labels, z > 0) for z in logits])
    assert curves.f1 == pytest.approx([f1_score(labels, z > 0) for z in logits])
    assert curves.auc == pytest.approx([roc_auc_score(labels, z) for z in logits], abs=1e-6)


def test_seven_of_ten_is_not_below_the_threshold_of_comprehension():
    logits = torch.tensor([[1.0] * 7 + [-1.0] * 3])
    assert layer_curves(logits, torch.ones(10, dtype=torch.long)).accuracy == [0.7]


def test_undefined_metrics_are_none():
    curves = layer_curves(-torch.ones(1, 5), torch.zeros(5, dtype=torch.long))
    assert (curves.accuracy, curves.f1, curves.auc) == ([1.0], [None], [None])
