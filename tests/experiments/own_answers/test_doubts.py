"""Runs that stop since their grades would mislead, and grades that a stored run keeps."""

import json
import re
from functools import cache

import pytest
import torch

from cd_lightning import InputError, load, probe
from cd_lightning.experiments.own_answers import labels
from cd_lightning.experiments.own_answers.grading import Grader
from tests import tiny
from tests.plain_generation import cities, write_rows
from tests.run_folders import table

TEMPLATE = "Q: {question} A:"
ROWS = 24
# By a row's number modulo 3, what the model says. The reference is 7.
RESPONSES = {
    "lines": [" 7", " 3 + 1 = 4\n4 + 3 = 7\nQ: 9", " 9"],  # Right, right, wrong.
    "long": [" 7", " " + "z" * 34 + " 7", " 9"],  # Right, right, wrong.
    "dates": [" 7", " 7 and then 9", " 9"],  # Right, unclear, wrong.
}


def rows_of(name):
    asked = [f"{name} {'abc'[at % 3]} {city}" for at, city in enumerate(cities(ROWS))]
    return [{"question": question, "answer": 7} for question in asked]


@cache
def parrot():
    """A tiny model that is trained until it gives those responses."""
    encode = tiny.tokenizer().encode
    pairs = [
        (encode(TEMPLATE.format(**row)), [*encode(said[at % 3], add_special_tokens=False), 0])
        for name, said in RESPONSES.items()
        for at, row in enumerate(rows_of(name))
    ]
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(prompt + said) for prompt, said in pairs], True)
    targets = pad([torch.tensor([-100] * len(prompt) + said) for prompt, said in pairs], True, -100)
    model = tiny.model(num_hidden_layers=2, initializer_range=0.02)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(1000):
        output = model(ids, labels=targets)
        if ((output.logits[:, :-1].argmax(-1) == targets[:, 1:]) | (targets[:, 1:] < 0)).all():
            return model
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()
    raise AssertionError("the responses were not learnt")


@pytest.fixture
def ask():
    parrot().save_pretrained("llm")
    tiny.tokenizer().save_pretrained("llm")
    usual = {"llm": "llm", "device": "cpu", "progress": False, "statistics": False, "root_dir": "."}
    usual |= {"template": TEMPLATE, "reference_column": "answer"}
    return lambda rows, **options: probe(write_rows("rows.csv", rows), **usual | options)


def grades(result):
    return [row["label"] for row in table(result.folder / "responses.csv")]


def test_work_that_goes_on_after_the_first_line_needs_a_stop(ask, command):
    with pytest.raises(InputError, match="8 of 16 wrong ones come out right") as refusal:
        ask(rows_of("lines"))
    advised = re.search(r"--data\.stop '(\[.*?\])'", str(refusal.value))[1]
    assert json.loads(advised) == ["\n\n", "\nQ:"]
    first_line = ask(rows_of("lines"), stop=r"\n")
    assert grades(first_line) == ["right", "wrong", "wrong"] * 8
    assert first_line.responses.generated == 0
    flags = ("--data.llm=llm", "--data.dataset=rows.csv", f"--data.template={TEMPLATE}")
    for stop in (advised, "Q:"):
        folder = command("fit", *flags, "--data.reference_column=answer", "--data.stop", stop)
        assert grades(load(folder)) == ["right", "right", "wrong"] * 8


def test_the_default_limit_may_not_cut_off_many_answers_but_a_typed_one_may(ask):
    with pytest.raises(InputError, match=r"^8 of 24 responses were cut off.*max_new_tokens"):
        ask(rows_of("long"))
    assert grades(ask(rows_of("long"), max_new_tokens=32)) == ["right", "wrong", "wrong"] * 8
    assert grades(ask(rows_of("long"), max_new_tokens=50)) == ["right", "right", "wrong"] * 8


def test_a_plain_fault_stops_the_run_after_its_first_rows(ask, monkeypatch):
    monkeypatch.setattr(labels, "FIRST_LOOK", 10)
    with pytest.raises(InputError, match=r"^\d of 10 responses were cut off"):
        ask(rows_of("long"))
    assert ask(rows_of("long"), max_new_tokens=32).responses.generated == 14
    asked = []
    result = ask(rows_of("dates"), grade=lambda said, _: asked.append(said) or said == "7")
    assert (len(asked), result.responses.generated, result.responses.n_right) == (24, 24, 8)


def test_a_few_unclear_responses_are_listed_and_left_out_and_many_stop_the_run(ask, command):
    with pytest.raises(InputError, match=r'^8 of 24 responses are unclear to the grader "math"'):
        ask(rows_of("dates"))
    few = [row for at, row in enumerate(rows_of("dates")) if at % 3 != 1 or at < 9]
    result = ask(few)
    assert grades(result) == ["right", "unclear", "wrong"] * 3 + ["right", "wrong"] * 5
    assert (result.responses.n_rows, result.responses.n_unclear) == (16, 3)
    assert [(each.reason, each.count) for each in result.data.left_out] == [
        ("whose response is unclear", 3)
    ]
    assert "We left out 3 rows with an unclear response." in result.methods
    given_back = table(result.folder / "responses.csv")
    flags = {"llm": "llm", "template": TEMPLATE, "progress": False, "statistics": False}
    for reference in ("answer", None):
        again = probe(given_back, **flags, reference_column=reference)
        assert (again.classes, again.data.class_counts) == (["wrong", "right"], [8, 8])


def test_a_stored_run_keeps_its_grades_when_the_grader_changes(ask, command, monkeypatch):
    run = ask(rows_of("long"), max_new_tokens=50)
    with monkeypatch.context() as later:
        later.setattr(Grader, "is_right", lambda _, said, *__: said != "7")
        tested = load(command("test", "--ckpt_path", run.folder))
    assert (tested.auc, grades(tested)) == (run.auc, grades(run))
    with pytest.raises(SystemExit, match="no longer gives the run's rows"):
        command("test", "--ckpt_path", run.folder, "--data.max_new_tokens", 32)
