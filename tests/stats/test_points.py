import random
from fractions import Fraction

import pytest

from cd_lightning.stats.points import Point, depth_points
from cd_lightning.stats.warnings import training_warnings


def layers(accuracy, **options):
    return {name: p and p.layer for name, p in depth_points(accuracy, **options).named()[:5]}


def test_the_five_points_of_a_typical_curve():
    curve = [0.5, 0.52, 0.6, 0.72, 0.88, 0.9, 0.9, 0.8]
    expected = {"jump": 2, "converge": 6, "peak": 5, "comprehension": 3, "saturation": 4}
    assert layers(curve) == expected
    assert depth_points(curve).jump == Point(layer=2, depth=0.25, accuracy=0.6)


def test_points_that_do_not_exist_are_none():
    assert layers([0.5]) == {
        "jump": None,
        "converge": None,
        "peak": 0,
        "comprehension": None,
        "saturation": 0,
    }


def test_a_rate_whose_divisor_is_zero_is_skipped():
    assert layers([0.0, 0.5, 0.6])["jump"] == 2


def test_a_rise_from_a_blind_layer_is_no_jump():
    assert layers([0.5, 0.6, 0.7], constant=[0])["jump"] == 2


@pytest.mark.parametrize("rows", [100, 200, 300])
def test_points_equal_exact_arithmetic_also_on_the_thresholds(rows):
    rng = random.Random(rows)
    for _ in range(2000):
        counts = [rng.choice([50, 55, 60, 66, 70, 77, 90, 97, 99, 100]) for _ in range(4)]
        exact = [Fraction(count, rows) for count in counts]
        rates = {i: exact[i] / exact[i - 1] for i in range(1, 4)}
        flat = [i for i in rates if abs(rates[i] - 1) < Fraction(3, 100)]
        assert layers([count / rows for count in counts]) == {
            "jump": min((i for i in rates if rates[i] >= Fraction(11, 10)), default=None),
            "converge": max(flat, default=None),
            "peak": exact.index(max(exact)),
            "comprehension": min((i for i in range(4) if 10 * exact[i] >= 7), default=None),
            "saturation": min(i for i in range(4) if 100 * exact[i] >= 97 * max(exact)),
        }


def test_notices_name_their_layers():
    short, blind = training_warnings([False, False, False, True, False], constant_layers=[0])
    assert (short.code, blind.code) == ("not_converged", "constant_layer")
    assert "layers 0-2, 4," in short.message
    assert "layer 0," in blind.message
    assert training_warnings([True], []) == []


def test_with_four_classes_comprehension_is_as_far_from_chance():
    assert layers([0.3, 0.54, 0.55, 0.9], classes=4)["comprehension"] == 2
