"""Reads a run's folder, and checks it against the oracles."""

import csv
import json

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from sklearn.utils.class_weight import compute_sample_weight

from cd_lightning.data.examples import Example
from cd_lightning.data.loading import load_rows
from cd_lightning.data.split import fold_numbers
from cd_lightning.runs.plan import Context
from cd_lightning.runs.planning import plan_fit
from cd_lightning.runs.settings import data_settings
from tests.oracles import sklearn_probe


def plan_of(**flags):
    return plan_fit(data_settings(**flags), Context())


def loaded(dataset, **flags):
    return load_rows(data_settings(dataset=dataset, **flags))


def rows_of(dataset, **flags):
    return loaded(dataset, **flags).rows


def results(folder):
    def refuse(constant):
        raise AssertionError(f"results.json holds {constant}")

    return json.loads((folder / "results.json").read_text(), parse_constant=refuse)


def faults(folder):
    """The warnings' codes, less those that any random model's curve may get."""
    codes = [warning["code"] for warning in results(folder)["warnings"]]
    return [
        code for code in codes if code not in ("text_baseline", "few_test_rows", "below_chance")
    ]


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def scores(folder):
    """The test rows' ids, labels, and logits: [layers, rows], or [layers × classes, rows]."""
    rows = table(folder / "test_scores.csv")
    ids, labels = (np.array([int(row[key]) for row in rows]) for key in ("id", "label"))
    logits = [[float(row[key]) for row in rows] for key in rows[0] if key.startswith("layer_")]
    return ids, labels, np.array(logits)


def folds_of(folder):
    """Each row's fold in a cross-validated run of classes, in the order of the rows' ids."""
    settings = results(folder)["settings"]
    rows = [
        Example(int(row["id"]), (row["id"],), int(row["label"]), row["unit"])
        for row in table(folder / "test_scores.csv")
    ]
    folds = fold_numbers(rows, settings["folds"], settings["seed"], {r.id: r.id for r in rows}, "")
    return np.array([folds[row.id] for row in rows])


def assert_equals_sklearn(
    folder, states, labels, l2=1.0, standardize=True, class_weight=None, step=1
):
    """states: [rows, layers, width] and labels: [rows], of all rows in the order of their ids."""
    run = results(folder)
    test, test_labels, logits = scores(folder)
    labels = np.asarray(labels)
    every = np.arange(len(labels))
    train = np.setdiff1d(every, test)
    held_out = [test]
    if run["settings"]["folds"]:
        train = every
        folds = folds_of(folder)
        held_out = [every[folds == fold] for fold in set(folds)]
    assert (run["n_train"], run["n_test"]) == (len(train), len(test))
    assert (test_labels == labels[test]).all()
    assert run["n_layers"] == states.shape[1]

    def fitted(rows, layer):
        weights = compute_sample_weight(class_weight, labels[rows])
        return sklearn_probe(states[rows, layer], labels[rows], l2, weights, standardize)

    for layer, ours in list(enumerate(logits))[::step]:
        best, _ = fitted(train, layer)
        assert run["training"]["objective"][layer] == pytest.approx(best, rel=1e-5)
        theirs = np.zeros(len(labels))
        for rows in held_out:
            theirs[rows] = fitted(np.setdiff1d(every, rows), layer)[1](states[rows, layer])
        expected = accuracy_score(test_labels, theirs[test] > 0)
        assert run["accuracy"][layer] == pytest.approx(expected, abs=1.001 / len(test))
        assert run["accuracy"][layer] == pytest.approx(accuracy_score(test_labels, ours > 0))
        assert run["f1"][layer] == pytest.approx(f1_score(test_labels, ours > 0))
        assert run["auc"][layer] == pytest.approx(roc_auc_score(test_labels, ours), abs=1e-6)
