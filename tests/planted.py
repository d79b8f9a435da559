"""States in which a label is planted, as strongly as each layer asks."""

import numpy as np

from cd_lightning import probe

QUIET = {"progress": False, "device": "cpu"}


def planted(signal, rows=500, width=8, positive_share=0.5, seed=0):
    """float64 states, [rows, layers, width], and labels, which move the first feature."""
    generator = np.random.default_rng(seed)
    labels = 1 * (generator.random(rows) < positive_share)
    states = generator.normal(size=(rows, len(signal), width))
    states[..., 0] += np.outer(labels, signal)
    return states, labels


def probed(states, labels, **flags):
    return probe(states=states, labels=labels, **QUIET | flags)
