"""test_scores.csv: every test row's logits, which a later comparison reads again."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cd_lightning.reporting.tables import as_csv


@dataclass(frozen=True)
class Scores:
    """labels and units: [rows]; logits: [layers, classes, rows], with one logit for two labels.

    Rows of one unit share a group or a prompt. `control` has the logits for shuffled labels.
    """

    ids: list[int]
    labels: Tensor
    units: Tensor
    logits: Tensor
    control: Tensor | None = None

    def to_csv(self) -> bytes:
        several = self.logits.shape[1] > 1
        logits = {
            f"layer_{layer}" + (f"_class_{number}" if several else ""): values
            for layer, by_class in enumerate(self.logits.tolist())
            for number, values in enumerate(by_class)
        }
        rows = {"id": self.ids, "label": self.labels.tolist(), "unit": self.units.tolist()}
        return as_csv(rows | logits)

    @classmethod
    def from_csv(cls, content: bytes, layers: int) -> "Scores":
        columns = np.loadtxt(io.BytesIO(content), delimiter=",", skiprows=1, ndmin=2).T
        ids, labels, units = torch.tensor(columns[:3]).long()
        return cls(
            ids.tolist(), labels, units, torch.tensor(columns[3:]).reshape(layers, -1, len(ids))
        )
