"""Applies trained probes to the test rows of all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.analysis.scores import Scores
from cd_lightning.base.devices import exact_products
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.probes.design import CONTROL
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.runs.checkpoints import CheckpointInfo


@dataclass(frozen=True)
class ScoredProbes:
    """Trained probes, and their scores on the rows of this run.

    Attributes:
        weights: The probes for raw states, by their names in probes.safetensors.
        settings: This run's settings, which may ask for other statistics than `fit` did.
        notices: Warnings about the training.
        repeats: The scores of any further splits.
    """

    info: CheckpointInfo
    scores: Scores
    weights: dict[str, Tensor]
    settings: ProbeSettings
    notices: Sequence[Notice] = ()
    repeats: Sequence[Scores] = ()


def gathered_scores(
    stack: ProbeStack, batch: StateBatch, group: ProcessGroup, layers: slice = ALL
) -> Scores:
    """The scores of all ranks' test rows, ordered by id. All ranks must call it together.

    Each row is scored by probes that did not train on it.
    """

    def own_columns() -> list[Tensor]:
        """This rank's ids, labels, units, parts and outputs, with the rows as the last axis."""
        ids = torch.tensor(batch.ids, dtype=torch.long)
        labels = batch.labels.movedim(0, -1)
        return [ids, labels, batch.units, batch.parts, _outputs(stack, batch, layers)]

    columns = [torch.cat(each, dim=-1) for each in zip(*group.gather(own_columns), strict=True)]
    order = columns[0].argsort()
    ids, labels, units, parts, (real, control) = (each[..., order].numpy() for each in columns)
    has_control = stack.chosen[int(parts[0]), CONTROL, 0] >= 0
    return Scores(ids.tolist(), labels.T, units, real, control if has_control else None)


@torch.no_grad()
@exact_products()
def _outputs(stack: ProbeStack, batch: StateBatch, layers: slice) -> Tensor:
    """The real and the control probes' outputs for one rank's rows: [2, layers, outputs, rows]."""
    device = stack.weight.device
    n_layers = len(stack.centre[layers])
    # Made beforehand, since small tensors kept between the blocks stop memory being reused.
    outputs = torch.empty(2, n_layers, stack.outputs, len(batch.ids), dtype=torch.float64)
    for block in batch.blocks(layers=layers):
        states = batch.states[layers, block].to(device)
        outputs[..., block] = stack.answers(states, batch.parts[block].to(device), layers).cpu()
    return outputs
