"""The labels' mean states, and the directions between them that edits and steering follow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cd_lightning.analysis.within_groups import label_weights, mean_weights, mostly_mixed
from cd_lightning.data.examples import Example
from cd_lightning.data.split import Split, group_numbers
from cd_lightning.planning.loader import StateLoader
from cd_lightning.probes.batch import ALL


@dataclass(frozen=True)
class LabelStates:
    """A state for each label, from the rows that each part of the design trains on.

    Both tensors are [parts, layers, classes, width]. Part 0 has all training rows, and part k all
    but those of fold k - 1.

    Attributes:
        within_groups: Points whose differences are the labels' mean differences within groups.
            None unless most rows lie in groups that hold several labels.
    """

    means: Tensor
    within_groups: Tensor | None

    @property
    def poles(self) -> Tensor:
        """The points between which the directions run."""
        return self.means if self.within_groups is None else self.within_groups

    def to_safetensors(self) -> bytes:
        """means.safetensors, which has part 0."""
        tensors = {name: each for name, each in vars(self).items() if each is not None}
        return safetensors.torch.save({name: each[0].clone() for name, each in tensors.items()})


def label_states(loader: StateLoader) -> LabelStates:
    """Computes the labels' states in one pass over the rows. All ranks must call it together."""
    split = loader.plan.split
    classes = len(loader.plan.task.classes)
    batch = loader.batch_of(split.train)
    is_paired = all(mostly_mixed(*labels_and_groups(rows)) for rows in (split.train, split.test))
    places = {row.id: at for at, row in enumerate(split.train)}

    def own_sums() -> Tensor:
        weights = _row_weights(split, classes, is_paired)[..., [places[row] for row in batch.ids]]
        layers, _, width = batch.states.shape
        sums = torch.zeros(layers, weights.shape[:-1].numel(), width, dtype=torch.float64)
        for block in batch.blocks():
            sums += weights[..., block].flatten(0, -2) @ batch.states[ALL, block].double()
        return torch.unflatten(sums, 1, weights.shape[:-1]).movedim(0, 2)

    means, *others = torch.stack(loader.group.gather(own_sums)).sum(0).float().contiguous()
    return LabelStates(means, others[0] if is_paired else None)


def labels_and_groups(rows: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([row.label for row in rows]), np.array(group_numbers(rows))


def _row_weights(split: Split, classes: int, is_paired: bool) -> Tensor:
    """The weights that sum the rows' states to `LabelStates`: [kinds, parts, classes, rows].

    The first kind gives the means. If `is_paired`, a second gives the points within groups.
    """
    labels, groups = labels_and_groups(split.train)
    left_out_by = np.array([split.folds.get(row.id, -2) + 1 for row in split.train])
    parts = 1 + len(set(split.folds.values()))
    weights = np.zeros((2 if is_paired else 1, parts, classes, len(labels)))
    for part in range(parts):
        kept = left_out_by != part
        weights[0, part][:, kept] = mean_weights(labels[kept], classes)
        if is_paired:
            within = label_weights(labels[kept], groups[kept])
            weights[1, part][: len(within), kept] = within
    return torch.from_numpy(weights)
