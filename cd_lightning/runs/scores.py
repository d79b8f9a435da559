"""Every test row's logits: from all ranks, and as test_scores.csv, which `compare` reads."""

import io
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cd_lightning.base.devices import exact_products
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.data.writers import as_csv
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.probes.design import CONTROL
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.probes.tasks import Task


@dataclass(frozen=True)
class Scores:
    """The test rows with the probes' logits for them.

    labels and units: [rows]; logits: [layers, classes, rows], with one logit for two labels. In
    regression the labels are [rows, targets], and the logits are the predictions.

    Rows of one unit share a group or a prompt. `control` has the logits for shuffled labels.
    """

    ids: list[int]
    labels: Tensor
    units: Tensor
    logits: Tensor
    control: Tensor | None = None

    @property
    def is_regression(self) -> bool:
        return self.labels.ndim == 2

    def only(self, ids: Collection[int]) -> "Scores":
        kept = [at for at, row in enumerate(self.ids) if row in ids]
        rows = [self.ids[at] for at in kept], self.labels[kept], self.units[kept]
        return Scores(*rows, self.logits[..., kept])

    def to_csv(self) -> bytes:
        kind = "target" if self.is_regression else "class"
        ends = (
            [f"_{kind}_{n}" for n in range(count)] if (count := self.logits.shape[1]) > 1 else [""]
        )
        logits = {
            f"layer_{layer}{end}": values
            for layer, outputs in enumerate(self.logits.tolist())
            for end, values in zip(ends, outputs, strict=True)
        }
        labels = {"label": self.labels.tolist()}
        if self.is_regression:
            labels = dict(zip((f"label{end}" for end in ends), self.labels.T.tolist(), strict=True))
        return as_csv({"id": self.ids, **labels, "unit": self.units.tolist(), **logits})

    @classmethod
    def from_csv(cls, content: bytes, layers: int, is_regression: bool = False) -> "Scores":
        table = np.loadtxt(io.BytesIO(content), delimiter=",", skiprows=1, ndmin=2)
        columns, at = torch.tensor(table.T), content.partition(b"\n")[0].split(b",").index(b"unit")
        labels = columns[1:at].T if is_regression else columns[1].long()
        logits = columns[at + 1 :].reshape(layers, -1, len(table))
        return cls(columns[0].long().tolist(), labels, columns[at].long(), logits)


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
        return [ids, batch.labels.movedim(0, -1), batch.units, batch.parts, logits]

    whole = [torch.cat(each, dim=-1) for each in zip(*group.gather(own), strict=True)]
    ids, labels, units, parts, (real, control) = (each[..., whole[0].argsort()] for each in whole)
    has_control = stack.chosen[int(parts[0]), CONTROL, 0] >= 0
    return Scores(
        ids.tolist(), labels.movedim(-1, 0), units, real, control if has_control else None
    )
