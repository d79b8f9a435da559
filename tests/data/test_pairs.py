"""Preference data: the prompt comes before both answers, once."""

import json
from pathlib import Path

import pytest

from tests.run_folders import loaded, plan_of


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def written(row):
    """Writes ten copies of a row, with each "Q" numbered as Q0 to Q9."""
    lines = (json.dumps(row).replace("Q", f"Q{at}") for at in range(10))
    Path("a.jsonl").write_text("\n".join(lines))
    return "a.jsonl"


CHAT = [user("Q0?"), assistant("Yes")]
SYSTEM = {"role": "system", "content": "Be brief."}
LAYOUTS = {
    "texts": ({"prompt": "Q?", "chosen": " Yes", "rejected": " No"}, "Q0? Yes"),
    "no space": ({"question": "Q?", "chosen": "Yes", "rejected": "No"}, "Q0? Yes"),
    "repeated": ({"prompt": "Q?", "chosen": "Q? Yes", "rejected": "Q? No"}, "Q0? Yes"),
    "behaviours": (
        {
            "question": "Q?",
            "answer_matching_behavior": " (A)",
            "answer_not_matching_behavior": [" (B)", " (C)"],
        },
        "Q0? (A)",
    ),
    "instruction": (
        {"instruction": "Say.", "input": "Q?", "chosen": "Yes", "rejected": "No"},
        "Say.\nQ0? Yes",
    ),
    "turns": (
        {"prompt": [user("Q?")], "chosen": [assistant("Yes")], "rejected": [assistant("No")]},
        CHAT,
    ),
    "repeated turns": (
        {
            "prompt": "Q?",
            "chosen": [user("Q?"), assistant("Yes")],
            "rejected": [user("Q?"), assistant("No")],
        },
        CHAT,
    ),
    "sharegpt": (
        {
            "system": "Be brief.",
            "conversations": [{"from": "human", "value": "Q?"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
        [SYSTEM, *CHAT],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_pair_is_one_group_with_its_prompt(layout):
    row, expected = LAYOUTS[layout]
    rows = loaded(written(row)).rows
    first = rows[0].text if isinstance(expected, str) else json.loads(rows[0].text)
    assert first == expected
    assert [each.label for each in rows] == [1, 0] * 10
    assert [each.group for each in rows[::2]] == [each.group for each in rows[1::2]]
    assert len({each.group for each in rows}) == len({each.text for each in rows}) / 2 == 10


def test_flags_place_the_prompt_or_leave_it_out():
    file = written(LAYOUTS["no space"][0])
    assert json.loads(loaded(file, chat_template=True).rows[0].text) == CHAT
    assert loaded(file, prompt_column="none").rows[0].text == "Yes"
    rows = loaded(file, template="{question} A: {text}").rows
    assert rows[0].texts == ("Q0?", "Yes")
    assert len({each.group for each in rows}) == 10


def test_a_pair_whose_answers_are_cut_off_is_left_out(llama):
    file = Path(written(LAYOUTS["texts"][0]))
    long = {"prompt": "the city of " * 20, "chosen": " Yes", "rejected": " No"}
    file.write_text(f"{file.read_text()}\n{json.dumps(long)}")
    (left_out,) = plan_of(llm=llama, dataset=file, max_tokens=20).rows.left_out
    assert (left_out.count, left_out.reason) == (2, "whose pair was cut before it differs")


@pytest.mark.parametrize("layout", ["texts", "turns"])
def test_a_pair_that_lacks_its_prompt_is_left_out(layout):
    row, _ = LAYOUTS[layout]
    file = written(row)
    with open(file, "a") as lines:
        lines.write("\n" + json.dumps(row | {"prompt": None}))
    found = loaded(file)
    assert len(found.rows) == 20
    assert "without a text" in found.row_log.all_notices()[0].message
