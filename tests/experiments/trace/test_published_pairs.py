"""Files of clean and corrupted prompts as circuit libraries write them, and their answers."""

import copy
import json
from pathlib import Path

import pandas as pd
import pytest

from cd_lightning import InputError, probe, trace
from tests import tiny
from tests.experiments.trace.test_plan import planned

NAMES = "ABCDEFGH"


def pairs(clean, corrupted=None, answers=("in", "of")):
    corrupted = corrupted or clean
    return [
        {"clean": f"{name} is {clean}", "corrupted": f"{name} of {corrupted}"}
        | {"clean_answer": answers[0], "corrupted_answer": answers[1]}
        for name in NAMES
    ]


def from_json(llm, content, **flags):
    Path("rows.json").write_text(json.dumps(content))
    return planned(llm, [], dataset="rows.json", **{"answers": None} | flags)


def continued(plan):
    """The first prompt and its twin, each with its own answers."""
    decode = tiny.tokenizer().decode
    pair = plan.pairs[0]
    prompts = [pair.ids] * pair.n_own + [pair.twin_ids] * (len(pair.answers) - pair.n_own)
    return [decode(ids[1:] + answer) for ids, answer in zip(prompts, pair.answers, strict=True)]


SPACED = [
    "x",
    "x ->",
    "x =",
    "x:",
    'x "y"',
    'x "y."',
    "x 'y'",
    "the boys'",
    "„y“",
    "“y”",
    "(y)",
    "7",
]
UNSPACED = ['x "', 'x "y" "', 'x="', "it's '", "x “", "x «", "x (", "x [", "x `", "x\n", "是"]


@pytest.mark.parametrize("end", [*SPACED, *UNSPACED])
def test_an_answer_gets_a_space_where_a_new_word_would(llama, end):
    space = " " if end in SPACED else ""
    expected = [f"A is {end}{space}in", f"A of {end}{space}of"]
    assert continued(from_json(llama, pairs(end))) == expected


@pytest.mark.parametrize(
    ("end", "answers", "expected"),
    [
        ("x =", ("-3", 4), ["A is x = -3", "A of x = 4"]),
        ("x", (".", "'s"), ["A is x.", "A of x's"]),
        ("1732 to 17", ("40", "20"), ["A is 1732 to 1740", "A of 1732 to 1720"]),
        ("1 2 3", (" 4", " 5"), ["A is 1 2 3 4", "A of 1 2 3 5"]),
    ],
)
def test_numbers_and_punctuation_follow_as_they_are_written(llama, end, answers, expected):
    assert continued(from_json(llama, pairs(end, answers=answers))) == expected


def test_a_number_after_a_row_of_numbers_is_refused_since_it_may_be_either(llama):
    with pytest.raises(InputError, match=r"may be the next number.*answers_are_endings"):
        from_json(llama, pairs("1 2 3", answers=(4, 5)))


def test_each_answer_is_spaced_by_its_own_prompt(llama):
    plan = from_json(llama, pairs("x", "x ("), unequal_spans="last")
    assert continued(plan) == ["A is x in", "A of x (of"]


def test_spaces_that_are_dropped_around_a_twin_are_noted(llama):
    plan = planned(llama, pairs("x "), answers=None)
    assert "Spaces around the text were dropped in 16 rows." in plan.rows.notes
    assert continued(plan) == ["A is x in", "A of x of"]


@pytest.mark.parametrize("file", ["rows.json", "rows.csv"])
def test_lists_of_answers_are_read_after_renaming_and_beside_a_label(llama, file):
    rows = [
        {"clean": f"{name} is x", "corrupt": f"{name} of x", "label": 0.5 * at}
        | {"answers": [" in", "the", "the"], "wrong_answers": [" of"]}
        for at, name in enumerate(NAMES)
    ]
    Path("rows.json").write_text(json.dumps({"seq_labels": ["a", "b"], "prompts": rows}))
    rename = {"answers": "clean_answer", "wrong_answers": "corrupted_answer"}
    plan = planned(llama, rows, dataset=file, answers=None, rename=rename)
    assert continued(plan) == ["A is x in", "A is x the", "A of x of"]
    with pytest.raises(InputError, match="Only `trace` takes a list"):
        probe(file, llm=llama, answers="auto", rename=rename, progress=False)


def test_a_century_stays_in_the_prompt_though_one_year_would_merge_with_it():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens("1700")
    tokenizer.save_pretrained(tiny.save("llm", vocab_size=len(tokenizer)))
    pair = from_json("llm", pairs("1732 to 17", answers=(["33", "41"], ["00", "21"]))).pairs[0]
    assert tokenizer.decode(pair.ids).endswith(" to 17")
    assert list(map(tokenizer.decode, pair.answers)) == ["33", "41", "00", "21"]


def test_numbers_of_tokens_are_not_scored_as_texts(llama):
    rows = pd.DataFrame(pairs("x", answers=(4776, 267)))
    rename = {"correct_idx": "clean_answer", "incorrect_idx": "corrupted_answer"}
    rows.columns = ["clean", "corrupted", *rename]
    with pytest.raises(InputError, match=r'"correct_idx" seems to hold the numbers of tokens'):
        planned(llama, rows, answers=None, rename=rename)


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        (
            ("clean", "corrupted", "label"),
            {},
            "clean_answer and corrupted_answer.*clean, corrupted",
        ),
        (("clean_prefix", "patch_prefix", "y"), {}, "--data.rename.*has the columns: clean_prefix"),
        (("prompt", "subject", "answer"), {}, '--data.answers " {capital}"'),
        (("clean", "corrupted", "clean_answer"), {}, '"corrupted_answer", or .* --data.rename'),
        (("text", "other", "label"), {"answers": {"0": " in"}}, "not like labels"),
    ],
)
def test_a_refusal_names_the_columns_that_a_trace_needs_and_no_regression(columns, flags, message):
    rows = pd.DataFrame([(f"{n} is", f"{n} of", 3 * n) for n in range(30)], columns=columns)
    with pytest.raises(InputError, match=message) as refusal:
        trace(rows, llm="unused", **flags)
    assert "regression" not in str(refusal.value)


@pytest.mark.parametrize(
    ("answer", "fault"), [([["in"]], "holds a list"), (["\ud800"], "surrogate")]
)
def test_a_list_that_holds_no_texts_is_refused(answer, fault):
    with pytest.raises(InputError, match=f'"clean_answer" .*{fault}'):
        trace(pd.DataFrame(pairs("x", answers=(answer, "of"))), llm="unused")


@pytest.mark.parametrize(("end", "answer"), [("It is", "in"), ("1 2 3", "4")])
def test_an_answer_is_not_glued_to_the_assistants_open_turn(end, answer):
    def turns(question):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": end}]

    rows = pairs("x", answers=(answer, " of"))
    rows = [row | {side: turns(row[side]) for side in ("clean", "corrupted")} for row in rows]
    with pytest.raises(InputError, match="would be glued"):
        trace(pd.DataFrame(rows), llm="unused")


def test_without_probes_a_full_disk_is_still_refused_before_the_weights_load(llama, monkeypatch):
    monkeypatch.setattr("cd_lightning.store.coverage.disk_of", lambda _: (0, 0))
    monkeypatch.setattr("cd_lightning.llm.weights.loading.load_llm", None)
    facts = {"text": [f"{n} is" for n in range(600, 620)], "y": ["in", "of"] * 10}
    with pytest.raises(InputError, match="free"):
        trace(facts, answers=" {y}", llm=llama, progress=False)
