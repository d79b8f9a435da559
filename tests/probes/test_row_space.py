"""With fewer rows than features, training in the row space reaches scikit-learn's optimum."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import numpy as np
import pytest
import torch

from cd_lightning.probes.batch import Ranks, StateBatch
from cd_lightning.probes.budget import MemoryBudget
from cd_lightning.probes.features import Features
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import Objective
from cd_lightning.probes.optimizers import build_optimizer
from cd_lightning.probes.stack import ProbeStack
from tests.oracles import sklearn_probe
from tests.probes.test_training import CPU, finish

LAYERS, ROWS, WIDTH = 3, 36, 70
PENALTIES = [1, 1, 1, 0.1]
ONE_LAYER_AT_A_TIME = MemoryBudget(block_bytes=2000, held_rows=7)


def problem(classes=2, twins=0.3):
    """States with test rows, and the labels and weights of four fits.

    The fits are the real one, a control, a fold, and one with class weights and another λ. Each
    row is near its neighbour, which has another label.
    """
    torch.manual_seed(0)
    labels = torch.arange(2 * ROWS) % classes
    states = torch.randn(LAYERS, ROWS, WIDTH).repeat_interleave(2, dim=1)
    states += twins * (torch.randn_like(states) + torch.randn(LAYERS, classes, WIDTH)[:, labels])
    states = (states + 3 * torch.randn(LAYERS, 2 * ROWS, 1)) * torch.logspace(-1, 1, WIDTH) + 5
    labels = labels[:ROWS].repeat(4, 1)
    labels[1] = labels[1, torch.randperm(ROWS)]
    weights = torch.ones(4, ROWS, dtype=torch.float64)
    weights[2, :8] = 0
    weights[3] += 2 * labels[3]
    return states, labels, weights


def started(states, labels, weights, rows=slice(ROWS), stack=None, device=CPU, **options):
    outputs = int(labels.max()) + 1 if labels.max() > 1 else 1
    labels = labels[:, rows].to(device)
    weights = weights[:, rows].to(device)
    batch = StateBatch(states[:, rows], labels[0], options.get("budget"), weights=weights)
    features = Features(batch, device, options.get("ranks"))
    if options.get("standardize", True):
        features.rescale(each_feature=True)
    loss = Objective(features, outputs, labels, weights, [1 / each for each in PENALTIES])
    stack = stack or ProbeStack(4, LAYERS, outputs, states.shape[-1]).to(device)
    optimizer = build_optimizer(stack, StackedLBFGS, 1 / ROWS)
    return stack, stack.solver(loss, optimizer, 1 / ROWS)


def on_ranks(count, work):
    """What `work` gives for each of some ranks, which are threads."""
    barrier = Barrier(count, timeout=20)
    parts = {}

    def as_rank(rank):
        def add_up(part):
            parts[rank] = part
            barrier.wait()
            total = sum(parts[each] for each in range(count))
            barrier.wait()
            return total

        return work(Ranks(rank, count, add_up))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(as_rank, range(count)))


def assert_as_sklearn(stack, states, labels, weights, standardize=True, atol=3e-4):
    found = stack.cpu()(states).detach()
    for fit, l2 in enumerate(PENALTIES):
        own = weights[fit] > 0
        for x, logits in zip(states, found[fit], strict=True):
            arguments = x[:ROWS][own], labels[fit, own], l2, weights[fit, own].numpy(), standardize
            expected = sklearn_probe(*arguments)[1](x).reshape(len(x), -1).T
            if len(logits) > 1:  # A softmax ignores what all classes share.
                logits = logits - logits.mean(0)
                expected -= expected.mean(0)
            np.testing.assert_allclose(logits, expected, atol=atol)


@pytest.mark.parametrize(
    ("classes", "budget"),
    [(2, None), (3, None), (2, ONE_LAYER_AT_A_TIME)],
    ids=["2", "3", "streamed"],
)
def test_every_fit_equals_scikit_learns(classes, budget, device):
    data = problem(classes)
    stack, training = started(*data, budget=budget, device=device)
    assert training.finished
    assert training.evaluation.converged.all()
    assert_as_sklearn(stack, *data)


def test_a_constant_layer_and_rows_that_repeat_with_other_labels_are_solved_too():
    states, labels, weights = problem()
    states[0] = states[0, 0].clone()
    states[1] = states[1, :5].repeat(ROWS, 1)[: 2 * ROWS]
    stack, training = started(states, labels, weights)
    assert training.finished
    assert_as_sklearn(stack, states, labels, weights)


def test_rows_that_nearly_repeat_with_other_labels_are_solved_too():
    data = problem(twins=0.02)
    stack, training = started(*data)
    assert training.finished
    assert_as_sklearn(stack, *data)


def test_raw_states_with_a_huge_feature_are_solved_too():
    states, labels, weights = problem()
    states[1, :, 0] *= 3e4
    stack, training = started(states, labels, weights, standardize=False)
    finish(training)
    assert_as_sklearn(stack, states, labels, weights, standardize=False, atol=2e-3)


def test_where_the_row_space_falls_short_lbfgs_goes_on(monkeypatch):
    monkeypatch.setattr("cd_lightning.probes.row_space.MOST_STEPS", 2)
    data = problem()
    stack, training = started(*data)
    assert finish(training) > 1
    assert_as_sklearn(stack, *data, atol=2e-3)


@pytest.mark.parametrize("steps_by_lbfgs", [3, 100])
def test_a_resumed_run_ends_at_the_same_probes(steps_by_lbfgs):
    data = problem()
    stack, training = started(*data, budget=MemoryBudget(row_space_bytes=0))
    for _ in range(steps_by_lbfgs):
        training.iterate()
    assert training.finished == (steps_by_lbfgs > 3)
    assert finish(started(*data, stack=stack)[1]) <= 1
    assert_as_sklearn(stack, *data, atol=2e-3)


@pytest.mark.parametrize(("classes", "room"), [(2, 2**30), (3, 2**30), (3, 0)])
def test_ranks_with_uneven_rows_and_budgets_give_one_ranks_probes(classes, room):
    data = problem(classes)
    shares = [slice(25), slice(25, ROWS), slice(0)]
    budgets = [replace(ONE_LAYER_AT_A_TIME, row_space_bytes=room), None, None]

    def train(ranks):
        rank = ranks.index
        stack, training = started(*data, shares[rank], ranks=ranks, budget=budgets[rank])
        finish(training)
        return stack

    stacks = on_ranks(3, train)
    alone, training = started(*data)
    finish(training)
    assert all(torch.equal(each.flat(), stacks[0].flat()) for each in stacks)
    np.testing.assert_allclose(stacks[0](data[0]).detach(), alone(data[0]).detach(), atol=3e-4)
