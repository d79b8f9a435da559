"""A trace's spans and twins, and what it refuses before the weights load."""

import pandas as pd
import pytest
import torch

from cd_lightning import InputError, trace
from cd_lightning.experiments.trace.plan import plan_trace
from cd_lightning.runs.plan import Context
from cd_lightning.runs.settings import data_settings
from tests import tiny

ANSWERS = {"a": " in", "b": " city"}
CITIES = ["Paris", "Oslo", "Lima", "Rome", "Cairo", "Quito", "Bern", "Baku", "Doha", "Riga"]


def planned(llm, rows, **flags):
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    flags = {"answers": ANSWERS, "site": "residual", "dataset": "rows.csv"} | flags
    return plan_trace(data_settings(llm=llm, **flags), Context())


def twins(first, second, **others):
    """For each city, two texts of one group."""
    return [
        {"text": text.format(city), "label": label, "pair": city, **others}
        for city in CITIES
        for text, label in ((first, "a"), (second, "b"))
    ]


def texts(plan, pair):
    """By span, the text that is patched, and the text that takes its place."""
    decode = tiny.tokenizer().decode
    return {
        span.name: (
            decode([pair.ids[at] for at in own]),
            decode([pair.twin_ids[at] for at in theirs]),
        )
        for span, (own, theirs) in zip(plan.spans, pair.spans, strict=True)
    }


def test_a_text_alone_is_cut_at_the_twins_difference(llama):
    rows = twins("The city is in {}", "The city of in {}")
    plan = planned(llama, rows, group_column="pair", template="Judge the {text} is True or")
    found = texts(plan, plan.pairs[0])
    assert list(found) == ['"Judge the"', "before", "difference", "after", '"is True or"', "prompt"]
    assert found["difference"] == (" is", " of")
    assert found["before"][0].strip() == "The city"
    assert found["after"][0].removeprefix(" in ") in CITIES
    assert found["prompt"] == (" or", " or")


def test_where_a_twin_only_inserts_tokens_the_difference_takes_in_the_next(llama):
    rows = twins("{} is in the city", "{} is of in the city")
    plan = planned(llama, rows, group_column="pair", unequal_spans="last")
    difference = next(span for span in plan.spans if span.name == "difference")
    assert {difference.text, difference.twin_text} == {" in", " of in"}


def test_a_token_with_a_fields_characters_is_the_fields_and_an_empty_stretch_is_dropped(llama):
    rows = twins("is", "of", word="it")
    plan = planned(llama, rows, group_column="pair", template="{pair} c{word}y {text} {text} the")
    assert [span.name for span in plan.spans] == ["pair", "word", "text (1)", "text (2)", "prompt"]
    assert texts(plan, plan.pairs[0])["word"] == (" city", " city")


def test_in_a_chat_the_markers_are_stretches_and_the_fields_are_found(tmp_path):
    folder = tiny.save(tmp_path / "chat")
    (tmp_path / "chat/chat_template.jinja").write_text(
        "{{ bos_token }}<u>{{ messages[0].content }}<a>"
    )
    flags = {"group_column": "pair", "template": "{pair} {text}", "chat_template": True}
    plan = planned(folder, twins("is", "of"), **flags)
    found = texts(plan, plan.pairs[0])
    assert found["(start of the chat)"][0] == "<bos><u>"
    assert found["text"] == (" is", " of")
    assert found["(end of the turn)"][0] == "<a>"


@pytest.mark.parametrize("others", [2, 12])
def test_a_twin_is_the_row_of_the_group_that_differs_least(llama, others):
    rows = [
        {"text": f"The {verb} {other} is in {city}", "label": label, "pair": city}
        for city in CITIES
        for other in range(others)
        for verb, label in (("city", "a"), ("statement", "b"))
    ]
    plan = planned(llama, rows, group_column="pair", folds=2)
    decode = tiny.tokenizer().decode
    assert len(plan.pairs) == len(rows)
    for pair in plan.pairs:
        assert decode(pair.ids).split()[2:] == decode(pair.twin_ids).split()[2:]


def test_without_groups_rows_are_paired_off_by_the_seed_and_resampled_together(llama):
    rows = [{"text": f"{n} is", "label": "ab"[n % 2]} for n in range(100)]
    plan = planned(llama, rows, group_column="none")
    assert plan.chosen.pairing == "labels"
    assert "twins_drawn" in [each.code for each in plan.notices]
    assert planned(llama, rows, group_column="none").pairs == plan.pairs
    unit_of = {pair.ids: unit for pair, unit in zip(plan.pairs, plan.chosen.units, strict=True)}
    assert all(unit_of[pair.ids] == unit_of[pair.twin_ids] for pair in plan.pairs)
    assert all(pair.answers[0] != pair.answers[1] for pair in plan.pairs)
    assert len(set(plan.chosen.units)) > 3


def test_a_row_without_a_twin_is_left_out_of_the_effects_and_counted(llama):
    rows = [*twins("{} is", "{} of"), {"text": "Alone", "label": "a", "pair": "alone"}]
    plan = planned(llama, rows, group_column="pair", folds=2)
    assert (len(plan.split.test), len(plan.pairs), plan.chosen.pairing) == (21, 20, "groups")
    assert "leave out 1 row without a twin" in plan.notices[-1].message


@pytest.mark.parametrize("space", ["", " "])
def test_clean_and_corrupted_rows_need_no_flag(llama, space):
    rows = [
        {"Clean": f"{city} is", "corrupted": f"{city} of", "clean_answer": space + "in"}
        | {"corrupted_answer": space + city}
        for city in CITIES
    ]
    plan = planned(llama, rows, answers=None)
    decode = tiny.tokenizer().decode
    clean, corrupted = plan.pairs[:2]
    city = decode(clean.ids[1:]).split()[0]
    assert list(map(decode, clean.answers)) == [" in", f" {city}"]
    assert (corrupted.ids, corrupted.answers) == (clean.twin_ids, clean.answers[::-1])


def test_clean_and_corrupted_conversations_are_twins(tmp_path):
    folder = tiny.save(tmp_path / "chat")
    (tmp_path / "chat/chat_template.jinja").write_text("<u>{{ messages[0].content }}<a>")
    rows = [
        {"clean": [{"role": "user", "content": f"{city} is"}], "clean_answer": " in"}
        | {"corrupted": [{"role": "user", "content": f"{city} of"}], "corrupted_answer": " city"}
        for city in CITIES
    ]
    rows.append(rows[0] | {"corrupted": None})
    pd.DataFrame(rows).to_json("rows.jsonl", orient="records", lines=True)
    plan = planned(folder, [], dataset="rows.jsonl", answers=None)
    assert len(plan.pairs) == 20
    assert texts(plan, plan.pairs[0])["difference"] == (" is", " of")


def test_contrast_pairs_are_twins(llama):
    rows = [{"good": f"{city} is in", "bad": f"{city} of in"} for city in CITIES]
    plan = planned(llama, rows, answers={"good": " True", "bad": " False"})
    assert (len(plan.pairs), plan.chosen.pairing) == (20, "groups")
    assert texts(plan, plan.pairs[0])["difference"] == (" is", " of")


def test_the_catalogues_indirect_object_brings_each_rows_answers(llama):
    plan = planned(llama, [], dataset="indirect_object", answers=None, unequal_spans="last")
    decode = tiny.tokenizer().decode
    assert len(plan.pairs) == 200
    for pair in plan.pairs:
        receiver, giver = map(decode, pair.answers)
        assert decode(pair.ids).count(f"{receiver} ") == 1
        assert f",{giver} gave" in decode(pair.ids)
        assert f",{receiver} gave" in decode(pair.twin_ids)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"answers": None}, "Pass --data.answers, or auto.* `fit` with --data.span"),
        ({"task": "regression", "answers": None}, "a regression has none. Use `fit`"),
        ({"task": "regression"}, "a regression has none. Use `fit`"),
        ({"family": "bert"}, "is an encoder.*Pass a decoder.*`fit`"),
        ({"span": "subject"}, "Leave out --data.span"),
        ({"site": "mlp_input"}, "--data.site mlp_input"),
        ({"repeats": 3}, "--data.folds in place of --data.repeats"),
        ({"states": torch.zeros(3, 3, 3)}, "needs an LLM"),
    ],
)
def test_what_cannot_be_traced_is_refused_before_the_weights_load(flags, message, monkeypatch):
    flags = {"answers": "auto"} | flags
    folder = tiny.save("llm", flags.pop("family", "llama"))
    monkeypatch.setattr("cd_lightning.llm.weights.loading.load_llm", None)
    with pytest.raises(InputError, match=message):
        trace("agreement", llm=folder, progress=False, **flags)


@pytest.mark.parametrize("seed", range(3))
def test_a_limit_keeps_twins_together(seed, llama):
    rows = twins("The city is in {}", "The city of in {}")
    plan = planned(llama, rows, group_column="pair", limit=10, folds=2, seed=seed)
    assert len(plan.pairs) == len(plan.prompts) == 10
    assert plan.chosen.pairing == "groups"


@pytest.mark.parametrize(
    ("cities", "flags", "patched"),
    [
        (50, {}, 100),
        (50, {"folds": None}, 100),
        (150, {}, 200),
        (150, {"folds": 2}, 300),
        (20, {"test_size": 0.25}, 10),
        (20, {"group_column": "none"}, 40),
    ],
)
def test_all_pairs_up_to_100_are_patched_or_the_test_rows_of_a_split_that_is_asked_for(
    llama, cities, flags, patched
):
    rows = [
        {"text": f"{n} {verb}", "label": label, "pair": n}
        for n in range(cities)
        for verb, label in (("is", "a"), ("of", "b"))
    ]
    plan = planned(llama, rows, **{"group_column": "pair"} | flags)
    assert len(plan.pairs) == patched
    assert {pair.twin_ids for pair in plan.pairs} == {pair.ids for pair in plan.pairs}
    assert len(plan.prompts) == len(rows)  # The probes have all rows.
    if cities > patched / 2 and not flags:
        assert planned(llama, rows, group_column="pair", seed=1).pairs != plan.pairs


def test_rows_that_differ_equally_little_take_turns_as_twins(llama):
    rows = [
        {"text": f"{city} {word}", "label": label, "pair": city}
        for city in CITIES
        for label, words in (("a", ["is", "of", "in"]), ("b", ["the", "city", "or"]))
        for word in words
    ]
    plan = planned(llama, rows, group_column="pair")
    assert {pair.twin_ids for pair in plan.pairs} == {pair.ids for pair in plan.pairs}


def codes(plan):
    return [each.code for each in plan.notices]


def test_a_field_that_is_the_last_token_alone_appears_once(llama):
    rows = twins("is", "of")
    plan = planned(llama, rows, group_column="pair", template="{pair} {text}")
    assert [span.name for span in plan.spans] == ["pair", "prompt"]
    plan = planned(llama, twins("the is", "the of"), group_column="pair", template="{pair} {text}")
    assert [span.name for span in plan.spans] == ["pair", "text", "prompt"]


@pytest.mark.parametrize(("other", "is_kept"), [("the", False), ("or", True)])
def test_a_last_field_that_is_longer_in_few_rows_is_kept_only_where_twins_differ_in_it(
    llama, other, is_kept
):
    rows = twins("is", "of", end="in")
    for at, row in enumerate(rows[:6]):
        row["end"] = f"{other if at % 2 else 'the'} in"
    plan = planned(llama, rows, group_column="pair", template="{pair} {text} {end}")
    assert ("end" in [span.name for span in plan.spans]) == is_kept


def test_a_token_of_whitespace_belongs_to_the_field_after_it(llama):
    assert len(tiny.tokenizer().tokenize(" 3")) == 2
    plan = planned(llama, twins("3", "4"), group_column="pair", template="{pair} is {text} in")
    found = texts(plan, plan.pairs[0])
    assert (found['"is"'], found["text"]) == ((" is", " is"), (" 3", " 4"))


def test_a_row_without_a_twin_has_no_tokens_before_its_difference(llama):
    rows = [*twins("The city is {}", "The city of {}"), {"text": "Alone in", "label": "a"}]
    plan = planned(llama, rows, group_column="pair")
    assert [20 in span.tested for span in plan.spans] == [False, True, False, True]


@pytest.mark.parametrize("unequal", [4, 5])
def test_twins_of_unequal_spans_are_left_out_and_counted_unless_too_few_remain(llama, unequal):
    rows = twins("{} is in", "{} of in")
    for row in rows[: 2 * unequal : 2]:
        row["text"] = row["text"].replace("is in", "is the in")
    whole = planned(llama, rows, group_column="pair", unequal_spans="last")
    assert (len(whole.pairs), codes(whole)) == (20, ["spans_cut"])
    if unequal == 5:
        with pytest.raises(InputError, match=r"6 pairs .* have 5\. .*--data\.unequal_spans last"):
            planned(llama, rows, group_column="pair")
        return
    plan = planned(llama, rows, group_column="pair")
    assert [len(pair.ids) for pair in plan.pairs] == [len(pair.twin_ids) for pair in plan.pairs]
    assert (len(plan.pairs), plan.chosen.n_unequal, codes(plan)) == (12, 4, ["unequal_spans"])
    assert "leave out 4 pairs" in plan.notices[0].message
