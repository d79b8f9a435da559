"""test_scores.csv: every test row's outputs at every layer, from which any curve can be made."""

import io
from contextlib import suppress

import numpy as np

from cd_lightning.analysis.metrics import measure
from cd_lightning.analysis.scores import Scores
from cd_lightning.config.errors import InputError
from cd_lightning.data.writers import Cell, as_csv
from cd_lightning.runs.record import RunRecord
from cd_lightning.tasks import Task


def scores_as_csv(scores: Scores, task: Task) -> bytes:
    def suffixes(count: int) -> list[str]:
        return [f"_{task.output_word}_{number}" for number in range(count)] if count > 1 else [""]

    columns: dict[str, list[Cell]] = {"id": list(scores.ids)}
    labels = task.label_columns(scores.labels)
    for suffix, values in zip(suffixes(len(labels)), labels, strict=True):
        columns[f"label{suffix}"] = values
    columns["unit"] = scores.units.tolist()
    for layer, outputs in enumerate(scores.outputs.tolist()):
        for suffix, values in zip(suffixes(len(outputs)), outputs, strict=True):
            columns[f"layer_{layer}{suffix}"] = values
    return as_csv(columns)


def scores_from_csv(content: bytes, task: Task, layers: int) -> Scores:
    columns = np.loadtxt(io.BytesIO(content), delimiter=",", skiprows=1, ndmin=2).T
    header = content.partition(b"\n")[0].split(b",")
    unit_at = header.index(b"unit")
    return Scores(
        ids=columns[0].astype(int).tolist(),
        labels=task.labels_from(columns[1:unit_at]),
        units=columns[unit_at].astype(np.int64),
        outputs=columns[unit_at + 1 :].reshape(layers, -1, columns.shape[1]),
    )


def stored_scores(run: RunRecord) -> Scores:
    """The run's test_scores.csv, if that still gives its curve."""
    with suppress(ValueError, IndexError):
        if run.scores_csv.count(b"\n") > 1:
            scores = scores_from_csv(run.scores_csv, run.task, run.n_layers)
            if len(scores.ids) == run.n_test and _gives_the_curve(scores, run):
                return scores
    raise InputError(f"The test_scores.csv of {run.folder} is missing or changed. Run it again.")


def _gives_the_curve(scores: Scores, run: RunRecord) -> bool:
    name = run.task.plain_metric
    found = measure(scores, [name])[name].array
    return np.allclose(found, run.curves[name].array, rtol=1e-9, atol=1e-9, equal_nan=True)
