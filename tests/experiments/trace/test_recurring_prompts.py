"""Files that use a prompt in several pairs, as patching studies often do."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cd_lightning import InputError, load, probe, trace
from cd_lightning.cli import main
from cd_lightning.experiments.trace import route
from tests import tiny
from tests.experiments.trace.test_plan import CITIES, planned
from tests.plain_patching import PlainPatching
from tests.simulations import coverage_with_recurring_prompts


def pairs(names, **others):
    return [
        {"clean": f"{own} is", "corrupted": f"{other} is"}
        | {"clean_answer": own, "corrupted_answer": other, **others}
        for own, other in names
    ]


def patched(plan):
    """The cities of each patched row and of its twin."""
    decode = tiny.tokenizer().decode
    return [(decode(p.ids[1:]).split()[0], decode(p.twin_ids[1:]).split()[0]) for p in plan.pairs]


def codes(notices):
    """Less the one that the cities' unequal lengths cause."""
    return [each.code for each in notices if each.code != "spans_cut"]


CROSSED = list(permutations(CITIES[:4], 2))
ONE_CORRUPTED = [(city, "Nice") for city in CITIES]
ONE_CLEAN = [("Nice", city) for city in CITIES]


@pytest.mark.parametrize(("names", "units"), [(CROSSED, 4), (ONE_CORRUPTED, 11), (ONE_CLEAN, 11)])
def test_every_pair_is_patched_both_ways_and_its_prompts_are_the_units(llama, names, units):
    plan = planned(llama, pairs(names * 2), answers=None, unequal_spans="last")
    assert sorted(patched(plan)) == sorted(2 * [*names, *(each[::-1] for each in names)])
    assert len(set(plan.chosen.units)) == units
    assert not plan.has_probes
    assert codes(plan.notices) == ["prompts_recur"]


def test_a_clean_prompt_with_several_corruptions_is_patched_from_each(llama):
    names = [(city, f"{city}{end}") for city in CITIES for end in ("x", "zigzag")]
    plan = planned(llama, pairs(names), answers=None, unequal_spans="last", folds=2)
    assert sorted(patched(plan)) == sorted([*names, *(each[::-1] for each in names)])
    assert (len(set(plan.chosen.units)), plan.has_probes, codes(plan.notices)) == (10, True, [])


@pytest.mark.parametrize(("first", "has_probes"), [(4, True), (3, False)])
def test_a_users_split_is_kept_and_has_probes_if_no_prompt_is_on_both_sides(
    llama, first, has_probes
):
    tested = list(permutations(CITIES[first : first + 4], 2))
    rows = [*pairs(CROSSED, split="train"), *pairs(tested, split="test")]
    plan = planned(llama, rows, answers=None, unequal_spans="last", split_column="split")
    assert set(patched(plan)) == set(tested)
    assert (len(set(plan.chosen.units)), plan.has_probes) == (4, has_probes)


def test_a_limit_keeps_such_pairs_whole(llama):
    plan = planned(
        llama, pairs(permutations(CITIES, 2)), answers=None, unequal_spans="last", limit=54
    )
    assert len(plan.pairs) == len(plan.prompts) == 54


def test_the_trace_has_the_effects_of_plain_hooks_and_no_scores(llama, monkeypatch):
    monkeypatch.setattr(route.TwinRows, "_lack", lambda *_: None)
    trace(
        pd.DataFrame(pairs(CROSSED)),
        llm=llama,
        output="found",
        unequal_spans="last",
        progress=False,
    )
    found = load("found")
    tokenizer = tiny.tokenizer()
    model = tiny.model()
    oracles = []
    for both in CROSSED:
        ids = tokenizer([f"{city} is" for city in both])["input_ids"]
        answers = tokenizer([f" {city}" for city in both], add_special_tokens=False)["input_ids"]
        oracle = PlainPatching(model, *ids, answers)
        oracles.append((oracle.gap, oracle.span_shifts(*([len(each) - 1] for each in ids))))
    gap, shifts = (np.mean(each, axis=0) for each in zip(*oracles, strict=True))
    table = found.to_dataframe()
    assert table[table.span == "prompt"].effect.tolist() == pytest.approx(shifts / gap, abs=1e-3)
    assert table.score.isna().all()
    assert "probe" not in found.methods
    assert (found.unit, found.n_units) == ("prompt", 4)
    assert all(axes.has_data() for axes in found.plot().axes)
    main(["report", "found", "--output", "report"])
    assert "There are no probes" in Path("report/index.html").read_text()


def test_fit_says_why_it_cannot_split_such_rows(llama):
    with pytest.raises(InputError, match=r"24 rows in 1 group leave .* here the prompts recur"):
        probe(pd.DataFrame(pairs(CROSSED)), llm=llama, progress=False)


@pytest.mark.parametrize("design", ["all pairs", "one corrupted"])
def test_the_interval_of_the_gap_holds_for_new_prompts(design):
    assert 0.9 <= coverage_with_recurring_prompts(design, 12, runs=200) < 1
