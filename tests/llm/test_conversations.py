"""Tool calls, and conversations that are longer than the context."""

import json
from pathlib import Path

import pandas as pd
import pytest
import transformers

from tests import tiny
from tests.run_folders import plan_of

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}</end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("chatty"), max_position_embeddings=400)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def prompt(plan, row=0):
    return tiny.tokenizer().decode(plan.prompts[row]).removeprefix("<bos>")


def written(rows, name="a.jsonl"):
    rows = [row | {"label": at % 2} for at, row in enumerate(rows)]
    if name.endswith("parquet"):
        pd.DataFrame(rows).to_parquet(name)
    else:
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def openai_call(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("a.jsonl", openai_call),
        ("a.parquet", openai_call),
        ("a.jsonl", lambda arguments: openai_call(json.dumps(arguments))),
        (
            "a.jsonl",
            lambda a: {
                "from": "function_call",
                "value": json.dumps({"name": "add", "arguments": a}),
            },
        ),
    ],
)
def test_a_tool_calls_arguments_reach_the_template_as_an_object(name, call, chatty):
    rows = [
        {
            "messages": [{"role": "user", "content": f"Add {n}"}, call({"ab"[n % 2]: 3})],
            "tools": json.dumps([{"name": "add"}]),
        }
        for n in range(10)
    ]
    assert prompt(plan_of(llm=chatty, dataset=written(rows, name))) == (
        'Tools: [{"name": "add"}]\n<user>Add 0</end><assistant>add({"a": 3})</end>'
    )


def test_a_long_conversation_loses_its_oldest_turns_and_keeps_its_system_prompt(chatty):
    def chat(turns, last):
        roles = ["user", "assistant"]
        said = [{"role": roles[n % 2], "content": f"turn {n}"} for n in range(turns)]
        return [{"role": "system", "content": "Hi"}, *said, {"role": "user", "content": last}]

    rows = [{"messages": chat(2 if n else 300, f"last {n}"), "topic": "last"} for n in range(10)]
    plan = plan_of(llm=chatty, dataset=written(rows), span="topic")
    assert prompt(plan).startswith("<system>Hi</end><user>turn 2")
    assert prompt(plan).endswith("<assistant>turn 299</end><user>last 0</end><assistant>")
    assert plan.n_truncated == 1
    assert 350 < len(plan.prompts[0]) <= 400
    ids, start, stop = plan.keys[0]
    assert tiny.tokenizer().decode(ids[start:stop]) == "last"
