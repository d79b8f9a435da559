"""projection.csv: some test rows' states in two dimensions, so that a report needs no LLM."""

import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cd_lightning.data.writers import Cell, as_csv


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
