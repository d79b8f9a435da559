from functools import partial

import numpy as np
import pytest
import torch

from cd_lightning.config.errors import InputError
from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.budget import MemoryBudget
from cd_lightning.probes.features import Features
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import Objective
from cd_lightning.probes.optimizers import build_optimizer
from cd_lightning.probes.stack import ProbeStack
from tests.oracles import objective, sklearn_probe

CPU = torch.device("cpu")
TEST_ROWS = 200


def problem(rows=300, width=40, signal=1.0, positive=0.5, seed=0):
    """Correlated, uncentred states, [3, rows + TEST_ROWS, width], whose signal grows by layer."""
    torch.manual_seed(seed)
    labels = (torch.rand(rows + TEST_ROWS) < positive).long()
    mixing = torch.randn(3, width, width) * torch.logspace(0, -2, width)[:, None]
    states = torch.randn(3, len(labels), width) @ mixing + 3 * torch.randn(3, 1, width)
    shift = signal * torch.tensor([0, 0.1, 0.3])[:, None, None] * torch.randn(3, 1, width)
    return states + shift * labels[:, None], labels


def start(
    states,
    labels,
    l2=1.0,
    factory=StackedLBFGS,
    device=CPU,
    row_weights=None,
    budget=None,
):
    """labels: [rows], or [fits, rows]."""
    labels = labels.reshape(-1, states.shape[1])
    outputs = int(labels.max()) + 1 if labels.max() > 1 else 1
    stack = ProbeStack(len(labels), len(states), outputs, states.shape[2]).to(device)
    row_weights = torch.ones_like(labels) if row_weights is None else row_weights
    features = Features(StateBatch(states, labels[0], budget), device)
    loss = Objective(features, outputs, labels.to(device), row_weights.to(device))
    decay = l2 / states.shape[1]
    optimizer = build_optimizer(stack, factory, decay)
    return stack, stack.solver(loss, optimizer, decay)


def finish(training, limit=1000):
    for iterations in range(limit):
        if training.finished:
            return iterations
        training.iterate()
    raise AssertionError("training did not finish")


def assert_optimal(states, labels, l2=1.0, **options):
    train = slice(0, -TEST_ROWS)
    stack, training = start(states[:, train], labels[train], l2, **options)
    finish(training, 5000 if "factory" in options else 1000)
    assert training.evaluation.converged.all()
    stack.cpu().requires_grad_(False)
    for x, weight, logits in zip(states, stack.weight[0], stack(states)[0, :, 0], strict=True):
        best, theirs = sklearn_probe(x[train], labels[train], l2)
        ours = objective(x[train], labels[train], weight.numpy(), logits[train], l2)
        assert ours == pytest.approx(best, rel=1e-5)
        assert ((logits[-TEST_ROWS:].numpy() > 0) != (theirs(x[-TEST_ROWS:]) > 0)).sum() <= 1


def scaled(factor, columns=slice(None), **options):
    states, labels = problem(**options)
    states[..., columns] *= factor
    return states, labels


def with_constants(columns, **options):
    states, labels = problem(**options)
    states[..., columns] = 7.3
    return states, labels


HARD = {
    "usual": problem,
    "fewer rows than dimensions": partial(problem, rows=30, width=200),
    "separable": partial(problem, signal=30),
    "50 times as large": partial(scaled, 50),
    "50 times as large and separable": partial(scaled, 50, signal=30),
    "50 times as large with few rows": partial(scaled, 50, rows=30, width=200),
    "tiny": partial(scaled, 1e-3),
    "a few huge features": partial(scaled, 1e5, slice(2)),
    "some constant features": partial(with_constants, slice(10)),
    "only constant features": partial(with_constants, slice(None), positive=0.3),
    "imbalanced": partial(problem, positive=0.05),
    "one feature": partial(problem, width=1),
}


@pytest.mark.parametrize("case", HARD)
def test_every_layer_reaches_scikit_learns_optimum(case, device):
    for seed in range(3):
        assert_optimal(*HARD[case](seed=seed), device=device)


@pytest.mark.parametrize(("signal", "scale"), [(0.3, 1), (10, 1), (0.3, 50), (10, 50), (0.3, 1e-3)])
@pytest.mark.parametrize("rows", [30, 300])
def test_softmax_probes_reach_scikit_learns_optimum(signal, scale, rows, device):
    states, _ = problem(rows)
    labels = torch.tensor([0, 0, 0, 1, 1, 2, 3] * 100)[: states.shape[1]]
    states = scale * (states + signal * torch.randn(3, 4, 40)[:, labels])
    stack, training = start(states[:, :rows], labels[:rows], device=device)
    finish(training)
    assert training.evaluation.converged.all()
    stack.cpu().requires_grad_(False)
    for x, weight, logits in zip(states, stack.weight[0], stack(states)[0].mT, strict=True):
        best, theirs = sklearn_probe(x[:rows], labels[:rows])
        ours = objective(x[:rows], labels[:rows], weight.numpy(), logits[:rows])
        assert ours == pytest.approx(best, rel=1e-5)
        assert (logits.argmax(1).numpy() != theirs(x).argmax(1)).sum() <= 1


def test_a_hessian_for_each_class_reaches_the_same_optimum_sooner(monkeypatch):
    torch.manual_seed(0)
    labels = torch.multinomial(1 / torch.arange(1.0, 13), 1500, replacement=True)
    states = 3 * (torch.randn(1, 1500, 48) + 0.6 * torch.randn(1, 12, 48)[:, labels])
    _, classwise = start(states, labels)
    steps = finish(classwise)
    monkeypatch.setattr("cd_lightning.probes.budget.CLASSWISE_BYTES", 0)
    _, shared = start(states, labels)
    assert steps < 0.7 * finish(shared)
    assert classwise.evaluation.value.item() == pytest.approx(shared.evaluation.value.item())


@pytest.mark.parametrize("l2", [1e-3, 100.0])
def test_l2_is_the_inverse_of_scikit_learns_c(l2):
    assert_optimal(*problem(), l2)


def test_a_layer_near_chance_whose_logits_are_all_small_predicts_as_the_optimum_too():
    states, labels = scaled(0.02, signal=0)
    stack, training = start(states, labels)
    finish(training)
    for x, logits in zip(states, stack(states)[0, :, 0].detach(), strict=True):
        expected = sklearn_probe(x, labels)[1](x)
        np.testing.assert_allclose(logits, expected, atol=3e-5)
        assert ((logits.numpy() > 0) != (expected > 0)).sum() <= 1


@pytest.mark.parametrize("held_rows", [0, 20, 1000])
@pytest.mark.parametrize("case", ["50 times as large", "50 times as large with few rows"])
def test_streamed_states_and_spilled_factors_reach_the_same_optimum(
    case, held_rows, tmp_path, device
):
    states, labels = HARD[case]()
    before = states.clone()
    budget = MemoryBudget(4 * 3 * states.shape[2] * 13, held_rows, 0, tmp_path / "scratch")
    assert len(list(StateBatch(states[:, :30], labels, budget).blocks())) == 3
    assert_optimal(states, labels, budget=budget, device=device)
    assert torch.equal(states, before)
    assert not list(tmp_path.glob("scratch/*"))


def test_sixteen_bit_states_are_trained_on_as_they_are():
    states, labels = problem()
    stacks = []
    for each in (states.bfloat16(), states.bfloat16().float()):
        stack, training = start(each, labels)
        finish(training)
        stacks.append(stack.flat())
    assert torch.equal(*stacks)


def test_folds_other_labels_and_other_penalties_are_more_fits():
    states, labels = problem()
    fit_labels = torch.stack([labels, labels.flip(0), labels])
    row_weights = torch.ones(3, len(labels))
    row_weights[0, :100] = 0
    row_weights[2] = 10
    _, training = start(states, fit_labels, row_weights=row_weights)
    finish(training)
    expected = [
        [sklearn_probe(x, y, row_weights=w.double().numpy())[0] for x in states]
        for y, w in zip(fit_labels, row_weights, strict=True)
    ]
    np.testing.assert_allclose(training.evaluation.value, expected, rtol=1e-5)


@pytest.mark.parametrize("case", ["usual", "separable", "50 times as large", "imbalanced"])
def test_the_gap_never_understates_the_distance_to_the_optimum(case):
    states, labels = HARD[case]()
    best = torch.tensor([sklearn_probe(x, labels)[0] for x in states])
    _, training = start(states, labels)
    assert not training.evaluation.converged.any()
    while not training.finished:
        training.iterate()
        now = training.evaluation
        assert (1 - best / now.value[0] <= now.gap[0] + 3e-7).all()  # The logits are float32 sums.


@pytest.mark.parametrize("held_rows", [0, 1000])
@pytest.mark.parametrize("case", ["usual", "tiny", "separable", "imbalanced", "50 times as large"])
def test_probes_predict_as_the_optimum_does(case, held_rows):
    states, labels = HARD[case]()
    train, test = states[:, :-TEST_ROWS], states[:, -TEST_ROWS:]
    labels = labels[:-TEST_ROWS]
    budget = MemoryBudget(held_rows=held_rows)
    stack, training = start(train, labels, budget=budget)
    finish(training)
    assert training.evaluation.converged.all()
    for own, unseen, logits in zip(train, test, stack(test)[0, :, 0], strict=True):
        assert (logits > 0).tolist() == (sklearn_probe(own, labels)[1](unseen) > 0).tolist()


@pytest.mark.parametrize("classes", [2, 4])
def test_probes_on_sampled_and_spilled_hessians_reach_the_optimum(
    classes, monkeypatch, tmp_path, device
):
    monkeypatch.setattr("cd_lightning.probes.lbfgs.FIRST_REFIT", 4)
    monkeypatch.setattr("cd_lightning.probes.preconditioner.LEAST_ROWS", 0)
    states, _ = problem(width=20)
    labels = torch.arange(states.shape[1]) % classes
    states = 5 * states + torch.randn(3, classes, 20)[:, labels]
    fit_labels = torch.stack([labels, labels[torch.randperm(len(labels))], labels])
    row_weights = torch.ones(3, len(labels))
    row_weights[2, :100] = 0
    budget = MemoryBudget(spill=tmp_path)
    _, training = start(states, fit_labels, row_weights=row_weights, budget=budget, device=device)
    finish(training)
    expected = [
        [sklearn_probe(x, y, row_weights=w.double().numpy())[0] for x in states]
        for y, w in zip(fit_labels, row_weights, strict=True)
    ]
    np.testing.assert_allclose(training.evaluation.value.cpu(), expected, rtol=1e-5)


def test_a_finished_layer_stays_as_it_is():
    states, labels = problem()
    states[0] *= 1e-3
    stack, training = start(states, labels)
    for _ in range(5):
        training.iterate()
    early = stack.flat()
    assert finish(training) > 0
    for _ in range(30):
        training.iterate()
    assert torch.equal(stack.flat()[:, 0], early[:, 0])
    assert training.evaluation.converged.all()


@pytest.mark.parametrize(
    "factory",
    [
        partial(torch.optim.SGD, lr=1.0, momentum=0.9),
        partial(torch.optim.Adam, lr=0.05),
        partial(torch.optim.Adam, lr=0.05, decoupled_weight_decay=True),
        partial(torch.optim.AdamW, lr=0.05),
        partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"),
        torch.optim.Rprop,
    ],
)
def test_other_optimizers_reach_the_same_optimum(factory):
    assert_optimal(*scaled(0.2, positive=0.3), l2=3.0, factory=factory)


@pytest.mark.parametrize("factory", [StackedLBFGS, torch.optim.Adam])
def test_the_penalty_is_the_weight_decay_of_the_weights_alone(factory):
    stack = ProbeStack(1, 2, 1, 3)
    weights, intercepts = build_optimizer(stack, factory, 0.25).param_groups
    assert weights["params"][0] is stack.weight
    assert (weights["weight_decay"], intercepts["weight_decay"]) == (0.25, 0)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
def test_an_optimizers_own_weight_decay_is_refused(optimizer):
    with pytest.raises(InputError, match=r"--model\.l2"):
        build_optimizer(ProbeStack(1, 1, 1, 1), partial(optimizer, weight_decay=0.5), 0.1)


def test_divergence_is_an_error():
    _, training = start(*problem(), factory=partial(torch.optim.SGD, lr=1e9))
    with pytest.raises(InputError, match="diverged with SGD"):
        finish(training)


def test_the_scale_is_the_spread_and_zero_for_mere_rounding():
    states, labels = problem()
    states[0] = states[0, 0] * (1 + 1e-7 * torch.randn_like(states[0]))
    expected = states.var(1, correction=0).mean(1).sqrt()
    scale = Features(StateBatch(states, labels), CPU).scale
    assert scale.tolist() == pytest.approx([0, *expected[1:].tolist()], rel=1e-5)


@pytest.mark.parametrize("held_rows", [0, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_probe_learns_nothing_from_rounding_that_follows_the_labels(dtype, held_rows):
    states, labels = problem()
    states = states.to(dtype)
    states[1] = states[1, 0].clone()
    states[1, labels == 1, :4] *= 1 + torch.finfo(dtype).eps
    assert len(states[1].unique(dim=0)) == 2
    stack, training = start(states, labels, 1e-3, budget=MemoryBudget(held_rows=held_rows))
    finish(training)
    assert [bool(layer.any()) for layer in stack.weight[0]] == [True, False, True]
