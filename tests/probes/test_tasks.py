"""A task with another loss needs nothing but its class: here ridge regression."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import Curves
from cd_lightning.config.settings import DataSettings, ProbeSettings
from cd_lightning.data.loading import load_rows
from cd_lightning.data.split import split
from cd_lightning.probes.batch import Ranks, StateBatch
from cd_lightning.probes.design import Design
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.optimizers import build_optimizer
from cd_lightning.probes.tasks import Task
from cd_lightning.probes.training import Training, new_stack
from cd_lightning.runs.scores import gathered_scores
from tests.tables import write_csv


class SquaredError:
    def __init__(self, labels):
        self._labels = labels[:, None, None]

    def losses(self, logits):
        return (logits - self._labels).square() / 2

    def derivatives(self, logits):
        return logits - self._labels, torch.ones_like(logits)

    def along(self, logits, change):
        return (logits - self._labels) * change, change.square()


class Regression(Task):
    outputs, label_dtype = 1, torch.float64

    @staticmethod
    def read_labels(row_log, rows, settings, trained_on):
        numbers = [float(each) for each in row_log.table.texts(settings.label_column)]
        bins = np.argsort(np.argsort(numbers)) * 4 // len(numbers)
        return [replace(row, label=numbers[row.id], bin=int(bins[row.id])) for row in rows], []

    def loss(self, labels, dtype):
        return SquaredError(labels.to(dtype))

    def curves(self, outputs, labels):
        errors = (outputs[:, 0] - labels).square().mean(1)
        return Curves(r2=(1 - errors / labels.var(correction=0)).tolist())

    def chance(self, labels):
        return 0.0


@pytest.mark.parametrize("l2", [3.0, [3.0, 1e5]])
def test_from_a_file_of_numbers_to_scikit_learns_ridge(l2):
    torch.manual_seed(0)
    states, task, settings = torch.randn(2, 200, 12) + 5, Regression(), ProbeSettings(l2=l2)
    targets = (states[1] @ torch.randn(12) + torch.randn(200)).double().numpy()
    file = write_csv("a.csv", ["text", "label"], [(f"row {at}", y) for at, y in enumerate(targets)])
    parts = split(load_rows(DataSettings(dataset=file), task.read_labels).rows, 0.2, seed=0)
    assert Counter(row.bin for row in parts.test) == dict.fromkeys(range(4), 10)

    train, test = ([row.id for row in rows] for rows in (parts.train, parts.test))
    batches = [
        StateBatch(states[:, ids], torch.tensor(targets[ids]), ids=ids) for ids in (train, test)
    ]
    design = Design(settings, parts, task, {row: row for row in train}, seed=0)
    stack = new_stack(settings, design, (2, 12), torch.float64, seed=0)
    optimizer = build_optimizer(stack, StackedLBFGS, 3 / len(train))
    training = Training(settings, design, stack, optimizer, batches[0], Ranks())
    for _ in range(30):
        training.solver.iterate()
    summary = training.summary(30)
    assert (summary.converged, summary.l2[1]) == ([True, True], 3)

    scores = gathered_scores(stack, task, batches[1], ProcessGroup())
    for layer, own in enumerate(states.double().numpy()):
        theirs = Ridge(summary.l2[layer]).fit(own[train], targets[train]).predict(own[test])
        assert scores.logits[layer, 0].numpy() == pytest.approx(theirs, abs=1e-4)
        r2 = task.curves(scores.logits, scores.labels).r2[layer]
        assert r2 == pytest.approx(r2_score(targets[test], theirs), abs=1e-4)
