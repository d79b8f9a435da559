"""Every test row's logits: from all ranks, and as test_scores.csv, which `compare` reads."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cd_lightning.base.devices import exact_products
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import Curves
from cd_lightning.config.errors import Notice
from cd_lightning.data.writers import as_csv
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.probes.design import CONTROL
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.probes.tasks import Task
from cd_lightning.runs.checkpoints import CheckpointInfo


@dataclass(frozen=True)
class Scores:
    """The test rows with the probes' logits for them.

    labels and units: [rows]; logits: [layers, classes, rows], with one logit for two labels.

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


@dataclass(frozen=True)
class ScoredProbes:
    """What the LightningModule hands on, once it has scored the test rows.

    Attributes:
        weights: The probes for raw states, by their names in probes.safetensors.
        statistics: Whether intervals and tests are wanted.
    """

    info: CheckpointInfo
    scores: Scores
    curves: Curves
    weights: dict[str, Tensor]
    statistics: bool
    notices: list[Notice]


def gathered_scores(
    stack: ProbeStack, task: Task, batch: StateBatch, group: ProcessGroup, layers: slice = ALL
) -> Scores:
    """All ranks' test rows in the order of their ids, each scored by the probes that lacked it."""

    @torch.no_grad()
    @exact_products()
    def own() -> list[Tensor]:
        device, shape = (
            stack.weight.device,
            (len(stack.centre[layers]), task.outputs, len(batch.ids)),
        )
        # Made beforehand, since small tensors kept between the blocks stop memory being reused.
        logits = torch.empty(2, *shape, dtype=torch.float64)
        for block in batch.blocks(layers=layers):
            states, parts = batch.states[layers, block].to(device), batch.parts[block].to(device)
            logits[..., block] = stack.answers(states, parts, layers).cpu()
        ids = torch.tensor(batch.ids, dtype=torch.long)
        return [ids, batch.labels, batch.units, batch.parts, logits]

    whole = [torch.cat(each, dim=-1) for each in zip(*group.gather(own), strict=True)]
    ids, labels, units, parts, (real, control) = (each[..., whole[0].argsort()] for each in whole)
    has_control = stack.chosen[int(parts[0]), CONTROL, 0] >= 0
    return Scores(ids.tolist(), labels, units, real, control if has_control else None)
