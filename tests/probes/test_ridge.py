"""Ridge and its choice of λ, against scikit-learn."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.preprocessing import StandardScaler

from cd_lightning.config.settings import ProbeSettings, RecordedSettings
from cd_lightning.data.examples import Example
from cd_lightning.data.split import Split
from cd_lightning.probes.batch import Ranks, StateBatch
from cd_lightning.probes.budget import MemoryBudget
from cd_lightning.probes.design import Design
from cd_lightning.probes.ridge_training import PENALTIES, RidgeTraining
from cd_lightning.probes.training import Job, new_stack
from cd_lightning.tasks import task_for


def problem(rows, width, groups=None):
    """Layer 0 says little of the targets, layer 1 much, and layer 2 is constant."""
    torch.manual_seed(0)
    states = torch.randn(3, rows, width) * torch.logspace(-1, 1, width) + 50
    states[2] = 3
    targets = (states[1] + states[0] / 3) @ torch.randn(width, 2) + 3 * torch.randn(rows, 2)
    if groups is not None:  # A group shares much of its noise, which rows left out alone miss.
        shared = torch.randn(rows, width + 2)[groups]
        states[:2] += 5 * shared[:, 2:]
        targets += 5 * shared[:, :2]
    return states, targets.double().numpy()


def trained(states, targets, groups=None, budget=None, **flags):
    rows = [
        Example(n, (str(n),), tuple(each), None if groups is None else str(groups[n]), bin=0)
        for n, each in enumerate(targets.tolist())
    ]
    settings = ProbeSettings(**{"statistics": False} | flags)
    ids = list(range(len(rows)))
    columns = list(map(str, range(targets.shape[1])))
    task = task_for(RecordedSettings(task="regression", label_column=columns))
    design = Design(settings, Split(rows, []), task, dict(enumerate(ids)), 0, inner_folds=False)
    stack = new_stack(settings, design, (len(states), states.shape[2]), torch.float64, seed=0)
    batch = StateBatch(states, torch.tensor(targets), budget, ids)
    training = RidgeTraining(
        Job(settings, design, stack, None, design.weighted(batch), Ranks(), None)
    )
    training.iterate()
    return stack, training.summary(1)


@pytest.mark.parametrize("shape", [(120, 12), (30, 50), (40, 40), (1100, 5)])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"l2": 3.0},
        {"l2": [0.1, 30, 1e4], "standardize": False},
        {"l2_per_target": False},
        {"budget": MemoryBudget(block_bytes=900, held_rows=7, spill=Path())},
    ],
)
def test_every_layer_equals_ridge_cv(shape, flags):
    states, targets = problem(*shape)
    stack, summary = trained(states, targets, **flags)
    fresh = states + torch.randn_like(states)
    for layer in (0, 1):
        scaler = StandardScaler(with_std=flags.get("standardize", True)).fit(states[layer].double())
        old, new = (scaler.transform(each[layer].double()) for each in (states, fresh))
        penalties = np.atleast_1d(flags.get("l2", PENALTIES))
        theirs = RidgeCV(penalties, alpha_per_target=flags.get("l2_per_target", True))
        theirs.fit(old, targets)
        assert summary.l2_by_target[layer] == np.broadcast_to(theirs.alpha_, 2).tolist()
        found = stack.answers(fresh)[0, layer].T.detach().numpy()
        assert found == pytest.approx(theirs.predict(new), abs=1e-4 * targets.std())
    assert not stack.weight[0, 2].any()
    assert stack.bias[0, 2].tolist() == pytest.approx(targets.mean(0))


def test_wide_ridge_with_repeated_rows_has_the_objective_and_the_penalty_of_ridge_cv():
    states, targets = problem(210, 300)
    states[:, 200:] = states[:, :10]
    _, summary = trained(states[:2], targets, l2=[1e-3, 1, 30, 1e3], standardize=False)
    for layer, own in enumerate(states[:2].double().numpy()):
        theirs = RidgeCV([1e-3, 1, 30, 1e3], alpha_per_target=True).fit(own, targets)
        errors = np.square(theirs.predict(own) - targets).sum()
        penalty = theirs.alpha_ @ np.square(theirs.coef_).sum(1)
        assert summary.l2_by_target[layer] == theirs.alpha_.tolist()
        assert summary.objective[layer] == pytest.approx((errors + penalty) / (2 * 210), rel=1e-4)


@pytest.mark.parametrize("sizes", [[1, 2, 3] * 6, [20, 25, 1, 30]], ids=["small", "past the width"])
def test_with_groups_whole_groups_are_left_out(sizes):
    groups = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    states, targets = problem(len(groups), 12, groups)
    penalties = [0.01, 1, 10, 30, 100, 1e3, 1e4]
    _, summary = trained(states, targets, groups, l2=penalties, standardize=False)
    errors = [
        [
            np.square(
                cross_val_predict(Ridge(l2), own, targets, groups=groups, cv=LeaveOneGroupOut())
                - targets
            ).sum(0)
            for l2 in penalties
        ]
        for own in states[:2].double().numpy()
    ]
    assert summary.l2_by_target[:2] == np.take(penalties, np.argmin(errors, 1)).tolist()
    assert summary.best_layer == (np.min(errors, 1) / targets.var(0)).sum(1).argmin()
