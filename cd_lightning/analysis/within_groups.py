"""Differences between labels within groups, where all else that the labels go along with cancels.

labels and groups: [rows], both numbered from 0.
"""

import numpy as np

from cd_lightning.analysis.arrays import Array, Integers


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
