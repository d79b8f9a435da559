"""Products with the states equal plain ones in float64, at sizes on both sides of each kernel."""

import pytest
import torch

from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.features import Features

SHAPES = [(50, 20), (129, 97), (701, 400)]


def features_and_matrix(rows, width):
    torch.manual_seed(0)
    states = torch.randn(2, rows, width) + 2
    centred = states.double() - states.double().mean(1, keepdim=True)
    matrix = torch.cat([centred, torch.ones(2, rows, 1)], dim=2)
    return Features(StateBatch(states, torch.zeros(rows)), torch.device("cpu")), matrix


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize(("rows", "width"), SHAPES)
@pytest.mark.parametrize(("fits", "classes"), [(1, 1), (3, 7)])
def test_products_with_every_fit_and_class(rows, width, fits, classes):
    features, matrix = features_and_matrix(rows, width)
    parameters = torch.randn(fits, 2, classes, width + 1, dtype=torch.float64)
    values = torch.randn(fits, 2, classes, rows, dtype=torch.float64)
    assert_near(features.times(parameters, [0, 1]), parameters @ matrix.mT)
    assert_near(features.transposed_times(values, [0, 1]), values @ matrix)
