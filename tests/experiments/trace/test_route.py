"""Which effects a trace names, and in what words."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import bootstrap

from cd_lightning.experiments.trace.route import Knockout, TwinRows
from cd_lightning.experiments.trace.sentence import route_in_words
from tests.simulations import share_with_a_false_effect

LAYERS = 6


def route_of(spans, heads=(), groups=20, noise=0.005, gap=4.0, parts=()):
    """Twins whose shifts are these effects, but for noise."""
    generator = np.random.default_rng(0)
    gaps = gap + 0.2 * generator.normal(size=2 * groups)
    rows = TwinRows(gaps, np.arange(2 * groups) // 2, seed=0)
    route = rows.route(np.zeros((2 * groups, LAYERS)))
    if route.lack:
        return route
    effects = np.array([*spans, *heads])
    shifts = gaps[:, None, None] * (effects + noise * generator.normal(size=(2 * groups, 1, 1)))
    by_part = {name: gaps[:, None, None] * np.array(own) for name, own in dict(parts).items()}
    return rows.with_effects(route, shifts[:, : len(spans)], shifts[:, len(spans) :], by_part)


def words(route, names=("giver", "prompt"), ends_prompt=(False, True), drawn=False):
    return route_in_words(route, names, ends_prompt, drawn)


EARLY = [1, 1, 0.9, 0.3, 0, 0]
LATE = [0, 0, 0.05, 0.7, 1, 1]


NONE = [0] * LAYERS


def test_the_sentence_tells_the_route_the_parts_and_the_heads_for_and_against():
    heads = [[0, 0, 0, 0.6, 0.05, 0], [0, 0, 0, 0, -0.3, 0]]
    parts = {"attention": [[0, 0.2, 0, 0, 0, 0], [0, 0, 0, 0.4, 0.3, 0]], "mlp": [NONE, NONE]}
    route = route_of([EARLY, LATE], heads, parts=parts, noise=0)
    route = replace(route, knockout=Knockout([(3, 0)], 0.25, [0.2, 0.3]))
    assert words(route) == (  # L4H0 is certain, but under a tenth.
        "Patching the residual stream from a twin prompt (one with another answer) reproduces at "
        'least 50% of the change in logit difference when done at the span "giver" in layers 0 to '
        "2, and at the last token in layers 3 to 5. Patching only one layer's attention reproduces "
        '40% at the last token (layer 3) and 20% at the span "giver" (layer 1), and patching only '
        "one layer's MLP block reproduces at most 0%. At the last token, patching the attention "
        "head L3H0 "
        "reproduces 60% (95% interval 60% to 60%), while L4H1 pushes the other way. Mean-ablating "
        "L3H0 leaves 25% (95% interval 20% to 30%) of the logit difference between the right "
        "answer and the twin's."
    )


def test_a_large_effect_is_named_by_its_own_interval_though_the_gaps_differ_much():
    gaps = np.repeat([1, 1.5, 2, 3, 9, 14], 2)
    generator = np.random.default_rng(0)
    rows = TwinRows(gaps, np.arange(12) // 2, seed=0)
    shifts = gaps[:, None, None] * np.array([EARLY, LATE])
    heads = generator.normal(size=(12, 12, LAYERS))
    route = rows.with_effects(replace(rows.route(shifts[:, 0]), lack=None), shifts, heads)
    assert 'at the span "giver" in layers 0 to 2' in words(route)
    assert route.spans[0].notable == [True] * 3 + [False] * 3


def test_a_span_has_one_range_of_layers_which_is_its_longest():
    sentence = words(route_of([[0.9, 0.3, 0.8, 0.8, 0, -0.3], LATE]))
    assert (sentence.count("giver"), 'the span "giver" in layers 2 to 3,' in sentence) == (1, True)


def test_a_large_effect_that_the_rows_cannot_tell_from_0_is_not_named():
    route = route_of([EARLY, LATE], [[0.3] * LAYERS], groups=8, noise=1.5)
    assert abs(route.heads[0].curve.array).min() >= 0.1
    assert "L0H0" not in words(route)
    most = route.heads[0].curve.array.max()
    assert f"more than {most:.0%}, which these pairs cannot tell from chance" in words(route)


def test_a_parts_largest_effect_is_not_denied_where_it_is_only_uncertain():
    route = route_of([EARLY, LATE], parts={"mlp": [[0.9, 0, 0, 0, 0, 0], [0, 0, 0, 0.2, 0, 0]]})
    route.parts["mlp"][0].notable[0] = False
    expected = 'an uncertain 90% at the span "giver" (layer 0) and 20% at the last token (layer 3).'
    assert words(route).endswith(expected)


def test_a_large_but_uncertain_effect_is_told_as_such_and_not_by_a_smaller_one():
    route = route_of([EARLY, LATE], noise=0)
    route.spans[0].curve.interval[:3] = [[0.05, 1.5]] * 3
    assert route.spans[0].notable[3]
    assert words(route).endswith(
        "in layers 3 to 5; it reaches an uncertain 100% (95% interval 5% to 150%) at the span "
        '"giver" in layer 0.'
    )


def test_a_span_that_ends_the_prompt_is_named_only_for_what_it_adds_to_the_last_token():
    names = ("giver", "object", "prompt")
    at_end = (False, True, True)
    assert "object" not in words(route_of([EARLY, LATE, LATE]), names, at_end)
    more = [0, 0.8, 0.9, 0.7, 1, 1]
    assert 'the span "object" in layers 1 to 2' in words(
        route_of([EARLY, more, LATE]), names, at_end
    )


@pytest.mark.parametrize("size", [0.3, -0.3])
def test_a_span_with_a_small_part_is_named_with_its_size(size):
    route = route_of([[0, 0.2, size, 0, -0.2, 0], LATE])
    assert f'it reaches {size:.0%} at the span "giver" in layer 2.' in words(route)


def test_drawn_twins_are_owned_up_to():
    assert "may differ in much else" in words(route_of([EARLY, LATE]), drawn=True)


@pytest.mark.parametrize(
    ("gap", "groups", "cure"), [(0, 20, "Try other"), (-3, 20, "Try other"), (4, 2, "Add pairs")]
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


def test_the_spans_around_a_difference_are_named_in_words_and_a_field_by_its_name():
    route = route_of([EARLY, LATE])
    assert "at the differing tokens in" in words(route, ("difference", "prompt"))
    assert 'at the span "after" in' in words(route, ("after", "prompt"))
