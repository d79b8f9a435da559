"""A run's folder."""

import csv
import io
import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from torch import Tensor

from cd_lightning.base.errors import InputError
from cd_lightning.base.files import disk_of, size_in_words, write_together
from cd_lightning.reporting.plot import curve_png
from cd_lightning.reporting.result import Result

PICTURE = "curve.png"
LEAST_ROOM = 10**6  # About what a small run writes.


@dataclass(frozen=True)
class Scores:
    """labels: [rows]; logits: [layers, rows]."""

    ids: list[int]
    labels: Tensor
    logits: Tensor


def claim_version(logs: Path) -> int:
    """Makes the next `version_N`. Making it is the claim, so runs that start together differ."""
    if (free := disk_of(logs)[1]) < LEAST_ROOM:
        raise InputError(
            f"Only {size_in_words(free)} are free in {logs}. "
            "Make room, or pass another --trainer.default_root_dir."
        )
    taken = [path.name.removeprefix("version_") for path in logs.glob("version_*")]
    for version in count(max((int(name) for name in taken if name.isdecimal()), default=-1) + 1):
        try:
            (logs / f"version_{version}").mkdir(parents=True)
        except OSError as error:
            if not (logs / f"version_{version}").exists():
                raise InputError(
                    f"Cannot write to {logs}: {error.strerror}. "
                    "Pass another --trainer.default_root_dir."
                ) from error
        else:
            break
    return version


def write_run(folder: Path, result: Result, scores: Scores) -> None:
    """results.json comes last, so a folder that has it has the rest."""
    files = {
        "layers.csv": _csv(_layer_rows(result)),
        "test_scores.csv": _csv(_score_rows(scores)),
        PICTURE: curve_png(result),
        "results.json": json.dumps(result.to_json(), indent=2).encode() + b"\n",
    }
    write_together(folder, files)


def _layer_rows(result: Result) -> Iterable[list[object]]:
    columns = {
        **result.metrics(),
        "objective": result.training.objective,
        "converged": result.training.converged,
        "state_scale": result.state_scale,
    }
    yield ["layer", "depth", *columns, "points"]
    for layer, values in enumerate(zip(*columns.values(), strict=True)):
        yield [layer, layer / result.n_layers, *values, " ".join(result.points.at(layer))]


def _score_rows(scores: Scores) -> Iterable[list[object]]:
    yield ["id", "label", *(f"layer_{layer}" for layer in range(len(scores.logits)))]
    rows = zip(scores.ids, scores.labels.tolist(), scores.logits.T, strict=True)
    for row_id, label, logits in rows:
        yield [row_id, label, *logits.tolist()]


def _csv(rows: Iterable[list[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
