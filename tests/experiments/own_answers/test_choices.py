"""Multiple choice, against the plain pass's probabilities of the letters."""

import copy
import json
from pathlib import Path

import pytest
import torch

from cd_lightning import InputError, load, probe
from tests import tiny
from tests.plain_generation import cities
from tests.run_folders import table

TEMPLATE = "Where is {question}?\n{choices}\nAnswer:"
CHAT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:\n"
    "{% if thinks | default(true) %}<think>{% endif %}"
)


def rows(count=60):
    """Some have three options, and others four."""
    names = cities(count + 4)
    return [
        {"question": names[at], "options": names[at + 1 : at + 4 + at % 2], "answer": at % 3}
        for at in range(count)
    ]


def prompt_of(row):
    lines = map("{}. {}".format, "ABCD", row["options"])
    return TEMPLATE.format(question=row["question"], choices="\n".join(lines))


@torch.no_grad()
def plain_shares(model, prompt, letters):
    """The log of each letter's share of the letters' probability. A letter may be two tokens."""
    start = len(tiny.tokenizer()(prompt)["input_ids"])
    sums = []
    for letter in letters:
        ids = tiny.tokenizer()(prompt + letter)["input_ids"]
        log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        sums.append(sum(log_probs[at - 1, ids[at]] for at in range(start, len(ids))))
    return torch.stack(sums).log_softmax(0)


def saved(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


@pytest.fixture
def choose(llama):
    usual = {"llm": llama, "device": "cpu", "progress": False, "statistics": False, "root_dir": "."}
    usual |= {"template": TEMPLATE, "reference_column": "answer", "choices_column": "options"}
    return lambda rows, **options: probe(rows, **usual | options)


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_response_is_the_likeliest_letter_with_its_share_as_confidence(choose, is_chat):
    model = tiny.model()
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = "<bos>" + CHAT
    chat = {"chat_template": True, "chat_arguments": {"thinks": False}} if is_chat else {}
    result = choose(rows(), llm=model, tokenizer=tokenizer, **chat)
    for row, found in zip(rows(), table(result.folder / "responses.csv"), strict=True):
        prompt = f"user: {prompt_of(row)}\nassistant:\n" if is_chat else prompt_of(row)
        letters = ["" if is_chat else " ", *"ABCD"[: len(row["options"])]]
        share, best = plain_shares(model, prompt, [letters[0] + x for x in letters[1:]]).max(0)
        assert found["response"] == "ABCD"[best]
        assert found["label"] == ("right" if best == row["answer"] else "wrong")
        assert float(found["confidence"]) == pytest.approx(float(share), abs=1e-4)
    assert (result.responses.grader, result.responses.n_cut_off) == ("choices", 0)
    assert result.responses.chance == pytest.approx((1 / 3 + 1 / 4) / 2)


def test_a_model_that_would_reason_first_is_refused_with_the_flag_that_stops_it(choose):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = CHAT
    options = {"llm": tiny.model(), "tokenizer": tokenizer, "chat_template": True}
    with pytest.raises(InputError, match=r"begins to reason.*--data\.chat_arguments"):
        choose(rows(20), **options)
    with pytest.raises(InputError, match='chat template has no "thinking"'):
        choose(rows(20), **options, chat_arguments={"thinking": False})
    tokenizer.chat_template = CHAT + "Let me go through the options one by one, with care."
    with pytest.raises(InputError, match="begins to reason"):
        choose(rows(20), **options)
    with pytest.raises(InputError, match=r"needs --data\.chat_template true"):
        choose(rows(20), chat_arguments={"thinks": False})


@pytest.mark.parametrize(
    ("n_right", "words"),
    [
        (28, ", which is no better than chance (25%);"),
        (33, ", which is not significantly better than chance (25%);"),
        (35, ";"),  # Of 100 guesses, 35 or more are right in 1.6% of runs, and 33 in 4.5%.
    ],
)
def test_the_answer_begins_with_the_share_right_and_says_if_that_is_chance(choose, n_right, words):
    asked = [row | {"options": list("wxyz")} for row in rows(100)]
    model = tiny.model()
    for at, row in enumerate(asked):
        best = plain_shares(model, prompt_of(row), [" A", " B", " C", " D"]).argmax()
        row["answer"] = (int(best) + (at >= n_right)) % 4
    sentence = choose(asked, statistics=True).verdict.sentence
    assert sentence.startswith(f"{n_right}% of the model's 100 responses are right{words}")
    assert sentence.count(". ") == 2


@pytest.mark.parametrize("span", ["prompt", "response"])
def test_the_run_s_file_test_and_predict_ask_as_the_run_did(choose, command, span):
    in_choices = [{"choices": row.pop("options")} | row for row in rows(90)]
    options = {"choices_column": "choices", "span": span, "folds": None}
    run = choose(saved("rows.jsonl", in_choices[:60]), **options)
    again = choose(run.folder / "responses.csv", **options, label_column="none")
    assert (again.auc, again.responses.generated) == (run.auc, 0)
    assert table(again.folder / "responses.csv") == table(run.folder / "responses.csv")
    by_hand = choose(run.folder / "responses.csv", **options).responses
    assert (by_hand.grader, by_hand.chance) == ("column", run.responses.chance)
    assert load(command("test", "--ckpt_path", run.folder)).auc == run.auc
    other = ("--ckpt_path", run.folder, "--data.dataset", saved("other.jsonl", in_choices[60:]))
    tested = command("test", *other)
    command("predict", *other, "--output", "new.csv")
    logits = [float(row[f"layer_{run.predict_layer}"]) for row in table(tested / "test_scores.csv")]
    expected = torch.tensor(logits).sigmoid().tolist()
    assert [float(row["probability"]) for row in table("new.csv")] == pytest.approx(
        expected, abs=1e-4
    )
