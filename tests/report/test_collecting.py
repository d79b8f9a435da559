import json
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from cd_lightning.config.errors import InputError
from cd_lightning.report.assembly import write_report
from cd_lightning.report.collecting import collect
from cd_lightning.report.contrasts import contrasts
from cd_lightning.report.naming import family_of
from cd_lightning.report.tables import Table
from cd_lightning.runs.files import to_json
from tests.report.examples import RESULT

NUMBERS = count()


def store(weights="w", **settings):
    prints = replace(RESULT.provenance.fingerprints, weights=weights)
    result = replace(
        RESULT,
        settings=replace(RESULT.settings, **{"llm": "a/m", **settings}),
        provenance=replace(RESULT.provenance, fingerprints=prints),
    )
    (folder := Path(f"logs/v{next(NUMBERS)}")).mkdir(parents=True)
    (folder / "results.json").write_bytes(to_json(result))
    return folder


def theirs(name, accuracy=(0.5, 0.9), **more):
    Path("logs").mkdir(exist_ok=True)
    Path(f"logs/{name}.json").write_text(json.dumps({"Acc": list(accuracy), **more}))


def names(field):
    return sorted(getattr(run, field) for run in collect(["logs"]).runs)


def test_other_weights_under_one_name_are_other_models():
    store("1", revision="aaa"), store("2", revision="bbb"), store("3", random_weights=True)
    store("4", llm="x/n"), store("5", llm="y/n"), store("6", llm="o"), store("6", llm="/copy/o")
    assert names("model") == [
        *("m (random weights)", "m (revision aaa)", "m (revision bbb)"),
        *("n (x/n)", "n (y/n)", "o", "o"),
    ]


def test_other_labels_of_one_file_are_other_datasets():
    store(dataset="/a/b/f.csv"), store(dataset="/a/b/f.csv", label_column="mood")
    assert names("dataset") == ["f.csv (label column label)", "f.csv (label column mood)"]


def test_the_usual_run_is_the_main_one_and_no_other_passes_for_it():
    store(noise=True), store(dtype="float16"), (usual := store()), store(dataset="b", noise=True)
    study = collect(["logs", usual])
    assert [run.title for run in study.main] == [
        "m, default (dtype float32) on cities",
        "m on b (noise)",
    ]
    assert [(each.first.variant, each.second.variant) for each in contrasts(study)] == [
        ("default (dtype float32)", "default (dtype float16)"),
        ("default (dtype float32)", "noise"),
    ]


def test_repeats_are_named_by_their_folders_and_hidden_folders_are_passed_over():
    first = store()
    second = store()
    store().rename("logs/.default.partial")
    Path("logs/loop").symlink_to(".")
    assert names("variant") == sorted(f"default [{each.name}]" for each in (first, second))


def test_a_damaged_result_is_an_error_and_not_a_gap():
    store(), (store() / "results.json").write_text("{")
    with pytest.raises(InputError, match=r"results.json is not a result"):
        collect(["logs"])


def test_the_pairs_of_many_like_sized_models_grow_no_faster_than_their_number():
    for number in range(40):
        theirs(f"cities_family{number}-7b")
    pairs = [(each.first.model, each.second.model) for each in contrasts(collect(["logs"]))]
    assert len(set(pairs)) == len(pairs) <= 3 * 40
    assert len({model for pair in pairs for model in pair}) == 40


def test_a_family_is_a_name_without_its_size():
    found = ["Llama-2-13b-chat-hf", "Qwen1.5-0.5B", "gpt2-xl", "gpt2", "SmolLM2-360M-Instruct"]
    assert list(map(family_of, found)) == ["Llama-2", "Qwen1.5", "gpt2", "gpt2", "SmolLM2"]


def test_text_stays_text_in_each_kind_of_table():
    files = Table(
        "t", "50%", ["a_b", "n"], [["=x|<b>y</b> & 50% \\z\n[1]", 0.12345], ["b", 1.0]]
    ).files()
    assert "\"'=x|" in files["t.csv"].decode()
    assert rb"| =x\|\<b\>y\</b\> \& 50% \\z\\n\[1\] | 0.123 |" in files["t.md"]
    assert (
        rb"/b\textgreater{} \& 50\% \textbackslash{}z\textbackslash{}n{[}1{]} & 0.123"
        in files["t.tex"]
    )


def test_a_report_replaces_an_earlier_one_and_nothing_else():
    (folder := Path("out")).mkdir()
    (folder / "mine.png").write_text("mine")
    write_report(folder, {"a": b"1", "b": b"1"})
    write_report(folder, {"a": b"2"})
    with pytest.raises(InputError, match=r"has mine.png, which no report wrote"):
        write_report(folder, {"a": b"3", "mine.png": b""})
    assert {p.name: p.read_text() for p in folder.glob("[!.]*")} == {"a": "2", "mine.png": "mine"}
