"""A run's two files with a row for each test row: test_scores.csv and projection.csv.

Any curve can be made again from the first. The second has some rows' states in two dimensions, so
that a report needs no LLM.
"""

import io
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from cd_lightning.config.errors import InputError
from cd_lightning.data.writers import Cell, as_csv
from cd_lightning.runs.record import SCORES, RunRecord
from cd_lightning.stats.arrays import Array
from cd_lightning.stats.metrics import measure
from cd_lightning.stats.scores import Scores
from cd_lightning.tasks import Task

_OFFSET = "offset"


def scores_as_csv(scores: Scores, task: Task) -> bytes:
    def suffixes(count: int) -> list[str]:
        return [f"_{task.output_word}_{number}" for number in range(count)] if count > 1 else [""]

    columns: dict[str, list[Cell]] = {"id": list(scores.ids)}
    labels = task.label_columns(scores.labels)
    for suffix, values in zip(suffixes(len(labels)), labels, strict=True):
        columns[f"label{suffix}"] = values
    columns["unit"] = scores.units.tolist()
    by_layer = {"layer": scores.outputs}
    if scores.offsets is not None:
        by_layer[_OFFSET] = scores.offsets
    for name, array in by_layer.items():
        for layer, outputs in enumerate(array.tolist()):
            for suffix, values in zip(suffixes(len(outputs)), outputs, strict=True):
                columns[f"{name}_{layer}{suffix}"] = values
    return as_csv(columns)


def scores_from_csv(content: bytes, task: Task, layers: int) -> Scores:
    columns = np.loadtxt(io.BytesIO(content), delimiter=",", skiprows=1, ndmin=2).T
    header = content.partition(b"\n")[0].split(b",")
    unit_at = header.index(b"unit")
    has_offsets = header[-1].startswith(_OFFSET.encode())
    by_layer = columns[unit_at + 1 :].reshape(1 + has_offsets, layers, -1, columns.shape[1])
    return Scores(
        ids=columns[0].astype(int).tolist(),
        labels=task.labels_from(columns[1:unit_at]),
        units=columns[unit_at].astype(np.int64),
        outputs=by_layer[0],
        offsets=by_layer[1] if has_offsets else None,
    )


def stored_scores(run: RunRecord) -> Scores:
    """The run's test_scores.csv, if that still gives its curve."""
    content = run.files.get(SCORES, b"")
    with suppress(ValueError, IndexError):
        if content.count(b"\n") > 1:
            scores = scores_from_csv(content, run.task, run.n_layers)
            if len(scores.ids) == run.n_test and _gives_the_curve(scores, run):
                return replace(scores, in_folds=bool(run.settings.folds))
    raise InputError(f"The test_scores.csv of {run.folder} is missing or changed. Run it again.")


def _gives_the_curve(scores: Scores, run: RunRecord) -> bool:
    name = run.task.plain_metric
    found = measure(scores, [name])[name].array
    return np.allclose(found, run.curves[name].array, rtol=1e-9, atol=1e-9, equal_nan=True)


@dataclass(frozen=True)
class Projection:
    """Some rows with their labels, and their states' two main components: [layers, 2, rows].

    In regression, a label is the first target.
    """

    ids: list[int]
    labels: list[Cell]
    points: NDArray[np.float64]

    def to_csv(self) -> bytes:
        columns = {}
        for layer, pair in enumerate(self.points.tolist()):
            for axis, values in zip("xy", pair, strict=True):
                columns[f"layer_{layer}_{axis}"] = [float(f"{value:.5g}") for value in values]
        return as_csv({"id": self.ids, "label": self.labels, **columns})

    @classmethod
    def from_csv(cls, content: bytes, layers: int) -> "Projection":
        columns = np.loadtxt(io.BytesIO(content), delimiter=",", skiprows=1, ndmin=2).T
        ids = columns[0].astype(int).tolist()
        labels = columns[1].tolist()
        return cls(ids, labels, columns[2:].reshape(layers, 2, len(ids)))


def principal_components(states: Array) -> Array:
    """[rows, width] -> [2, rows]. The labels play no part, so any clusters are the states' own."""
    centred = states - states.mean(0)
    rows = len(centred)
    if rows < 2:
        return np.zeros((2, rows))
    variances, axes = eigh(centred @ centred.T, subset_by_index=[rows - 2, rows - 1])
    points = (axes * np.sqrt(variances.clip(0))).T[::-1]
    # An eigenvector's sign is arbitrary, and would differ between machines.
    farthest = np.take_along_axis(points, np.abs(points).argmax(1)[:, None], 1)
    return np.asarray(points * np.sign(farthest))
