"""Folds share a kernel and a Hessian, and each still reaches its own optimum."""

import numpy as np
import pytest
import torch

from cd_lightning.probes import row_space
from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.budget import MemoryBudget
from cd_lightning.probes.features import Features
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import Objective
from cd_lightning.probes.optimizers import build_optimizer
from cd_lightning.probes.stack import ProbeStack
from tests.oracles import sklearn_probe
from tests.probes.test_training import CPU, finish

WIDTH = 120
FEW_ROWS, MANY_ROWS = 100, 300


def problem(rows, classes=2):
    """States of two layers, with a steep spectrum as an LLM's, and labels that they half show."""
    torch.manual_seed(0)
    labels = torch.arange(rows) % classes
    hidden = torch.randn(2, rows, WIDTH) + 0.2 * torch.randn(2, classes, WIDTH)[:, labels]
    mixing = torch.randn(2, WIDTH, WIDTH) / torch.arange(1.0, WIDTH + 1)[:, None]
    return hidden @ mixing + 1, labels


def members(rows):
    """Whether the final probes, and those of five folds, train on each row."""
    return torch.arange(-1, 5)[:, None] != torch.arange(rows) // 6 % 5


def started(states, labels, weights, budget=None):
    outputs = int(labels.max()) + 1 if labels.max() > 1 else 1
    features = Features(StateBatch(states, labels, budget, weights=weights), CPU)
    features.rescale(each_feature=True)
    loss = Objective(features, outputs, labels.expand(len(weights), -1), weights)
    stack = ProbeStack(len(weights), len(states), outputs, states.shape[-1])
    decay = 1 / len(labels)
    return stack, stack.solver(loss, build_optimizer(stack, StackedLBFGS, decay), decay)


def assert_each_folds_own(stack, states, labels, weights):
    """Held-out rows count too, and show a fold that has learned anything from them."""
    for own, by_layer in zip(weights, stack(states).detach(), strict=True):
        for x, logits in zip(states, by_layer, strict=True):
            expected = sklearn_probe(x[own], labels[own], standardize=True)[1](x)
            expected = expected.reshape(len(x), -1).T
            if len(logits) > 1:
                logits = logits - logits.mean(0)
                expected -= expected.mean(0)
            np.testing.assert_allclose(logits, expected, rtol=1e-3, atol=1e-3)


def with_one_huge_row(states):
    states[:, 7] *= 100


def with_huge_features_in_two_rows(states):
    states[:, [7, 40], :3] += 1e3


def with_a_feature_in_one_fold(states):
    states[:, 6:, 0] = 0


@pytest.mark.parametrize("rows", [FEW_ROWS, MANY_ROWS])
@pytest.mark.parametrize(
    "spoil", [None, with_one_huge_row, with_huge_features_in_two_rows, with_a_feature_in_one_fold]
)
def test_each_fold_reaches_its_own_optimum_soon_however_unlike_their_spreads(rows, spoil):
    states, labels = problem(rows)
    if spoil:
        spoil(states)
    stack, training = started(states, labels, members(rows))
    finish(training, limit=150)
    assert training.evaluation.converged.all()
    assert_each_folds_own(stack, states, labels, members(rows))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("room", [2**30, 730_000], ids=["together", "some fits at a time"])
def test_folds_in_the_row_space_need_neither_kernels_of_their_own_nor_lbfgs(
    classes, room, monkeypatch
):
    states, labels = problem(FEW_ROWS, classes)
    kernels = []
    add_gram = row_space.add_gram
    monkeypatch.setattr(row_space, "add_gram", lambda *given: kernels.append(add_gram(*given)))
    budget = MemoryBudget(row_space_bytes=room * (classes - 1))
    stack, training = started(states, labels, members(FEW_ROWS), budget)
    assert training.finished
    assert_each_folds_own(stack, states, labels, members(FEW_ROWS))
    assert len(kernels) == 2 if room == 2**30 else 2 < len(kernels) < 12
