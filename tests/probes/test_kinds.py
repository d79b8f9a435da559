"""Standardized, mean-difference, MLP and new kinds of probe, against scikit-learn."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.neighbors import NearestCentroid
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from cd_lightning import InputError, LayerProbes, load, probe
from cd_lightning.config.settings import ProbeSettings, RecordedSettings
from cd_lightning.data.examples import Example
from cd_lightning.data.split import Split
from cd_lightning.probes.autograd import AutogradStack
from cd_lightning.probes.batch import Ranks, StateBatch
from cd_lightning.probes.budget import MemoryBudget
from cd_lightning.probes.class_training import ClassTraining
from cd_lightning.probes.design import Design
from cd_lightning.probes.kinds import PROBES, ProbeKind
from cd_lightning.probes.optimizers import build_optimizer
from cd_lightning.probes.stack import stack_for
from cd_lightning.probes.training import Job, new_stack
from cd_lightning.tasks import task_for
from tests import tiny
from tests.first_letters import LABELS, QUIET, TEXTS, THREE, all_states, sides
from tests.oracles import sklearn_probe
from tests.probes.test_row_space import on_ranks
from tests.probes.test_training import finish


def test_standardizing_does_not_blow_up_rounding(fit, tmp_path):
    run = load(fit("--model.standardize=true", llm=tiny.save(tmp_path / "pythia", "gpt_neox")))
    assert [bool(layer.any()) for layer in run.weight] == [False, True, True]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("labels", [LABELS, THREE])
def test_the_difference_of_means_is_the_nearest_centroid(labels, standardize, llama):
    states = all_states()
    options = {"probe": "mean_difference", "standardize": standardize, "root_dir": "."}
    result = probe(TEXTS, labels, llm=llama, folds="none", **options, **QUIET)
    train, test = sides(result.folder)
    for layer, own in enumerate(states.transpose(1, 0, 2)):
        scaled = StandardScaler(with_std=standardize).fit(own[train]).transform(own)
        nearest = NearestCentroid().fit(scaled[train], labels[train])
        assert result.accuracy[layer] == nearest.score(scaled[test], labels[test])
        if labels.max() == 1 and not standardize:
            assert result.weight[layer].numpy() == pytest.approx(
                np.diff(nearest.centroids_, axis=0), abs=1e-4
            )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("labels", [LABELS, THREE])
def test_an_mlp_reaches_the_objective_of_scikit_learns_and_exports_whole(labels, llama):
    states = all_states()
    result = probe(
        TEXTS, labels, llm=llama, probe="mlp", standardize=True, root_dir=".", folds="none", **QUIET
    )
    train, test = sides(result.folder)
    tensors = load_file(result.folder / "probes.safetensors")
    assert result.training.converged == [True] * 3
    restored = LayerProbes.from_run(result.folder)(torch.tensor(states).transpose(0, 1)).detach()
    for layer, own in enumerate(states.transpose(1, 0, 2)):
        theirs = MLPClassifier(
            [64], alpha=1, solver="lbfgs", max_iter=300, tol=1e-3, random_state=0
        )
        theirs.fit(StandardScaler().fit_transform(own[train]), labels[train])
        assert result.training.objective[layer] == pytest.approx(theirs.loss_, abs=0.03)
        w, b, v, c = (
            tensors[f"{at}_{name}"][layer].numpy()
            for at in ("hidden", "output")
            for name in ("weight", "bias")
        )
        found = (np.maximum(own[test] @ w.T + b, 0) @ v.T + c).squeeze()
        assert found == pytest.approx(restored[layer, test].numpy(), abs=1e-3)
        guesses = found > 0 if found.ndim == 1 else found.argmax(1)
        assert result.accuracy[layer] == np.mean(guesses == labels[test])
    with pytest.raises(InputError, match="no single weight"):
        _ = result.weight


class FirstHeadStack(AutogradStack):
    """A logistic probe on the first attention head's slice of the width."""

    def initial(self, outputs, width):
        return {"head_weight": torch.zeros(outputs, 4), "head_bias": torch.zeros(outputs)}

    def logits(self, states, head_weight, head_bias):
        return states[:, :4] @ head_weight.T + head_bias


FIRST_HEAD = ProbeKind(f"{__name__}:FirstHeadStack", "a probe on one head", "one head")


def test_a_new_probe_gets_folds_streaming_ranks_and_checkpoints(monkeypatch):
    monkeypatch.setitem(PROBES, "first_head", FIRST_HEAD)
    settings = ProbeSettings(statistics=False, class_weight=None, l2=10.0)
    vars(settings)["probe"] = "first_head"
    torch.manual_seed(0)
    labels = (torch.arange(60) % 5 < 2).long()  # If even, Adam first follows mere rounding.
    states = 5 * torch.randn(2, 60, 12) + 2 * labels[:, None] + 7
    rows = [Example(n, (str(n),), label) for n, label in enumerate(labels.tolist())]
    ids = list(range(60))
    split = Split(rows, rows, {n: n % 3 for n in ids})
    task = task_for(RecordedSettings(classes=["no", "yes"]))
    design = Design(settings, split, task, dict(enumerate(ids)), 0)

    def train(own=slice(None), ranks=None, budget=None):
        stack = new_stack(settings, design, (2, 12), torch.float64, seed=0)
        optimizer = build_optimizer(stack, stack.default_optimizer(12), 10 / 60)
        batch = StateBatch(states[:, own], labels[own], budget, ids[own])
        job = Job(
            settings, design, stack, optimizer, design.weighted(batch), ranks or Ranks(), None
        )
        training = ClassTraining(job)
        finish(training)
        return stack, training.solver.evaluation

    stack, evaluation = train()
    for values, own in zip(evaluation.value, design.weights > 0, strict=True):
        expected = [sklearn_probe(x[own, :4], labels[own], 10.0, None, True)[0] for x in states]
        np.testing.assert_allclose(values / own.double().mean(), expected, atol=5e-3)
    restored = stack_for(stack.state_dict(), "first_head")
    restored.load_state_dict(stack.state_dict())
    logits = restored(states).detach()
    np.testing.assert_allclose(logits, evaluation.logits, atol=1e-4)
    shares = [slice(45), slice(45, 60), slice(0)]
    streamed = MemoryBudget(block_bytes=2000, held_rows=7)
    for stack, _ in on_ranks(3, lambda ranks: train(shares[ranks.index], ranks, streamed)):
        np.testing.assert_allclose(stack(states).detach(), logits, atol=1e-3)
