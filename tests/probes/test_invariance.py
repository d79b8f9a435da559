"""No default score or point depends on the units of a feature, a layer or a target."""

import numpy as np
import pytest
from sklearn.metrics import r2_score

from tests.planted import planted, probed
from tests.run_folders import table

SIGNAL = [0, 0.8, 1.6, 3]


def distorted(states, seed):
    """Each layer and each feature in units of its own, and far from 0."""
    generator = np.random.default_rng(seed)
    _, layers, width = states.shape
    scales = 10 ** generator.uniform(-6, 6, (layers, 1)) * 10 ** generator.uniform(-6, 6, width)
    signs = generator.choice([-1, 1], (layers, width))
    shifts = 10 ** generator.uniform(0, 8, (layers, width))
    return (states + shifts) * scales * signs


def findings(run):
    places = [point and (point.layer, point.interval) for _, point in run.points.named()]
    return places, run.concept_depth.layer, run.concept_depth.interval, run.rise, run.verdict.type


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("positive_share", [0.5, 0.15])
def test_classes(seed, positive_share):
    states, labels = planted(SIGNAL, positive_share=positive_share, seed=seed)
    plain = probed(states, labels)
    other = probed(distorted(states, seed), labels)
    assert other.accuracy == plain.accuracy
    assert other.auc == pytest.approx(plain.auc, abs=1e-3)
    assert findings(other) == findings(plain)


def test_in_32_bits_and_streamed_from_disk():
    states, labels = planted(SIGNAL)
    narrow = (states * [[1e-12], [1], [1e12], [1]] * np.logspace(-8, 0, 8)).astype("float32")
    narrow[:, 3, 5] = 1e9  # One huge feature does not make its layer constant.
    states[:, 3, 5] = 0
    expected = probed(states, labels).accuracy
    assert probed(narrow, labels).accuracy == expected
    assert probed(distorted(states, 0), labels, memory_gb=1e-5).accuracy == expected


def test_a_layer_that_differs_only_by_rounding_is_not_blown_up():
    states, labels = planted([3, 3])
    states[:, 0] = 5 + 1e-6 * states[:, 0]
    run = probed(states.astype("float32"), labels, folds="none")
    assert (run.state_scale[0], run.auc[0]) == (0, 0.5)


def regression(seed):
    generator = np.random.default_rng(seed)
    states = generator.normal(size=(120, 3, 60))
    easy = states[:, 1, :4].sum(1) + 2 * states[:, 2, 0]
    return states, np.stack([easy, easy / 9 + generator.normal(size=120)], axis=1)


@pytest.mark.parametrize("seed", range(3))
def test_targets(seed):
    states, targets = regression(seed)
    flags = {"task": "regression", "choose_layer": True}
    plain = probed(states, targets, **flags)
    other = probed(distorted(states, seed), targets * [1e-7, 1e6] + [1, 1e12], **flags)
    assert other.r2 == pytest.approx(plain.r2, abs=1e-5)
    assert other.training.l2_by_target == plain.training.l2_by_target
    assert (other.predict_layer, other.rise) == (plain.predict_layer, plain.rise)
    assert other.verdict == plain.verdict


def test_exported_probes_give_the_runs_r2_for_targets_far_from_0():
    states, targets = regression(0)
    run = probed(states, targets + 1e9, task="regression", root_dir=".", folds="none")
    test = [int(row["id"]) for row in table(run.folder / "test_scores.csv")]
    predicted = states[test, 2].astype("float32") @ run.weight[2].numpy().T + run.bias[2].numpy()
    assert r2_score(targets[test] + 1e9, predicted) == pytest.approx(run.r2[2], abs=1e-5)


def test_exported_probes_give_the_runs_accuracy_for_states_far_from_0():
    states, labels = planted([2])
    run = probed(states + 1e9, labels, root_dir=".", folds="none")
    test = [int(row["id"]) for row in table(run.folder / "test_scores.csv")]
    logits = (states[test, 0] + 1e9) @ run.weight[0, 0].double().numpy() + run.bias.item()
    assert np.mean((logits > 0) == labels[test]) == run.accuracy[0] > 0.75


def test_with_one_training_group_single_rows_choose_the_penalty():
    states, targets = regression(0)
    sides = ["train"] * 90 + ["test"] * 30
    rows = {"text": [f"row {at}" for at in range(120)], "side": sides, "source": sides}
    flags = {"texts": rows, "task": "regression", "split_column": "side"}
    grouped = probed(states, targets[:, 0], groups="source", **flags)
    assert grouped.r2 == pytest.approx(probed(states, targets[:, 0], **flags).r2)
    assert max(grouped.r2) > 0.2
    assert "one_training_group" in [each.code for each in grouped.warnings]
