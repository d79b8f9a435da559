"""Runs whose labels are the grades of the LLM's own responses."""

import copy
import json
import math
import re
import statistics
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

import cd_lightning
from cd_lightning import InputError, load, probe
from cd_lightning.cli import main
from cd_lightning.experiments.own_answers.grading import Grader
from cd_lightning.llm.generation import generator
from cd_lightning.store import responses
from tests import processes, tiny
from tests.oracles import states_of_equal_lengths
from tests.plain_generation import (
    FLAGS,
    NEVER_SAID,
    NEW_TOKENS,
    OPTIONS,
    TEMPLATE,
    cities,
    columns,
    either_way,
    greedy,
    questions,
    write_rows,
)
from tests.run_folders import table

QUICK = ("--model.statistics", "false")


@pytest.fixture
def ask(fit):
    """Fits on the tiny model's questions, or on other rows."""

    def run(*flags, rows=None):
        write_rows("questions.csv", rows or questions())
        return fit("--data.dataset", "questions.csv", *FLAGS, *flags)

    return run


@pytest.fixture
def quick_probe(llama):
    usual = {"llm": llama, "device": "cpu", "progress": False, "statistics": False, **OPTIONS}
    return lambda rows, **options: probe(rows, **usual | options)


def test_one_command_answers_grades_and_compares_with_the_confidence(ask, capsys, on_load):
    loads = []
    on_load(loads.append)
    folder = ask("--data.folds=none")
    result = load(folder)
    rows = table(folder / "responses.csv")
    assert len(loads) == 1
    assert list(rows[0]) == [
        *("id", "question", "answer", "response", "reference", "label", "confidence"),
        *("group", "split"),
    ]
    assert [row["response"].lstrip("'") for row in rows] == [
        row["said"].lstrip("'") for row in questions()
    ]
    assert [row["label"] for row in rows] == ["right", "wrong"] * 30
    expected = [row["confidence"] for row in questions()]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(expected, abs=1e-4)
    tested = [at for at, row in enumerate(rows) if row["split"] == "test"]
    assert tested == [int(row["id"]) for row in table(folder / "test_scores.csv")]
    auc = either_way([at % 2 == 0 for at in tested], [expected[at] for at in tested])
    assert result.baselines.confidence == pytest.approx(auc)
    assert (result.metric, result.classes) == ("auc", ["wrong", "right"])
    assert f"the model's own confidence (AUC {auc:.2f})" in result.verdict.sentence
    assert (result.responses.n_right, result.responses.n_cut_off) == (30, 60)
    assert "responses_cut_off" in [each.code for each in result.warnings]
    assert result.verdict.sentence.startswith(
        "50% of the model's 60 responses contain the reference answer;"
    )
    assert "the response contains a reference" in result.methods
    printed = capsys.readouterr().out
    assert "30 of 60 are right (50%). 60 were cut off, and 0 are empty." in printed
    assert re.search(r'answered ".*": wrong \(reference: "qqq', printed)


def test_after_folds_the_sides_of_the_responses_still_serve_as_a_split(ask, fit):
    file = ask(*QUICK) / "responses.csv"
    first_fold = [at for at, row in enumerate(table(file)) if row["fold"] == "0"]
    again = fit("--data.dataset", file, *FLAGS, *QUICK, "--data.split_column=split")
    assert [int(row["id"]) for row in table(again / "test_scores.csv")] == first_fold


def test_either_span_reads_the_plain_states_and_only_the_first_run_generates(quick_probe):
    rows = questions()
    model = tiny.model()
    first = quick_probe(columns(rows), folds=None)
    second = quick_probe(
        columns(rows), folds=None, span="response", site="residual", positive_label="wrong"
    )
    assert (first.responses.generated, second.responses.generated) == (60, 0)
    assert second.classes == ["right", "wrong"]
    assert second.baselines.confidence > 0
    for result, site, more in ((first, "mlp_input", 0), (second, "residual", NEW_TOKENS)):
        for line in result.files["test_scores.csv"].decode().splitlines()[1:]:
            row, _, _, *logits = map(float, line.split(","))
            ids = rows[int(row)]["ids"] + rows[int(row)]["tokens"][:more]
            (states,) = states_of_equal_lengths(model, [ids], site)
            expected = (result.weight[:, 0] * states).sum(-1) + result.bias[:, 0]
            assert logits == pytest.approx(expected.tolist(), abs=1e-2)


def test_the_confidence_s_auc_is_the_same_whichever_label_is_positive(quick_probe):
    aucs = [
        quick_probe(columns(questions()), folds=2, positive_label=label).baselines.confidence
        for label in ("right", "wrong")
    ]
    expected = either_way([1, 0] * 30, [row["confidence"] for row in questions()])
    assert aucs == pytest.approx([expected] * 2)


def test_the_reference_alone_learns_easy_answers_unless_they_are_the_groups(quick_probe):
    rows = {"question": cities(60), "answer": [f"answer{at % 20}" for at in range(60)]}

    def is_easy(response, reference):
        return int(reference.removeprefix("answer")) % 2 == 0

    assert quick_probe(rows, grade=is_easy, folds=5).baselines.reference > 0.95
    assert quick_probe(rows, grade=is_easy, folds=5, groups="answer").baselines.reference == 0.5


def test_a_grader_gets_lists_as_lists_and_test_keeps_its_grades(quick_probe, command):
    rows = [{"question": city, "answer": [city, "x"]} for city in cities(40)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = quick_probe("rows.jsonl", grade=lambda _, names: len(names[0]) > 6, root_dir=".")
    assert result.responses.n_right == sum(len(city) > 6 for city in cities(40))
    assert load(command("test", "--ckpt_path", result.folder)).auc == result.auc
    with pytest.raises(InputError, match=r"grade gave 0\.3 for line 1"):
        quick_probe("rows.jsonl", grade=lambda *_: 0.3)


def test_a_chat_is_answered_in_its_template_up_to_the_end_of_the_turn(quick_probe):
    model = tiny.model()
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<bos>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    with torch.no_grad():  # The end of a turn becomes likely, and is in no config.
        model.lm_head.weight[1] *= 4
    chats = [[{"role": "user", "content": city}] for city in cities(24)]
    said = []

    def note(response, _):
        said.append(response)
        return len(said) % 2

    rows = {"messages": chats, "answer": ["x"] * 24}
    result = quick_probe(rows, llm=model, tokenizer=tokenizer, template=None, grade=note)
    expected = []
    for chat in chats:
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        tokens, _ = greedy(model, ids, NEW_TOKENS, end_tokens=(0, 1))
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True).strip())
    assert said == expected
    assert 0 < result.responses.n_cut_off < 24


def test_a_response_that_never_leaves_its_reasoning_is_wrong_though_it_names_the_reference(llama):
    template = "<think>{question}"
    said = []
    options = OPTIONS | {"llm": llama, "template": template, "progress": False, "device": "cpu"}
    with pytest.raises(InputError, match="0 of 20"):
        probe(columns(questions()[:20]), grade=lambda text, _: bool(said.append(text)), **options)
    with pytest.raises(InputError, match=r"^0 of"):
        probe(columns(questions()[:20]) | {"answer": said}, **options)


def test_a_space_at_the_template_s_end_changes_no_response(quick_probe):
    quick_probe(columns(questions()))
    assert quick_probe(columns(questions()), template=f"{TEMPLATE} ").responses.generated == 0


def test_a_question_that_does_not_fit_is_left_out_and_counted(quick_probe):
    asked = [city * (20 if at % 3 else 1) for at, city in enumerate(cities(60))]
    rows = {"question": asked, "answer": ["a", "b"] * 30}
    objects = {"llm": tiny.model("gpt2", n_positions=32), "tokenizer": tiny.tokenizer()}
    result = quick_probe(rows, **objects, grade=lambda _, name: name == "a")
    (left_out,) = result.data.left_out
    assert (result.responses.n_rows, result.n_truncated, left_out.count) == (20, 0, 40)
    assert "too long" in left_out.reason
    assert "truncated" not in [each.code for each in result.warnings]
    for template in (TEMPLATE, "{question}"):
        with pytest.raises(InputError, match=r"^--data\.max_new_tokens is 30, but"):
            quick_probe(rows, **objects, template=template, max_new_tokens=30)


def test_a_run_with_nearly_all_wrong_stops_and_saves_the_responses(ask):
    rows = [row | {"answer": NEVER_SAID} for row in questions()]
    with pytest.raises(SystemExit, match=r"0 of 60 responses are right.*max_new_tokens") as stop:
        ask(rows=rows)
    path = re.search(r"are in (.*)\.$", str(stop.value))[1]
    assert [row["label"] for row in table(path)] == ["wrong"] * 60
    assert re.search(
        rf'In \w+ \d the LLM answered ".+": wrong \(reference: "{NEVER_SAID}"', str(stop.value)
    )


def test_regraded_responses_can_be_given_back_and_their_text_stays_text(ask, fit):
    rows = [*questions(), {"question": "=1+1", "answer": "@x"}]
    written = table(ask(*QUICK, rows=rows) / "responses.csv")
    assert (written[-1]["question"], written[-1]["reference"]) == ("'=1+1", "'@x")
    for row in written[:10]:
        row["label"] = "right"
    write_rows("regraded.csv", written, list(written[0]))
    given_back = ("--data.dataset", "regraded.csv", "--data.split_column", "split", *QUICK)
    folder = fit(*given_back, *FLAGS)
    again = load(folder)
    assert (again.data.class_counts, again.responses.generated) == ([26, 35], 0)
    assert table(folder / "responses.csv")[-1] == written[-1]
    plain = load(fit(*given_back, *FLAGS[:2], "--data.baseline_column", "confidence"))
    assert (plain.classes, plain.auc, plain.extraction.computed) == (again.classes, again.auc, 0)
    assert load(fit(*given_back, *FLAGS, "--data.label_column", "none")).responses.n_right == 30
    with pytest.raises(SystemExit, match="are of other responses than the LLM gives"):
        fit(*given_back, *FLAGS, "--data.max_new_tokens", 1)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_an_unchanged_file_of_responses_gives_the_same_prompts(quick_probe, suffix):
    frame = pd.DataFrame({"question": [f" {city} " for city in cities(30)], "answer": range(30)})
    frame.to_csv("rows.csv", index=False)
    frame.to_json("rows.jsonl", orient="records", lines=True)
    first = quick_probe(f"rows.{suffix}", grade=lambda _, at: int(at) % 2, root_dir=".")
    again = quick_probe(first.folder / "responses.csv")
    assert (again.responses.generated, again.extraction.computed, again.auc) == (0, 0, first.auc)


def test_the_confidence_is_a_baseline_whichever_its_sign(quick_probe):
    rows = questions()
    middle = statistics.median(row["confidence"] for row in rows)
    answers = [row["said"] if row["confidence"] < middle else NEVER_SAID for row in rows]
    result = quick_probe(columns(rows) | {"answer": answers}, statistics=True)
    assert (result.baselines.confidence, result.beats_confidence) == (1, None)
    assert "not significantly beat the model's own confidence (AUC 1.00)" in result.verdict.sentence
    assert "negated" in result.verdict.sentence
    assert "negated" in result.methods


@pytest.mark.parametrize(
    ("family", "changes", "is_kept"),
    [("llama", {}, True), ("lfm2", {}, False), ("gemma3_text", {"num_key_value_heads": 1}, False)],
)
def test_responses_that_an_earlier_release_may_have_got_wrong_are_not_reused(
    quick_probe, monkeypatch, family, changes, is_kept
):
    rows = {"question": cities(20), "answer": ["a", "b"] * 10}
    options = {"llm": tiny.save("llm", family, **changes), "grade": lambda _, name: name == "a"}
    with monkeypatch.context() as earlier:  # Its key knew of neither kind of model.
        earlier.setattr(responses, "is_hybrid", lambda _: False)
        earlier.setattr(responses, "misread_window", lambda _: math.inf)
        quick_probe(rows, **options)
    assert quick_probe(rows, **options).responses.generated == (0 if is_kept else 20)


def test_an_interrupted_run_goes_on_with_the_responses_that_it_has(quick_probe, monkeypatch):
    monkeypatch.setattr(generator, "CPU_BATCH", (20, 4096))
    batches = generator.Generator.batches

    def interrupted(*args):
        yield next(batches(*args))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(generator.Generator, "batches", interrupted)
        with pytest.raises(KeyboardInterrupt):
            quick_probe(columns(questions()))
    assert quick_probe(columns(questions())).responses.generated == 40


def test_two_machines_share_the_responses_and_give_the_numbers_of_one(ask, llama, tmp_path):
    alone = ask(*QUICK, "--data.span", "response")
    flags = ("--data.dataset", "questions.csv", *FLAGS, *QUICK, "--data.span", "response")
    caches = [{"CD_LIGHTNING_CACHE": tmp_path / name} for name in ("one", "two")]
    processes.all_finished(processes.start_nodes(llama, *flags, each=caches))
    together = load(alone.with_name("version_1"))
    assert (together.responses.generated, together.responses.n_right) == (60, 30)
    assert together.auc == pytest.approx(load(alone).auc)


@pytest.mark.parametrize("span", ["prompt", "response"])
def test_test_predict_and_transfer_answer_other_questions_as_the_run_did(ask, command, span):
    run = ask(*QUICK, "--data.span", span, rows=questions()[:36])
    own = load(command("test", "--ckpt_path", run))
    assert (own.auc, own.baselines) == (load(run).auc, load(run).baselines)
    new = questions()[36:]
    other = write_rows("other.csv", questions()[30:])
    tested = load(command("test", "--ckpt_path", run, "--data.dataset", other))
    unseen = [questions()[30 + int(row["id"])] for row in table(tested.folder / "responses.csv")]
    assert unseen[-24:] == new
    is_right = [row["answer"] == row["said"] for row in unseen]
    auc = either_way(is_right, [row["confidence"] for row in unseen])
    assert (tested.metric, tested.baselines.confidence) == ("auc", pytest.approx(auc))

    unlabelled = write_rows("new.csv", new, ["question"])
    command("predict", "--ckpt_path", run, "--data.dataset", unlabelled, "--output", "out.jsonl")
    predicted = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    layer = load(run).predict_layer
    logits = [float(row[f"layer_{layer}"]) for row in table(tested.folder / "test_scores.csv")]
    probabilities = torch.tensor(logits[-24:]).sigmoid().tolist()
    assert [row["probability"] for row in predicted] == pytest.approx(probabilities, abs=1e-4)
    if span == "response":
        assert [row["response"] for row in predicted] == [row["said"] for row in new]

    second = command(
        "fit", "--config", run / "config.yaml", "--data.dataset", write_rows("b.csv", new)
    )
    matrix = cd_lightning.transfer([run, second], device="cpu", progress=False)
    assert matrix.auc[:3].tolist() == pytest.approx(own.auc)
    assert len(matrix) == 12


def test_each_model_of_a_sweep_has_its_own_labels(llama, tmp_path, capsys, monkeypatch):
    other = tiny.save(tmp_path / "other", seed=1)
    rows = copy.deepcopy(questions())
    model = tiny.model(seed=1)
    for row in rows[1:20:2]:
        tokens, _ = greedy(model, row["ids"], NEW_TOKENS)
        row["answer"] = tiny.tokenizer().decode(tokens)
    dataset = {"data.dataset": str(write_rows("questions.csv", rows))}
    flags = {"data": OPTIONS, "model.statistics": False, "trainer.accelerator": "cpu"}
    variants = {"prompt": None, "response": {"data.span": "response"}}
    sweep = {"flags": flags, "models": [llama, other], "datasets": [dataset], "variants": variants}
    Path("grid.yaml").write_text(yaml.safe_dump(sweep))
    main(["sweep", "--config", "grid.yaml", "--dry_run"])
    assert not list(tmp_path.glob("cache/states/*/*/*.safetensors"))
    main(["sweep", "--config", "grid.yaml"])
    cells = {
        (Path(run.llm).name == "other", run.settings.span): run
        for run in map(load, tmp_path.glob("lightning_logs/grid/*/*/*"))
    }
    assert cells[False, "prompt"].responses.n_right == 30
    assert 5 <= cells[True, "prompt"].responses.n_right <= 10
    second_span = cells[False, "response"]
    assert (second_span.responses.generated, second_span.extraction.computed) == (0, 0)
    capsys.readouterr()
    monkeypatch.setattr(Grader, "is_right", lambda *_: True)  # A finished cell keeps its grades.
    main(["sweep", "--config", "grid.yaml", "--dry_run"])
    main(["sweep", "--config", "grid.yaml"])
    printed = capsys.readouterr().out
    assert (printed.count("  done\n"), printed.count("done before")) == (4, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random_weights": True}, "--data.random_weights cannot be used"),
        ({"answers": "auto"}, "--data.answers cannot be used"),
        ({"task": "regression"}, "Leave out --data.reference_column"),
        ({"positive_label": "maybe"}, "Pass wrong or right"),
        ({"max_new_tokens": 10**6}, "positions for the prompt and its response"),
        ({"reference_column": "answers"}, 'no column "answers".*--data.reference_column'),
        ({"reference_column": None, "grade": print}, "together with reference_column"),
    ],
)
def test_settings_that_cannot_work_are_refused(quick_probe, options, message):
    with pytest.raises(InputError, match=message):
        quick_probe({"question": cities(20), "answer": cities(20)}, **options)
