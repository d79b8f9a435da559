"""A concept that a random model has some hold on: the first letter of a statement's country."""

from functools import cache

import numpy as np

from tests import tiny
from tests.oracles import sklearn_probe
from tests.run_folders import scores
from tests.tables import facts, write_csv

TEXTS, _, CITIES = map(list, zip(*facts(240), strict=True))
THREE = np.array([np.searchsorted(["J", "R"], text.rpartition(" in ")[2]) for text in TEXTS])
LABELS = THREE.clip(max=1)
QUIET = {"progress": False, "device": "cpu"}


@cache
def all_states():
    return tiny.states(TEXTS).double().numpy()


def file_flags():
    """The rows as a file, in one split by city."""
    rows = write_csv("a.csv", ["text", "label", "city"], zip(TEXTS, LABELS, CITIES, strict=True))
    return {"dataset": rows, "group_column": "city", "folds": "none"}


def words(flags):
    return [f"--data.{name}={value}" for name, value in flags.items()]


def sides(folder):
    test = scores(folder)[0]
    return np.setdiff1d(range(len(TEXTS)), test), test


def logits_of(states, labels, train, test, l2=1.0, standardize=True):
    return sklearn_probe(states[train], labels[train], l2, standardize=standardize)[1](states[test])
