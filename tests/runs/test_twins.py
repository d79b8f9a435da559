"""Twins on both sides of a split by row are refused before the LLM runs."""

import random

import pytest

from cd_lightning import InputError
from cd_lightning.runs.baselines import check_twins
from tests.run_folders import faults, plan_of, results
from tests.tables import facts, write_csv

HEADER = ["text", "label", "city"]


@pytest.mark.parametrize("flags", [[], ["--data.folds=3"], ["--model.statistics=false"]])
def test_they_are_refused_before_the_llm_loads(flags, fit, monkeypatch):
    monkeypatch.delattr("cd_lightning.llm.weights.loading.load_llm")
    with pytest.raises(SystemExit, match=r"far below chance.* --data.group_column none"):
        fit("--data.dataset", write_csv("a.csv", HEADER, facts(60)), *flags)


def test_so_are_twins_among_other_rows(llama):
    rows = facts(200) + [(f"Row number {at}", at % 2, "") for at in range(200)]
    with pytest.raises(InputError, match="twins"):
        check_twins(plan_of(llm=llama, dataset=write_csv("a.csv", HEADER, rows)))


def test_a_column_or_none_settles_it(fit):
    file = write_csv("a.csv", HEADER, facts(200))
    assert faults(fit("--data.dataset", file, "--data.group_column=city")) == []
    by_row = results(fit("--data.dataset", file, "--data.group_column=none"))
    assert "below_chance" in [each["code"] for each in by_row["warnings"]]


@pytest.mark.parametrize("seed", range(20))
def test_words_that_say_nothing_are_not_taken_for_twins(seed, llama):
    draw = random.Random(seed)
    rows = [(text, draw.randrange(2), "") for text, *_ in facts(80)]
    plan = plan_of(llm=llama, dataset=write_csv("a.csv", HEADER, rows), seed=seed)
    assert check_twins(plan) is None
