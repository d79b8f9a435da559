"""The promises of docs/statistics.md, on simulated rows. benchmarks/calibration.py runs more."""

import numpy as np
import pytest

from tests.simulations import (
    BUMP,
    DEPENDENCE,
    HILL,
    RAMP,
    STEP,
    band_coverage,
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


@pytest.mark.parametrize("level", [0.5, 0.7])
def test_a_flat_curve_seldom_has_a_significant_jump_and_at_chance_seldom_an_onset(
    level, dependence
):
    points = found_points(flat(level), dependence, 400)
    assert share_found(points["significant_jump"]) <= 0.05
    if level == 0.5:
        assert share_found(points["onset"]) <= 0.05 < share_found(points["jump"])


def test_a_planted_jump_is_found_at_its_layer(dependence):
    rows = 300 * (2 if dependence == "groups of 4" else 1)  # Rows in groups say less.
    assert found_points(STEP, dependence, 200, rows)["significant_jump"][10] >= 180


def test_a_gradual_rise_gets_an_onset_before_its_end(dependence):
    onsets = found_points(RAMP, dependence, 200)["onset"]
    assert sum(onsets[layer] for layer in range(19)) >= 190


def test_the_bands_cover_the_truth(dependence):
    covered = band_coverage(np.array([0.5, 0.7, 0.9, 0.99]), dependence, 50)
    assert len(covered) == 4
    assert all(0.9 <= share < 1 for share in covered.values()), covered


def test_the_points_intervals_cover_the_truth(dependence):
    covered = point_coverage(HILL, dependence, 40)
    assert min(covered.values()) >= 0.9, covered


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
    found = [each.concept_depth() for each in headlines(flat(0.5), dependence, 40, **case)]
    assert found.count(None) >= 38


def test_nor_has_a_regression_that_predicts_nothing(dependence):
    assert [each.concept_depth() for each in flat_regressions(dependence, 15)] == [None] * 15


def test_a_bump_that_fades_is_not_taken_for_the_concept_depth(dependence):
    assert {each.concept_depth().layer for each in headlines(BUMP, dependence, 15)} == {12}


@pytest.mark.parametrize(("truth", "kind"), [(STEP, "sudden"), (RAMP, "gradual")])
def test_the_concept_depth_is_covered_and_the_type_holds(truth, kind, dependence):
    curves = list(headlines(truth, dependence, 30))
    assert depth_coverage(truth, curves) >= 0.9
    assert types(curves)[kind] >= 25
