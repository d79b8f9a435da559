"""Finding twins in large groups, and pairing off rows without labels."""

from itertools import product

import numpy as np
import pytest
from sklearn.metrics import pairwise

from cd_lightning import InputError, probe
from cd_lightning.data.examples import Example
from cd_lightning.experiments.trace.twins import TwinFinder
from tests import tiny
from tests.experiments.trace.test_plan import codes, planned, texts


def one_group(subjects, place):
    """Shuffled prompts of three varying tokens, of which the one at `place` gives the label."""
    prompts = []
    for subject, thing, label in product(range(subjects), range(30), (0, 1)):
        tokens = [100 + subject, 7, 1000 + thing]
        tokens.insert(place, label)
        prompts.append(tuple(tokens))
    prompts = [prompts[at] for at in np.random.default_rng(0).permutation(len(prompts))]
    rows = [Example(at, ("",), ids[place], "all") for at, ids in enumerate(prompts)]
    labels = {row.id: row.label for row in rows}
    answers = {row.id: ((row.label,),) for row in rows}
    return TwinFinder(dict(enumerate(prompts)), answers, labels), rows


@pytest.mark.parametrize("place", [0, 1, 3])
def test_in_a_large_group_each_row_finds_the_twin_that_differs_in_one_token(place):
    finder, rows = one_group(25, place)
    twins = finder.in_groups(rows)
    for row in rows:
        expected = list(finder.prompts[row.id])
        expected[place] = 1 - row.label
        assert list(finder.prompts[twins[row.id].id]) == expected


def test_the_comparisons_for_each_row_do_not_grow_with_its_group(monkeypatch):
    compared = []
    usual = pairwise.manhattan_distances

    def counted(rows, others):
        compared.append(rows.shape[0] * others.shape[0])
        return usual(rows, others)

    monkeypatch.setattr(pairwise, "manhattan_distances", counted)
    per_row = []
    for subjects in (15, 45):
        compared.clear()
        finder, rows = one_group(subjects, 1)
        finder.in_groups(rows)
        per_row.append(sum(compared) / len(rows))
    assert 0 < per_row[1] < 1.2 * per_row[0]


FACTS = [
    {"subject": subject, "prompt": f"{subject} {relation}", "attribute": answers[at % 2]}
    for relation, answers in [("is in the city", ["in", "of"]), ("is of the city", ["the", "or"])]
    for at, subject in enumerate([*"ABCDEF", "G H", "I J", "K L", "M N"])
]


def test_facts_are_paired_off_with_another_subject_of_the_same_length_and_question(llama):
    plan = planned(llama, FACTS, answers=" {attribute}", text_column="prompt")
    decode = tiny.tokenizer().decode
    attributes = {fact["prompt"]: f" {fact['attribute']}" for fact in FACTS}
    assert (len(plan.pairs), len(set(plan.chosen.units)), plan.has_probes) == (20, 10, False)
    assert not plan.notices
    for pair in plan.pairs:
        own, theirs = (decode(ids[1:]) for ids in (pair.ids, pair.twin_ids))
        assert (len(pair.ids), own[-14:]) == (len(pair.twin_ids), theirs[-14:])
        assert list(map(decode, pair.answers)) == [attributes[own], attributes[theirs]]
        assert attributes[own] != attributes[theirs]
        assert all(map(str.isupper, texts(plan, pair)["difference"]))


def test_a_fact_without_a_partner_is_counted_and_a_label_is_no_obstacle(llama):
    rows = [fact | {"label": 0.1 * at} for at, fact in enumerate(FACTS[1:])]
    plan = planned(llama, rows, answers=" {attribute}", text_column="prompt")
    assert (len(plan.pairs), codes(plan)) == (18, ["rows_without_twin"])


def test_facts_are_paired_within_the_users_groups(llama):
    rows = [{"text": f"{n} is", "y": "in" if n % 2 else "of", "g": n // 2} for n in range(10, 40)]
    plan = planned(llama, rows, answers=" {y}", group_column="g")
    decode = tiny.tokenizer().decode
    numbers = [[int(decode(ids[1:])[:2]) for ids in (p.ids, p.twin_ids)] for p in plan.pairs]
    assert sorted(numbers) == [[n, n ^ 1] for n in range(10, 40)]


def test_one_template_for_all_rows_is_refused_where_there_are_labels(llama):
    flags = {"answers": " {subject}", "text_column": "prompt", "label_column": "attribute"}
    with pytest.raises(InputError, match="for rows without labels"):
        planned(llama, FACTS, **flags)
    with pytest.raises(InputError, match="for a trace of rows without labels"):
        probe("rows.csv", llm=llama, progress=False, **flags)


def test_without_probes_a_test_size_does_not_lift_the_limit_on_pairs(llama):
    rows = [{"text": f"{n} is", "y": "in" if n % 2 else "of"} for n in range(600, 900)]
    assert len(planned(llama, rows, answers=" {y}", test_size=0.2).pairs) == 200
