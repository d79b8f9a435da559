"""Which effects a trace names, and in what words."""

import numpy as np
import pytest
from scipy.stats import bootstrap

from cd_lightning.experiments.trace.route import TwinRows
from cd_lightning.experiments.trace.sentence import route_in_words
from tests.simulations import share_with_a_false_effect

LAYERS = 6


def route_of(spans, heads=(), groups=20, noise=0.005, gap=4.0):
    """Twins whose shifts are these effects, but for noise."""
    generator = np.random.default_rng(0)
    gaps = gap + 0.2 * generator.normal(size=2 * groups)
    rows = TwinRows(gaps, np.arange(2 * groups) // 2, seed=0)
    route = rows.route(np.zeros((2 * groups, LAYERS)))
    if route.lack:
        return route
    effects = np.array([*spans, *heads])
    shifts = gaps[:, None, None] * (effects + noise * generator.normal(size=(2 * groups, 1, 1)))
    return rows.with_effects(route, shifts[:, : len(spans)], shifts[:, len(spans) :])


def words(route, names=("giver", "prompt"), ends_prompt=(False, True), drawn=False):
    return route_in_words(route, names, ends_prompt, drawn)


EARLY = [1, 1, 0.9, 0.3, 0, 0]
LATE = [0, 0, 0.05, 0.7, 1, 1]


def test_the_sentence_tells_the_route_and_the_heads_for_and_against():
    sentence = words(route_of([EARLY, LATE], [[0, 0, 0, 0.6, 0.05, 0], [0, 0, 0, 0, -0.3, 0]]))
    assert sentence.startswith(
        "The model takes it from `giver` up to layer 2, and from the last token from layer 3. "
        "Head 3.0 brings 0.60 (95% interval"
    )
    assert "and 4.1 works against it." in sentence
    assert "4.0" not in sentence  # It is certain, but under a tenth.
    assert "enough to change the answer" in sentence
    assert "heads may stand in for each other" in sentence


def test_a_large_effect_that_the_rows_cannot_tell_from_0_is_not_named():
    route = route_of([EARLY, LATE], [[0.3] * LAYERS], groups=8, noise=1.5)
    assert abs(route.heads[0].curve.array).min() >= 0.1
    assert "No single head" in words(route)


def test_a_large_but_uncertain_effect_is_not_told_as_the_end_of_the_route():
    route = route_of([EARLY, LATE])
    route.spans[1].notable[4:] = [False, False]
    assert "from the last token at layer 3 (and less surely from layer 4)." in words(route)


def test_large_effects_that_are_all_uncertain_are_not_told_as_none():
    route = route_of([EARLY, LATE])
    for span in route.spans:
        span.notable[:] = [False] * LAYERS
    assert words(route).startswith("These rows cannot tell from which span")


def test_a_shift_that_is_mostly_in_the_answers_later_tokens_is_pointed_out():
    assert "first token" not in words(route_of([EARLY, LATE]))
    sentence = words(route_of([EARLY, [0, 0, 0, 0.2, 0.25, 0.25]]))
    assert "Only 0.25 of the shift is in the answers' first token" in sentence


def test_a_span_that_ends_the_prompt_is_named_only_for_what_it_adds_to_the_last_token():
    names = ("giver", "object", "prompt")
    at_end = (False, True, True)
    assert "object" not in words(route_of([EARLY, LATE, LATE]), names, at_end)
    more = [0, 0.8, 0.9, 0.7, 1, 1]
    assert "`object` at layers 1 to 2" in words(route_of([EARLY, more, LATE]), names, at_end)


def test_a_span_with_a_small_part_is_named_with_its_size():
    route = route_of([[0, 0.2, 0.3, 0, -0.2, 0], LATE])
    assert "`giver` carries as much as 0.30 at layers 1 to 2" in words(route)
    assert "`giver` works against it with as much as 0.20 at layer 4" in words(route)


def test_drawn_twins_are_owned_up_to():
    assert "all else that differs" in words(route_of([EARLY, LATE]), drawn=True)


@pytest.mark.parametrize(
    ("gap", "groups", "cure"), [(0, 20, "Try other"), (-3, 20, "Try other"), (4, 2, "--data.folds")]
)
def test_without_the_behaviour_there_are_no_effects(gap, groups, cure):
    route = route_of([EARLY, LATE], gap=gap, groups=groups)
    assert (route.spans, route.heads) == ([], [])
    assert cure in route.lack
    assert "no effect is given" in words(route)


def test_an_effects_interval_is_scipys_for_the_ratio_of_the_groups_means():
    generator = np.random.default_rng(0)
    gaps = generator.normal(4, 1, size=60)
    shifts = generator.normal(2, 2, size=60)
    rows = TwinRows(gaps.repeat(3), np.arange(180) // 3, seed=0)
    found = rows.effect("effect", shifts.repeat(3)[:, None])
    expected = bootstrap(
        (shifts, gaps), lambda a, b: a.mean() / b.mean(), paired=True, method="percentile", rng=0
    )
    assert found.values == pytest.approx([shifts.mean() / gaps.mean()])
    assert found.interval[0] == pytest.approx(expected.confidence_interval, abs=0.02)


@pytest.mark.parametrize("groups", [8, 30])
def test_among_many_cells_without_an_effect_one_is_seldom_named(groups):
    assert share_with_a_false_effect(groups, runs=40) <= 0.1
