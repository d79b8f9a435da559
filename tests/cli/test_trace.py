"""`cd-lightning trace`: its folder, its files, and what it prints."""

import json
import os
import re
import signal
from pathlib import Path

import pandas as pd
import pytest

from cd_lightning import InputError, Trace, load, trace
from cd_lightning.cli import main

ROWS = pd.DataFrame(
    [(f"{city} the city is", f"{city} the city of", "in", "city") for city in "ABCDEFGH"],
    columns=["clean", "corrupted", "clean_answer", "corrupted_answer"],
)
FILES = {"trace.json", "trace.csv", "heads.csv", "lens.csv", "trace.png", "trace.pdf"}
FILES.add("parts.csv")


@pytest.fixture
def by_gap(llama):
    """The rows and their trace, with the answers the wrong way round, and then the right way."""
    swapped = ROWS.assign(clean_answer="city", corrupted_answer="in")
    found = [(rows, trace(rows, llm=llama, folds=2, progress=False)) for rows in (ROWS, swapped)]
    return sorted(found, key=lambda each: each[1].gap)


@pytest.fixture
def run(llama):
    ROWS.to_csv("twins.csv", index=False)
    usual = ["trace", f"--data.llm={llama}", "--data.dataset=twins.csv", "--data.folds=2"]
    return lambda *flags: main([*usual, "--trainer.accelerator=cpu", *flags])


def test_twins_need_no_flag_and_the_saved_trace_repeats_from_its_config(run, by_gap, capsys):
    by_gap[1][0].to_csv("twins.csv", index=False)
    run()
    folder = Path("lightning_logs/version_0")
    assert {path.name for path in folder.iterdir()} == {*FILES, "config.yaml", "methods.txt"}
    saved = load(folder)
    assert isinstance(saved, Trace)
    printed = capsys.readouterr()
    assert saved.sentence in " ".join(printed.out.split())
    assert "Patches: 480, for 16 rows in 3 layers, at 2 spans" in printed.err
    stored = json.loads((folder / "trace.json").read_text())
    assert (stored["format"], stored["gap"], stored["sentence"]) == (2, saved.gap, saved.sentence)
    table = pd.read_csv(folder / "trace.csv")
    assert list(table) == ["span", "layer", "score", "effect", "effect_low", "effect_high"]
    assert list(table.span.unique()) == ["before", "prompt"]
    pd.testing.assert_frame_equal(table, saved.to_dataframe())
    pd.testing.assert_frame_equal(pd.read_csv(folder / "heads.csv"), saved.heads)
    pd.testing.assert_frame_equal(pd.read_csv(folder / "lens.csv"), saved.lens)
    parts = pd.read_csv(folder / "parts.csv")
    assert list(parts) == ["span", "layer", "part", "effect", "effect_low", "effect_high"]
    pd.testing.assert_frame_equal(parts, saved.parts)
    assert all(hasattr(saved, key) for key in stored.keys() - {"format"})
    assert stored["top_answer_share"] == saved.top_answer_share
    assert "not what is needed" in saved.methods
    assert "each of 2 spans" in (folder / "methods.txt").read_text()
    assert "data:image/png" in saved._repr_html_()
    main(["trace", "--config", str(folder / "config.yaml"), "--output", "again"])
    assert load("again/trace.json").route == saved.route


def test_without_the_behaviour_there_is_a_map_of_probes_and_no_effects(by_gap):
    _, wrong_way = by_gap[0]
    table = wrong_way.to_dataframe()
    assert table.effect.isna().all()
    assert table.query("span == 'prompt'").score.min() > 0.8
    assert wrong_way.heads.empty
    assert "no_behaviour" in [each.code for each in wrong_way.warnings]
    assert all(axes.has_data() for axes in wrong_way.plot().axes)
    assert not Path("lightning_logs").exists()


def test_a_folder_with_other_files_of_those_names_is_left_alone(run):
    Path("mine").mkdir()
    Path("mine/heads.csv").write_text("precious")
    with pytest.raises(SystemExit, match=r"mine has a heads\.csv of no trace"):
        run("--output=mine")
    assert Path("mine/heads.csv").read_text() == "precious"


def test_a_refused_trace_leaves_no_folder(run):
    with pytest.raises(SystemExit, match="has no column"):
        run("--data.group_column=family")
    assert not list(Path("lightning_logs").iterdir())


def test_a_damaged_trace_is_named(tmp_path):
    (tmp_path / "trace.json").write_text('{"format": 1}')
    with pytest.raises(InputError, match="is damaged"):
        load(tmp_path)


@pytest.mark.parametrize("last", ["trace.csv", "lens.csv", "config.yaml"])
def test_a_trace_that_was_stopped_while_it_renamed_its_files_finishes(run, monkeypatch, last):
    rename = os.replace

    def stopping(old, new):
        rename(old, new)
        if Path(new).name == last:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stopping)
        with pytest.raises(SystemExit):
            run("--output=found")
    assert not Path("found/trace.json").exists()
    run("--output=found")
    assert set(os.listdir("found")) == {*FILES, "config.yaml", "methods.txt"}


@pytest.mark.parametrize(
    ("flag", "cure"),
    [
        ("answers=[in,city]", "a text in quotes for each label"),
        ("answers= in", "a text in quotes for each label"),
        ("answers={clean: {a: b}}", "for each label"),
        ("rename=a:b", "Rename columns"),
        ("unequal_spans=first", "'leave_out', 'last'"),
    ],
)
def test_a_bad_value_is_refused_in_words_and_not_in_the_parsers_types(run, capsys, flag, cure):
    with pytest.raises(SystemExit) as refusal:
        run(f"--data.{flag}")
    printed = f"{refusal.value} {capsys.readouterr().err}"
    assert cure in printed
    assert not re.search("typing|<class|Union", printed)


def test_one_template_is_an_answer_on_the_command_line_and_in_the_saved_config(run):
    facts = {"country": list("ABCDEFGHIJKL"), "capital": ["in", "city", "of"] * 4}
    pd.DataFrame(facts).to_csv("twins.csv", index=False)
    run("--data.template=The {country} is", "--data.answers", " {capital}", "--output=first")
    main(["trace", "--config", "first/config.yaml", "--output", "again"])
    first, again = load("first"), load("again")
    assert (again.settings.answers, again.has_probes, again.n_patched) == (" {capital}", False, 12)
    assert again.route == first.route
