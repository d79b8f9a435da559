import pytest
import torch

from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.features import Features
from cd_lightning.probes.sketch import CURVATURE, Sketch


def inverse_of(states, strength=1.0, decay=0.01):
    """The sketch's, for one layer's weights: [width, width]."""
    features = Features(StateBatch(states[None], torch.zeros(len(states))), torch.device("cpu"))
    sketch = Sketch(features, slice(None), decay, torch.tensor([strength]).double())
    units = torch.eye(states.shape[1] + 1).double()
    return sketch(units[:, None, None, None])[:-1, 0, 0, 0, :-1]


def test_states_of_few_directions_get_the_true_inverse():
    torch.manual_seed(0)
    states = torch.randn(200, 5) @ torch.randn(5, 80) / 30
    centred = (states - states.mean(0)).double()
    hessian = 2 * CURVATURE * centred.T @ centred / 200 + 0.01 * torch.eye(80)
    assert inverse_of(states, strength=2.0) == pytest.approx(hessian.inverse(), abs=0.05)


@pytest.mark.parametrize("scale", [0, 1e-12, 1, 1e6])
@pytest.mark.parametrize(("rows", "width"), [(3, 50), (100, 50), (100, 1)])
def test_the_inverse_is_positive_definite_whatever_the_states(scale, rows, width):
    torch.manual_seed(0)
    states = scale * torch.randn(rows, width)
    states[:, 0] *= 1e4
    inverse = inverse_of(states)
    assert torch.linalg.eigvalsh(inverse + inverse.T).min() > 0


def test_a_rank_may_have_no_layer():
    features = Features(StateBatch(torch.randn(2, 9, 4), torch.zeros(9)), torch.device("cpu"))
    sketch = Sketch(features, slice(2, None, 3), 0.1, torch.ones(1).double())
    assert sketch(torch.ones(1, 1, 0, 1, 5).double()).shape == (1, 1, 0, 1, 5)
