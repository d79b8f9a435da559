import re
from collections import Counter
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cd_lightning import compare, load
from cd_lightning.cli import main
from cd_lightning.cli.arguments import shipped
from cd_lightning.data.catalogue import CATALOGUE, JUDGE
from cd_lightning.experiments.sweep.grid import read_cells, sliced
from cd_lightning.experiments.sweep.progress import Sweep
from cd_lightning.llm.weights import loading
from cd_lightning.runs.scores import Projection
from tests import tiny
from tests.conftest import ROOT
from tests.processes import finished, launch
from tests.run_folders import assert_equals_sklearn, plan_of, results, rows_of, scores
from tests.tables import facts, write_csv

LOGS = Path("lightning_logs/study")
HEADER = ["text", "label", "city"]
QUICK = {
    "model.statistics": False,
    "data.group_column": "city",
    "trainer": {"accelerator": "cpu", "enable_progress_bar": False},
}


def study(**content):
    content["flags"] = QUICK | content.get("flags", {})
    Path("study.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return Path("study.yaml")


def sweep(*flags):
    main(["sweep", "--config", "study.yaml", *map(str, flags)])


def written():
    return {
        str(path.parent.relative_to(LOGS)): path.stat().st_mtime_ns
        for path in LOGS.rglob("results.json")
    }


@pytest.fixture
def rows():
    return write_csv("a.csv", HEADER, facts(40))


def test_each_cell_is_an_ordinary_run_and_each_model_loads_once(rows, llama, monkeypatch, command):
    loads = Counter()
    load_llm = loading.load_llm

    def counted(source, settings, *more):
        loads[Path(source.name).name, settings.dtype] += 1
        return load_llm(source, settings, *more)

    monkeypatch.setattr(loading, "load_llm", counted)
    variants = {"half": {"data.dtype": "float16"}, "l2": {"model": {"l2": 3}}}
    other = {"name": "b/c", "data.dataset": write_csv("b.csv", HEADER, facts(40, 40))}
    study(
        models=[{"name": "one", "data.llm": llama}],
        grids=[
            {"datasets": [rows, other], "variants": variants},
            {"datasets": [rows], "models": [tiny.save("two", "gpt2")]},
        ],
    )
    sweep()
    cells = [f"one/{name}/{variant}" for name in ("a.csv", "b_c") for variant in variants]
    assert set(written()) == {*cells, "two/a.csv/default"}
    assert list(loads.values()) == [1, 1, 1]
    texts, labels, _ = zip(*facts(40, 40), strict=True)
    assert_equals_sklearn(LOGS / "one/b_c/l2", tiny.states(texts), labels, l2=3)
    events = EventAccumulator(str(LOGS / "one/b_c/l2")).Reload()
    curve = [each.value for each in events.Scalars("by_layer/accuracy")]
    assert curve == pytest.approx(load(LOGS / "one/b_c/l2").accuracy)
    again = command("test", "--ckpt_path", LOGS / "one/b_c/l2")
    assert load(again).curves == load(LOGS / "one/b_c/l2").curves


def test_a_cell_is_made_again_only_if_something_of_it_has_changed(rows, capsys):
    def redone(*flags):
        before = written()
        sweep(*flags)
        return sorted(name for name, when in written().items() if before.get(name) != when)

    content = {"models": [tiny.save("llm")], "datasets": [rows]}
    study(**content, variants={"a": None, "b": {"model.l2": 2}})
    assert redone("--slice", "1/2") == ["llm/a.csv/b"]
    assert redone() == ["llm/a.csv/a"]
    assert "(done before)" in capsys.readouterr().out
    study(**content, variants={"a": None, "b": {"model.l2": 3}})
    assert redone("--data.memory_gb", 1, "--data.cache_dir", "elsewhere") == ["llm/a.csv/b"]
    write_csv(rows, HEADER, facts(42))
    assert redone("--slice", "0/2") == ["llm/a.csv/a"]
    write_csv(rows, HEADER, [("No label.", "", ""), *facts(42)])  # Every row's id moves.
    assert redone("--slice", "0/2") == ["llm/a.csv/a"]
    tiny.save("llm", seed=1)
    assert redone("--slice", "0/2") == ["llm/a.csv/a"]
    assert sorted(path.name for path in (LOGS / "llm/a.csv").iterdir()) == ["a", "b"]


def test_a_failed_cell_is_listed_at_the_end_and_its_old_result_stays(rows, llama):
    study(
        models=[{"name": "m", "data.llm": llama}],
        datasets=[rows, write_csv("b.csv", HEADER, facts(40))],
    )
    sweep("--slice", "0/2")
    before = written()
    write_csv(rows, HEADER, [])
    with pytest.raises(SystemExit, match=r"1 cell failed:\n  m/a.csv/default: a.csv has no rows"):
        sweep()
    assert before.items() < written().items()


def test_a_dry_run_counts_tokens_and_space_without_any_weights(rows, capsys, tmp_path):
    study(models=[tiny.save("llm")], datasets=[rows], variants={"a": None, "b": {"model.l2": 2}})
    Path("llm/model.safetensors").rename("away")
    sweep("--dry_run")
    listing = capsys.readouterr().out.splitlines()
    assert not list(tmp_path.glob("lightning_logs/*"))
    Path("away").rename("llm/model.safetensors")
    sweep("--slice", "0/2")
    tokens = results(LOGS / "llm/a.csv/a")["extraction"]["tokens"]
    assert listing[1].split() == ["llm/a.csv/a", "40", f"{tokens:,}", "16", "kB"]
    assert listing[3].endswith(f": {tokens:,} tokens, and 16 kB of states")
    assert (
        16_000 < sum(map(len, map(Path.read_bytes, tmp_path.glob("cache/*/*/*/*.safe*")))) < 16_500
    )
    sweep("--dry_run")
    assert [line.endswith("done") for line in capsys.readouterr().out.splitlines()[-3:-1]] == [
        True,
        False,
    ]


def test_two_ranks_go_through_new_finished_and_failing_cells_together(rows, llama):
    variants = {"a": None, "bad": {"data.text_column": "x"}, "c": {"data.site": "residual"}}
    study(models=[{"name": "m", "data.llm": llama}], datasets=[rows], variants=variants)
    sweep("--slice", "0/3")
    flags = ["--config", "study.yaml", "--trainer.devices", 2, "--trainer.strategy", "ddp"]
    done = finished(launch(None, *flags, subcommand="sweep"), succeeds=False)
    assert done.stderr.startswith("error: 1 cell failed:\n  m/a.csv/bad: ")
    assert [len(load(LOGS / "m/a.csv" / name).provenance.ranks) for name in "ac"] == [1, 2]
    texts, labels, _ = zip(*facts(40), strict=True)
    assert_equals_sklearn(LOGS / "m/a.csv/c", tiny.states(texts, site="residual"), labels)
    sweep("--slice", "2/3", "--name", "alone")
    both, alone = (load(LOGS.with_name(name) / "m/a.csv/c") for name in ("study", "alone"))
    both, alone = (
        Projection.from_csv(run.files["projection.csv"], run.n_layers) for run in (both, alone)
    )
    assert both.points == pytest.approx(alone.points, abs=1e-3)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("models: [a]\ndatasets: [b]\nvariant: {}", [], "has variant, where a sweep takes"),
        ("models: a\ndatasets: [b]", [], "models must be a list"),
        ("models: [{data.dtype: float16}]\ndatasets: [b]", [], "flags that include data.llm"),
        ("models: [x/a, y/A]\ndatasets: [b]", [], "Two cells would both be A/b/default"),
        ("models: [a]\ndatasets: [b]\nvariants: {v: {}, v: {}}", [], "v stands twice"),
        ("models: [a", [], "Cannot read the sweep"),
        ("", [], "must be a mapping"),
        ("models: [a]\ndatasets: [b]\nvariants: {u: {}, v: {data.nois: 1}}", [], "(?s)a/b/v.*nois"),
        (
            "models: [a]\ndatasets: [b]\nvariants: {u: {}, v: {model.l2: -1}}",
            [],
            "a/b/v: --model.l2",
        ),
        ("anchors: [a]\ndatasets: [b]\nflags: {answers: yes}", [], "a/b/anchor: --answers"),
        ("anchors: [{data.llm: a, workers: 2}]\ndatasets: [b]", [], "Pass its --endpoint"),
        ("models: [a]\ndatasets: [b]", ["--slice", "2/2"], "I from 0 to N - 1"),
        ("models: [a]\ndatasets: [b]", ["--data.llm=c"], "all cells alike"),
        ("models: [a]\ndatasets: [b]", ["--trainer.strategy=ddp_spawn"], "Use ddp"),
    ],
)
def test_a_mistake_is_refused_before_the_first_cell(content, flags, message, capsys):
    Path("study.yaml").write_text(content)
    with pytest.raises(SystemExit, match=message):
        sweep(*flags)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("count", [1, 7, 100])
def test_slices_take_every_cell_once(count):
    cells = read_cells(shipped()["paper"])
    assert [cell for at in range(count) for cell in sliced(cells, f"{at}/{count}")] == cells


def test_the_shipped_sweeps_and_the_docs_example_are_valid(monkeypatch):
    (example,) = re.findall(
        r"<<'END'\n(.*?)END", (ROOT / "docs/guides/many-runs.md").read_text(), re.DOTALL
    )
    Path("example.yaml").write_text(example)
    files = {**shipped(), "example": Path("example.yaml")}
    for name in ("gemma2b_stsa", "agreement", "indirect_object", "own_answers"):
        del files[name]  # Of `fit` or `trace`.
    cells = {name: read_cells(path) for name, path in files.items()}
    assert {name: len(each) for name, each in cells.items()} == {
        "paper": 81,
        "ablation": 8,
        "laptop": 18,
        "example": 8,
    }
    assert {cell.name.split("/")[1] for cell in cells["paper"]} == set(CATALOGUE) - {
        "geography",
        "agreement",
        "indirect_object",
    }
    monkeypatch.setattr(Sweep, "run", lambda _: None)  # All flags are checked before it.
    for path in files.values():
        main(["sweep", "--config", str(path)])


def test_noise_stands_before_the_text_at_even_odds_and_keeps_the_split(fit, llama):
    def noises(seed):
        prompts = plan_of(llm=llama, noise=True, seed=seed).prompts.values()
        return [tiny.tokenizer().decode(ids).split("False. ")[1][:4] for ids in prompts]

    rows = rows_of("geography")
    first = noises(0)
    counts = Counter(zip(first, (row.label for row in rows), strict=True))
    assert set(counts) == {(noise, label) for noise in ("aaa ", "bbb ") for label in (0, 1)}
    assert all(abs(count - len(rows) / 4) < 35 for count in counts.values())
    assert 0.4 < sum(map(str.__ne__, first, noises(1))) / len(rows) < 0.6
    noisy = fit("--data.noise=true")
    plain = fit()
    prompts = [JUDGE.format(text=noise + row.text) for noise, row in zip(first, rows, strict=True)]
    assert_equals_sklearn(noisy, tiny.states(prompts), [row.label for row in rows])
    assert compare(plain, noisy).n_test == len(scores(plain)[0])


@pytest.mark.parametrize("name", ["paper", "ablation", "laptop"])
def test_the_papers_sweeps_use_raw_states_and_no_weights(name):
    for cell in read_cells(shipped()[name]):
        assert (cell.flags["model.standardize"], cell.flags["model.class_weight"]) == (False, None)


def test_so_does_each_fit_that_the_docs_give_for_repeating_the_paper(capsys):
    section = (ROOT / "docs/guides/paper.md").read_text().partition("## With the paper's")[2]
    commands = re.findall("cd-lightning (fit .*)", section.partition("## The anchor")[0])
    assert len(commands) == 2
    for command in commands:
        with pytest.raises(SystemExit):
            main([*command.split(), "--print_config"])
        model = yaml.safe_load(capsys.readouterr().out)["model"]
        assert (model["standardize"], model["class_weight"]) == (False, None)
