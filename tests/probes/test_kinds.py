"""Standardized, mean-difference and MLP probes in whole runs, against scikit-learn."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.neighbors import NearestCentroid
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from cd_lightning import InputError, LayerProbes, load, probe
from tests import tiny
from tests.first_letters import LABELS, QUIET, TEXTS, THREE, all_states, sides


def test_standardizing_does_not_blow_up_rounding(fit, tmp_path):
    run = load(fit("--model.standardize=true", llm=tiny.save(tmp_path / "pythia", "gpt_neox")))
    assert [bool(layer.any()) for layer in run.weight] == [False, True, True]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("labels", [LABELS, THREE])
def test_the_difference_of_means_is_the_nearest_centroid(labels, standardize, llama):
    states = all_states()
    options = {"probe": "mean_difference", "standardize": standardize, "root_dir": "."}
    result = probe(TEXTS, labels, llm=llama, **options, **QUIET)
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
    result = probe(TEXTS, labels, llm=llama, probe="mlp", standardize=True, root_dir=".", **QUIET)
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
