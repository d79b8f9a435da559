"""The labels' mean states, and the directions between them that edits and steering follow.

Within groups, all else that the labels go along with cancels. There, labels and groups are [rows],
both numbered from 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cd_lightning.data.examples import Example
from cd_lightning.data.split import Split, group_numbers
from cd_lightning.probes.batch import ALL
from cd_lightning.runs.states import StateLoader
from cd_lightning.stats.arrays import Array, Integers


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
    parts = 1 + split.n_folds
    weights = np.zeros((2 if is_paired else 1, parts, classes, len(labels)))
    for part in range(parts):
        kept = left_out_by != part
        weights[0, part][:, kept] = mean_weights(labels[kept], classes)
        if is_paired:
            within = label_weights(labels[kept], groups[kept])
            weights[1, part][: len(within), kept] = within
    return torch.from_numpy(weights)


def mostly_mixed(labels: Integers, groups: Integers) -> bool:
    """Whether most rows lie in groups that hold more than one label, as twins do."""
    labels_in_group = (_cell_sizes(labels, groups) > 0).sum(1)
    return bool(np.mean(labels_in_group[groups] > 1) > 0.5)


def mean_weights(labels: Integers, classes: int) -> Array:
    """[classes, rows]: weights that sum rows' states to each label's plain mean."""
    is_label = np.arange(classes)[:, None] == labels
    return np.asarray(is_label / is_label.sum(1, keepdims=True).clip(min=1))


def label_weights(labels: Integers, groups: Integers) -> Array:
    """[classes, rows]: weights that sum rows' states to one point for each label.

    Two labels' points differ by the mean of the differences within the groups. With more labels,
    the points fit all such differences by least squares. What those leave open, such as the place
    of a label that shares no group, follows the labels' plain means.
    """
    sizes = _cell_sizes(labels, groups)
    holds = (sizes > 0).astype(float)  # [groups, classes]
    labels_in_group = holds.sum(1)
    is_label = np.arange(sizes.shape[1])[:, None] == labels
    # For each label, the sum over groups of its differences from the group's other labels.
    differences = (is_label * labels_in_group[groups] - holds[groups].T) / sizes[groups, labels]
    laplacian = np.diag(labels_in_group @ holds) - holds.T @ holds
    plain = mean_weights(labels, sizes.shape[1])
    inverse = np.linalg.pinv(laplacian, rcond=1e-10, hermitian=True)
    return np.asarray(plain + inverse @ (differences - laplacian @ plain))


def pair_weights(labels: Integers, groups: Integers, first: int, second: int) -> Array:
    """[rows]: weights under which two labels' means differ by their mean difference within groups.

    If no group holds both labels, all rows weigh alike.
    """
    sizes = _cell_sizes(labels, groups)
    holds_both = (sizes[:, first] > 0) & (sizes[:, second] > 0)
    if not holds_both.any():
        return np.ones(len(labels))
    return np.asarray(holds_both[groups] / sizes[groups, labels])


def _cell_sizes(labels: Integers, groups: Integers) -> Integers:
    """[groups, classes]: the number of rows."""
    sizes = np.zeros((groups.max() + 1, labels.max() + 1), dtype=np.int64)
    np.add.at(sizes, (groups, labels), 1)
    return sizes
