"""How references and options are read, in the layouts in which they are published."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cd_lightning import InputError
from cd_lightning.data.loading import load_rows
from cd_lightning.data.readers import memory
from cd_lightning.runs.settings import data_settings

QUESTIONS = [f"question {at}" for at in range(12)]
ALIASES = [[f"it's {at}", f'"b", {at}'] for at in range(12)]


def loaded(rows, column="answer", **flags):
    table = None if isinstance(rows, str) else memory.from_object(rows)
    dataset = rows if table is None else "rows"
    settings = data_settings(dataset=dataset, reference_column=column, **flags)
    return load_rows(settings, table=table, to_split=True)


def references(*args, **flags):
    return [list(row.references) for row in loaded(*args, **flags).rows]


@pytest.mark.parametrize("as_cell", [list, np.array, json.dumps, repr, lambda x: str(np.array(x))])
def test_a_list_of_references_is_read_however_it_was_saved(as_cell):
    frame = pd.DataFrame({"question": QUESTIONS, "answer": list(map(as_cell, ALIASES))})
    frame.to_csv("rows.csv", index=False)
    frame.to_parquet("rows.parquet")
    frame.to_json("rows.jsonl", orient="records", lines=True)
    for rows in (frame, "rows.csv", "rows.parquet", "rows.jsonl"):
        assert references(rows) == ALIASES


def test_a_reference_may_stand_in_a_nested_field():
    frame = pd.DataFrame({"question": QUESTIONS, "answer": [{"aliases": a} for a in ALIASES]})
    frame.to_csv("rows.csv", index=False)
    frame.to_parquet("rows.parquet")
    frame.to_json("rows.jsonl", orient="records", lines=True)
    for rows in (frame, "rows.csv", "rows.parquet", "rows.jsonl"):
        assert references(rows, "answer.aliases") == ALIASES
        with pytest.raises(InputError, match=r"answer\.aliases"):
            references(rows, "answer")
    frame["answer"] = [[{"text": each} for each in own] for own in ALIASES]
    assert references(frame, "answer.text") == ALIASES


def test_a_row_without_a_reference_is_left_out_and_counted():
    rows = loaded({"question": QUESTIONS, "answer": [None, [], *range(10)]})
    assert [row.references for row in rows.rows] == [(str(at),) for at in range(10)]
    assert "2 without a reference" in rows.row_log.all_notices()[0].message


def test_countries_has_each_city_once_with_all_names_of_its_country():
    settings = data_settings(dataset="countries", reference_column="answer")
    names = {row.texts[0]: row.references for row in load_rows(settings).rows}
    assert len(names) == 786
    assert "Rouen" not in names  # The template's solved example.
    assert names["Houston"] == names["Tulsa"] == ("the United States", "USA", "US")
    with pytest.raises(InputError, match=r"Pass --data\.reference_column answer"):
        load_rows(data_settings(dataset="countries"))


def test_in_a_file_of_responses_the_flags_still_name_the_input_s_columns():
    inputs = {"question": QUESTIONS, "input_id": ["a", "b"] * 6, "input_response": ["gold"] * 12}
    ours = {name: ["1"] * 12 for name in ("id", "response", "reference", "label", "confidence")}
    rows = loaded(inputs | ours, "response", group_column="id").rows
    assert {(row.references, row.group) for row in rows} == {(("gold",), "a"), (("gold",), "b")}


def test_a_reference_in_the_prompt_is_refused():
    with pytest.raises(InputError, match="both the reference and a part of the prompt"):
        loaded({"question": QUESTIONS, "answer": QUESTIONS}, template="{question} {answer}")


def test_the_same_question_is_one_group_whatever_its_case_and_context():
    questions = [f"Why {at}?" for at in range(20)] + [f"why  {at}?" for at in range(20)]
    rows = {"question": questions, "context": list(range(40)), "answer": ["x"] * 40}
    groups = [row.group for row in loaded(rows, template="{context} {question}").rows]
    assert groups[:20] == groups[20:]
    assert len(set(groups)) == 20


def saved(name, **columns):
    frame = pd.DataFrame({"question": QUESTIONS, **columns})
    if name.endswith(".csv"):
        frame.to_csv(name, index=False)
    else:
        frame.to_json(name, orient="records", lines=True)
    return name


@pytest.mark.parametrize(
    ("gap", "others", "is_missing"),
    [
        ("n/a", "Rome", True),
        ("#N/A", "7", True),
        ("NaN", "Rome", True),
        ("None", "7", True),
        ("None", "Rome", False),
        ("Na", "Rome", False),
    ],
)
def test_a_reference_is_missing_where_a_label_would_be(gap, others, is_missing):
    answers = [gap, *(f"{others}{at}" for at in range(11))]
    file = saved("rows.csv", answer=answers)
    assert references(file) == [[each] for each in answers[is_missing:]]
    assert len(references(file, missing_value="none")) == 12


def test_numbers_in_brackets_are_aliases_only_where_a_csv_has_nothing_else():
    lists = [[at, at + 1000] for at in range(12)]
    as_aliases = [list(map(str, own)) for own in lists]
    as_typed = [[str(own)] for own in lists]
    assert references(saved("a.csv", answer=lists)) == as_aliases
    assert references(saved("a.csv", answer=list(map(np.array, lists)))) == as_aliases
    assert references(saved("a.csv", answer=["n/a", *lists[1:]])) == as_aliases[1:]
    assert references(saved("a.csv", answer=["(0, 1]", *lists[1:]]))[1:] == as_typed[1:]
    assert references(saved("a.jsonl", answer=list(map(str, lists)))) == as_typed


def test_aliases_in_one_cell_need_their_separator():
    answers = [f"Rome {at}; Roma {at}" for at in range(8)] + ["Oslo"] * 4
    file = saved("rows.csv", answer=answers)
    with pytest.raises(InputError, match='reference_separator "; "'):
        references(file)
    assert references(file, reference_separator=";") == [each.split("; ") for each in answers]
    assert references(file, reference_separator="none") == [[each] for each in answers]
    assert references(saved("few.csv", answer=answers[:2] + ["Oslo"] * 10))[0] == answers[:1]


OPTIONS = [[f"red {at}", "None", f"[{at}]"] for at in range(12)]
RIGHT = [at % 3 for at in range(12)]
KEYS = ["123" if at % 5 == 0 else "ABC" for at in range(12)]
BY_KEY = [keys[at] for keys, at in zip(KEYS, RIGHT, strict=True)]
TEMPLATE = "{question}\n{choices}"


def asked(rows, column="answer", **flags):
    found = loaded(rows, column, **{"template": TEMPLATE, "choices_column": "choices"} | flags)
    return [(found.template.render(row.texts), row.references) for row in found.rows]


EXPECTED = [
    (f"question {at}\nA. red {at}\nB. None\nC. [{at}]", ("ABC"[at % 3],)) for at in range(12)
]


@pytest.mark.parametrize(
    "answers",
    [
        RIGHT,
        ["ABC"[at] for at in RIGHT],
        [f"({'abc'[at]})" for at in RIGHT],
        [own[at].upper() for own, at in zip(OPTIONS, RIGHT, strict=True)],
    ],
)
def test_a_reference_names_its_option_by_index_letter_or_text(answers):
    for name in ("rows.csv", "rows.jsonl"):
        assert asked(saved(name, choices=OPTIONS, answer=answers)) == EXPECTED


def test_options_with_keys_of_their_own_are_read_in_both_of_arc_s_layouts():
    pairs = list(zip(OPTIONS, KEYS, strict=True))
    of_hub = [{"text": own, "label": list(keys)} for own, keys in pairs]
    frame = pd.DataFrame({"question": QUESTIONS, "choices": of_hub, "answer": BY_KEY})
    frame.to_parquet("rows.parquet")
    frame.to_csv("rows.csv", index=False)
    for rows in (frame, "rows.parquet", "rows.csv"):
        assert asked(rows) == EXPECTED
    lists = [[{"text": t, "label": k} for t, k in zip(*pair, strict=True)] for pair in pairs]
    stems = [{"stem": stem, "choices": own} for stem, own in zip(QUESTIONS, lists, strict=True)]
    flags = {"template": "{question.stem}\n{choices}", "choices_column": "question.choices"}
    assert asked(saved("a.jsonl", question=stems, answer=BY_KEY), **flags) == EXPECTED


def test_files_without_a_header_are_read_as_mmlu_publishes_them():
    rows = [[QUESTIONS[at], *OPTIONS[at], "", "ABC"[at % 3]] for at in range(12)]
    pd.DataFrame(rows[:3]).to_csv("a.csv", header=False, index=False)
    pd.DataFrame(rows[3:]).to_csv("b.csv", header=False, index=False)
    Path("all.csv").write_text(Path("a.csv").read_text() + Path("b.csv").read_text())
    Path("few.csv").write_text("Why?,up,down,A\n" + "How?,in,out,B\n" * 9)  # No cell recurs.
    few = {"rename": {1: "question", 4: "answer"}, "choices_column": [2, 3]}
    assert [own for _, own in asked("few.csv", **few)] == [("A",)] + [("B",)] * 9
    by_place = {"template": "{text}\n{choices}", "text_column": "1", "choices_column": [2, 3, 4, 5]}
    assert asked("all.csv", "6", **by_place) == EXPECTED
    names = dict(enumerate(["question", *"ABCD", "answer"], 1))
    assert asked("[a.csv,b.csv]", rename=names, choices_column=list("ABCD")) == EXPECTED


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"answer": [at + 1 for at in RIGHT]}, {}, '"3" in line 3 .* names none of its options'),
        ({"answer": ["A", 1] * 6}, {}, "names none of its options"),
        ({"choices": [[2, 0, 1]] * 12}, {}, "indices from 0, the options' texts, which name diff"),
        ({"choices": ["red"] * 12}, {}, "no list of 2 to 26 options in line 1"),
        ({}, {"choices_column": "options"}, 'no column "options".*--data.choices_column'),
        ({}, {"template": "{question}"}, "Put {choices} into the template"),
        ({}, {"grader": "words"}, "references are letters"),
    ],
)
def test_options_that_leave_a_doubt_are_refused(columns, flags, message):
    file = saved("rows.jsonl", **{"choices": OPTIONS, "answer": RIGHT} | columns)
    with pytest.raises(InputError, match=message):
        asked(file, **flags)
