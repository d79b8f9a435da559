"""The promises of docs/reference/statistics.md, on simulated rows.

benchmarks/calibration.py runs more.
"""

import numpy as np
import pytest

from cd_lightning.stats.depth import concept_depth
from tests.simulations import (
    BUMP,
    CREEP,
    DEPENDENCE,
    HILL,
    RAMP,
    STEP,
    band_coverage,
    cross_validated,
    depth_coverage,
    flat,
    flat_regressions,
    found_points,
    headlines,
    point_coverage,
    share_found,
    types,
)

pytestmark = pytest.mark.parametrize("dependence", DEPENDENCE)


@pytest.fixture
def fewer_resamples(monkeypatch):
    """A test of significance uses only the variance, which needs fewer resamples than a band."""
    monkeypatch.setattr("cd_lightning.stats.bootstrap.RESAMPLES", 200)


@pytest.mark.usefixtures("fewer_resamples")
@pytest.mark.parametrize(("level", "runs"), [(0.5, 400), (0.7, 200)])  # Onsets are nearest to 5%.
def test_a_flat_curve_seldom_has_a_significant_jump_and_at_chance_seldom_an_onset(
    level, runs, dependence
):
    points = found_points(flat(level), dependence, runs)
    assert share_found(points["significant_jump"]) <= 0.05
    if level == 0.5:
        assert share_found(points["onset"]) <= 0.05 < share_found(points["jump"])


@pytest.mark.usefixtures("fewer_resamples")
def test_a_planted_jump_is_found_at_its_layer(dependence):
    rows = 300 * (2 if dependence == "groups of 4" else 1)  # Rows in groups say less.
    assert found_points(STEP, dependence, 100, rows)["significant_jump"][10] >= 90


@pytest.mark.usefixtures("fewer_resamples")
def test_a_gradual_rise_gets_an_onset_before_its_end(dependence):
    onsets = found_points(RAMP, dependence, 100)["onset"]
    assert sum(onsets[layer] for layer in range(19)) >= 95


def test_the_bands_cover_the_truth(dependence):
    covered = band_coverage(np.array([0.5, 0.7, 0.9, 0.99]), dependence, 50)
    assert len(covered) == 4
    assert all(0.9 <= share < 1 for share in covered.values()), covered


def test_the_points_intervals_cover_the_truth(dependence):
    covered = point_coverage(HILL, dependence, 40)
    assert min(covered.values()) >= 0.9, covered


@pytest.mark.usefixtures("fewer_resamples")
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"metric": "balanced_accuracy", "one_in": 10},
        {"metric": "balanced_accuracy", "one_in": 10, "lean": 2},
        {"metric": "auc", "one_in": 10},
        {"metric": "accuracy", "one_in": 10, "lean": 2.5},
    ],
)
def test_a_flat_curve_at_chance_seldom_has_a_concept_depth(case, dependence):
    found = [concept_depth(each) for each in headlines(flat(0.5), dependence, 40, **case)]
    assert found.count(None) >= 38


@pytest.mark.usefixtures("fewer_resamples")
@pytest.mark.parametrize("metric", ["accuracy", "auc"])
def test_nor_has_one_in_folds_whose_bands_still_cover_chance(metric, dependence):
    curves = list(cross_validated(np.zeros(30), dependence, 40, metric, rows=200, width=16))
    assert list(map(concept_depth, curves)).count(None) >= 39
    low, high = np.moveaxis([curve.interval for curve in curves], -1, 0)
    assert 0.9 <= np.mean((low <= 0.5) & (high >= 0.5)) < 0.99


@pytest.mark.usefixtures("fewer_resamples")
def test_nor_has_a_regression_that_predicts_nothing(dependence):
    assert [concept_depth(each) for each in flat_regressions(dependence, 15)] == [None] * 15


@pytest.mark.usefixtures("fewer_resamples")
def test_the_rows_of_a_group_do_not_make_a_chance_correlation_look_certain(dependence):
    curves = list(flat_regressions(dependence, 20, "spearman"))
    by_chance = np.std([curve.array for curve in curves])
    assert by_chance < curves[0].bootstrap.least_error < 2 * by_chance


@pytest.mark.usefixtures("fewer_resamples")
def test_a_bump_that_fades_is_not_taken_for_the_concept_depth(dependence):
    assert {concept_depth(each).layer for each in headlines(BUMP, dependence, 15)} == {12}


@pytest.mark.parametrize(
    ("truth", "kind"), [(STEP, "sudden"), (CREEP, "sudden"), (RAMP, "gradual")]
)
def test_the_concept_depth_is_covered_and_the_type_holds(truth, kind, dependence):
    curves = list(headlines(truth, dependence, 30))
    assert depth_coverage(truth, curves) >= 0.9
    assert types(curves)[kind] >= 25
