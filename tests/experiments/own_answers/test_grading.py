"""When a response counts as right, and how references are read."""

import json

import numpy as np
import pandas as pd
import pytest

from cd_lightning import InputError
from cd_lightning.data.loading import load_rows
from cd_lightning.data.readers import memory
from cd_lightning.experiments.own_answers.grading import Grader
from cd_lightning.runs.settings import data_settings

RIGHT = [
    ("It is PARIS, of course.", "Paris"),
    ("France's capital", "france"),
    ("the U.S.A.", "USA"),
    ("USA", "U.S.A."),
    ("Jean Paul Sartre", "Jean-Paul Sartre"),
    ("Netherlands", "the Netherlands"),
    ("a tale of two cities", "A Tale of Two Cities"),
    ("STRASSE", "Straße"),
    ("Sa\u0303o Paulo", "São Paulo"),
    ("It is 12.", "12"),
    ("12.0", "12"),
    ("12.5", "12,5"),
    ("$1,200", "1200"),
    ("about .50", "0.5"),
    ("−5 degrees", "-5"),
    ("from 1990-1995", "1995"),
    ("on 12/05/1990", "1990"),
    ("(B) Paris", "B"),
    ("C++.", "c++"),
    ("首都是北京。", "北京"),
    ("答案是12个", "12"),
    ("\uff11\uff12", "12"),
    ("東京タワーです", "東京"),
    ("เมืองหลวงคือกรุงเทพครับ", "กรุงเทพ"),
    ("서울입니다", "서울"),
    ("यह दिल्ली है", "दिल्ली"),
    ("3 < 4", "<"),
    ("<think>Rome?</think> Paris", "Paris"),
]
WRONG = [
    ("120", "12"),
    ("12.5", "12"),
    ("12.5", "5"),
    ("12,000", "12"),
    ("12,5", "12"),
    ("1/2", "2"),
    ("1-2", "12"),
    ("-12", "12"),
    ("12", "-12"),
    ("-$12", "12"),
    ("100", "1"),
    ("答案是120个", "12"),
    ("Nigeria", "Niger"),
    ("no table", "notable"),
    ("York, New", "New York"),
    ("a dog", "A"),
    ("I'd say", "d"),
    ("the U.S.A.", "A"),
    ("C#", "C"),
    ("दिल्ली", "दिल"),
    ("", "Paris"),
    ("Paris", "?"),
    ("<think>Paris?</think> Rome", "Paris"),
    ("<think>Paris, or", "Paris"),
]


def test_a_response_is_right_if_a_reference_occurs_in_it_as_whole_words():
    is_right = Grader([]).is_right
    assert [pair for pair in RIGHT if not is_right(pair[0], ["Atlantis", pair[1]])] == []
    assert [pair for pair in WRONG if is_right(pair[0], ["Atlantis", pair[1]])] == []


def test_of_a_few_options_the_first_that_is_named_counts():
    options = Grader([["yes"], ["no"], ["no idea"]] * 4)
    assert options.is_right("No, not yes.", ["no"])
    assert not options.is_right("No, not yes.", ["yes"])
    assert not options.is_right("No idea.", ["no"])
    assert options.is_right("No idea.", ["no idea"])
    open_questions = Grader([["yes"], ["no"], *([f"city {at}"] for at in range(20))] * 4)
    assert open_questions.is_right("No, not yes.", ["yes"])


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


@pytest.mark.parametrize(
    ("options", "response", "right"),
    [
        (("true", "false"), "Yes, it is.", "true"),
        (("True", "False"), "No, and yes", "False"),
        (("true", "false"), "No doubt true", "true"),
        (("yes", "no"), "False.", "no"),
        (("yes", "no"), "It is not true, so no", "no"),
        (("true", "false"), "Maybe", None),
        (("true", "false", "unknown"), "No idea", None),
    ],
)
def test_yes_and_no_answer_for_true_and_false(options, response, right):
    grader = Grader([[each] for each in options] * 5)
    for each in options:
        assert grader.is_right(response, [each]) == (each == right)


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
