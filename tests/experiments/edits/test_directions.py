"""Differences within groups, against pandas and least squares."""

import numpy as np
import pandas as pd
import pytest

from cd_lightning.experiments.edits.directions import label_weights, mostly_mixed, pair_weights


def rows(classes):
    generator = np.random.default_rng(0)
    groups = generator.integers(25, size=90)
    values = generator.normal(size=90) + 10 * groups
    return generator.integers(classes, size=90), groups, values


def cell_means(labels, groups, values):
    return pd.Series(values).groupby([groups, labels]).mean().unstack()


def test_two_labels_differ_by_the_mean_of_their_differences_within_groups():
    labels, groups, values = rows(2)
    cells = cell_means(labels, groups, values)
    expected = (cells[1] - cells[0]).mean()
    assert np.diff(label_weights(labels, groups) @ values) == pytest.approx([expected])
    weights = pair_weights(labels, groups, 0, 1)
    means = [np.average(values, weights=weights * (labels == label)) for label in (0, 1)]
    assert np.diff(means) == pytest.approx([expected])


def test_more_labels_fit_all_differences_by_least_squares():
    labels, groups, values = rows(4)
    cells = cell_means(labels, groups, values)
    contrasts, differences = [], []
    for first, second in zip(*np.triu_indices(4, 1), strict=True):
        for difference in (cells[second] - cells[first]).dropna():
            contrasts.append(np.eye(4)[second] - np.eye(4)[first])
            differences.append(difference)
    expected = np.linalg.lstsq(contrasts, differences)[0]
    assert np.diff(label_weights(labels, groups) @ values) == pytest.approx(np.diff(expected))


def test_a_label_that_shares_no_group_keeps_its_plain_mean():
    weights = label_weights(np.array([0, 1, 2, 2]), np.array([0, 0, 1, 2]))
    assert weights @ [1, 2, 10, 20] == pytest.approx([1, 2, 15])


def test_most_rows_count_and_not_most_groups():
    assert mostly_mixed(np.array([0, 1, 1, 0, 1]), np.array([0, 0, 0, 1, 2]))
    assert not mostly_mixed(np.array([0, 1, 1, 1, 1]), np.array([0, 0, 1, 1, 1]))
