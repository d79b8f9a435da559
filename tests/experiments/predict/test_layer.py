"""The layer that `predict` takes follows the run's metric."""

import numpy as np
import pandas as pd
import pytest

from cd_lightning import load
from tests.first_letters import TEXTS
from tests.planted import planted, probed
from tests.run_folders import scores
from tests.tables import write_csv


@pytest.fixture
def run(fit):
    """One whose accuracy and AUC peak at different layers."""
    for seed in range(10):
        labels = np.random.default_rng(seed).integers(2, size=len(TEXTS))
        file = write_csv("a.csv", ["text", "label"], zip(TEXTS, labels, strict=True))
        run = load(fit("--data.dataset", file, "--model.metric=auc", "--data.folds=none"))
        if np.argmax(run.auc) != np.argmax(run.accuracy):
            return run
    pytest.fail("The two peaked at one layer for every seed.")


def predicted(command, run, *flags):
    folder = command("predict", "--ckpt_path", run.folder, "--data.dataset=a.csv", *flags)
    return pd.read_csv(folder / "predictions.csv")["probability"].to_numpy()


def test_predict_takes_the_best_layer_of_the_metric(run, command):
    test, _, logits = scores(run.folder)
    for flags, curve in (([], run.auc), (["--model.metric=accuracy"], run.accuracy)):
        expected = 1 / (1 + np.exp(-logits[np.argmax(curve)]))
        assert predicted(command, run, *flags)[test] == pytest.approx(expected)
    assert run.predict_layer == np.argmax(run.auc)


def test_cross_validation_chooses_by_the_metric_too():
    """Layer 0 ranks all rows well. Layer 1 is sure of a third of the rare label, and else blind."""
    states, labels = planted([1.3, 0], rows=2000, positive_share=0.1)
    states[np.flatnonzero(labels)[::3], 1, 0] += 20
    flags = {"choose_layer": True, "class_weight": None, "statistics": False}
    assert probed(states, labels, metric="accuracy", **flags).predict_layer == 1
    assert probed(states, labels, metric="auc", **flags).predict_layer == 0
