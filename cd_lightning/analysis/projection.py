"""The states of one layer in two dimensions, as in figure 1 of Jin et al. 2025."""

import numpy as np
from scipy.linalg import eigh

from cd_lightning.analysis.arrays import Array

ROWS = 300  # As many as a scatter plot can show.


def principal_components(states: Array) -> Array:
    """[rows, width] -> [2, rows]. The labels play no part, so any clusters are the states' own."""
    centred = states - states.mean(0)
    rows = len(centred)
    if rows < 2:
        return np.zeros((2, rows))
    variances, axes = eigh(centred @ centred.T, subset_by_index=[rows - 2, rows - 1])
    points = (axes * np.sqrt(variances.clip(0))).T[::-1]
    # An eigenvector's sign is arbitrary, and would differ between machines.
    farthest = np.take_along_axis(points, np.abs(points).argmax(1)[:, None], 1)
    return np.asarray(points * np.sign(farthest))
