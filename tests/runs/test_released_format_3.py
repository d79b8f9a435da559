"""What format 3 stored opens whole, and comes out the same again. The LLM is that of format 2."""

import json
import re
import shutil
from pathlib import Path

import pytest

from cd_lightning import InputError, __version__, load
from cd_lightning.cli import main
from cd_lightning.experiments.own_answers.grading import Grader
from cd_lightning.runs.methods import run_methods
from tests.conftest import ROOT
from tests.run_folders import results, table

RUNS = Path("runs")
CELLS = Path("lightning_logs/study/tiny/rows.csv")
FITS = ["plain", "folds", "repeats", "mlp", "regression", "baseline"]
# These depend on the machine, on what the cache held, or on the way to the optimum.
INCIDENTAL = (
    "extraction.",
    "provenance.versions.",
    "provenance.ranks.0.computed",
    "responses.generated",
    "responses.seconds",
    "training.gap",
    "training.iterations",
    "training.seconds",
    "probes_sha256",
    # Format 4 has added these keys, or words them anew.
    "format",
    "along_span",
    "causal.has_behaviour",
    "causal.n_edited",
    "responses.chance",
    "responses.grader",
    "responses.is_confidence_reversed",
    "responses.n_unclear",
    "settings.chat_arguments",
    "settings.choices_column",
    "settings.grader",
    "settings.positions",
    "settings.reference_separator",
    "settings.stop",
    "settings.unequal_spans",
    "transfer.n_held_out",
    "variance_factor",
    "verdict.sentence",
    "warnings.",
    # This is now null where no split was drawn.
    "settings.test_size",
)
# After folds, the control now has one fold, and the intervals and tests allow for the folds.
OF_FOLDS = r"control|selectivity|interval|_low|_high|share"
REWORDED = {
    "a linear model of the words alone": "a bag-of-words model",
    "each test row's state": "the states of the test rows",
    "test rows had as its twin": "patched rows had as its twin",
    "signs of groups). Intervals are 95%, from 1,000 bootstrap resamples of the test groups": (
        "signs of groups). A patch shows what is enough to change the answer, not what is needed, "
        "and heads may stand in for each other. Intervals are 95%, from 1,000 bootstrap resamples "
        "of the groups of twins"
    ),
    "until it was level": "until they were level",
    " (the mean log-probability of its response)": "",
    '"answer".': '"answer". Its confidence is the mean log-probability of its response.',
}
# What methods.txt says anew when the run on own answers is repeated.
REGRADED = {
    "that was right by": "the response contains a reference, as whole words, from",
    "of its response.": "of its response, negated since that ranks the test rows better.",
}


@pytest.fixture(autouse=True)
def released(tmp_path):
    shutil.copytree(ROOT / "tests/released/format-3", tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/released/format-2/llm", tmp_path / "llm")


def flattened(value, path=""):
    """Each plain value of nested dictionaries and lists, by its dotted path."""
    if isinstance(value, list) and value:
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return {path: value}
    flat = {}
    for key, each in value.items():
        flat |= flattened(each, f"{path}{key}.")
    return flat


def rounded(value):
    return pytest.approx(value, rel=2e-3, abs=2e-3) if isinstance(value, float) else value


def findings(file):
    flat = flattened(json.loads(file.read_text()))
    return {key: each for key, each in flat.items() if not key.startswith(INCIDENTAL)}


def cells(file):
    def parsed(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    return {key: parsed(cell) for key, cell in flattened(table(file)).items()}


def assert_close(new, stored, changed="^$"):
    new, stored = (
        {k: v for k, v in each.items() if not re.search(changed, k)} for each in (new, stored)
    )
    assert new == {key: rounded(each) for key, each in stored.items()}


def file_names(folder):
    """Less the pictures and TensorBoard's events, which are not stored."""
    paths = (path for path in folder.iterdir() if path.suffix not in (".png", ".pdf"))
    return {path.name for path in paths if not path.name.startswith("events.")}


def shards():
    return set(Path("cache").rglob("*.safetensors"))


def stored_methods(folder):
    """The stored paragraph, in today's words."""
    text = (folder / "methods.txt").read_text()
    for old, new in REWORDED.items():
        text = text.replace(old, new)
    return text


def assert_repeats(command, subcommand, old):
    """The stored config gives the stored files, from the stored cache."""
    cached = shards()
    new = command(subcommand, "--config", old / "config.yaml")
    assert shards() == cached
    assert load(new).extraction.computed == 0
    assert file_names(new) == file_names(old)
    changed = "1_percent_fpr|baselines.confidence"  # The test of own answers checks the latter.
    changed += f"|{OF_FOLDS}" if load(old).settings.folds else ""
    assert_close(findings(new / "results.json"), findings(old / "results.json"), changed)
    assert [each.code for each in load(new).warnings] == [each.code for each in load(old).warnings]
    methods = re.sub(r"Since the folds share .*?\. ", "", (new / "methods.txt").read_text())
    expected = stored_methods(old).replace("0.1.0", __version__)
    for then, now in REGRADED.items():
        expected = expected.replace(then, now)
    assert methods == expected
    for file in old.glob("*.csv"):
        assert_close(cells(new / file.name), cells(file), changed)
    return load(new)


def assert_opens(folder):
    stored = results(folder)
    run = load(folder)
    assert all(hasattr(run, key) for key in stored.keys() - {"format"})
    assert vars(run.verdict) == stored["verdict"]
    assert getattr(run, run.metric) == stored[stored["metric"]]
    assert [vars(each) for each in run.warnings] == stored["warnings"]
    assert run.methods.split() == (folder / "methods.txt").read_text().split()
    assert run_methods(run).split() == stored_methods(folder).split()
    assert list(run.to_dataframe()) == list(table(folder / "layers.csv")[0])
    return run


def assert_probes_work(command, folder, dataset="rows.csv"):
    """`test` gives the stored curve, and `predict` the stored scores' answers."""
    stored = results(folder)
    tested = results(command("test", "--ckpt_path", folder))
    assert tested[stored["metric"]] == pytest.approx(stored[stored["metric"]], abs=1e-6)
    command("predict", "--ckpt_path", folder, "--data.dataset", dataset, "--output", "new.csv")
    predicted = table("new.csv")
    assert len(predicted) == stored["data"]["n_rows"]
    if stored["classes"] and not stored["settings"]["folds"]:
        for row in table(folder / "test_scores.csv"):
            is_positive = float(row[f"layer_{stored['predict_layer']}"]) > 0
            assert predicted[int(row["id"])]["prediction"] == stored["classes"][is_positive]


@pytest.mark.parametrize("name", FITS)
def test_a_run_opens_repeats_and_predicts(name, command):
    assert_opens(RUNS / name)
    assert_repeats(command, "fit", RUNS / name)
    assert_probes_work(command, RUNS / name)


@pytest.mark.parametrize("name", ["plain", "folds"])
def test_a_checkpoint_resumes_with_its_split(name, command):
    resumed = load(command("fit", "--ckpt_path", RUNS / name))
    stored = load(RUNS / name)
    assert (resumed.settings.folds, resumed.n_test) == (stored.settings.folds, stored.n_test)
    assert resumed.auc == pytest.approx(stored.auc, abs=2e-3)


def test_a_config_that_has_the_old_default_test_size_still_takes_folds(command):
    folder = command("fit", "--config", RUNS / "plain/config.yaml", "--data.folds", 2)
    assert load(folder).settings.folds == 2


@pytest.mark.parametrize(("folds", "patched"), [(None, 16), (5, 80)])
def test_a_traces_config_with_the_default_split_patches_the_rows_that_it_did(
    command, folds, patched
):
    config = RUNS / "trace/config.yaml"
    config.write_text(config.read_text().replace("test_size: 0.4", "test_size: 0.2"))
    record = RUNS / "trace/trace.json"
    record.write_text(record.read_text().replace('"folds": null', f'"folds": {json.dumps(folds)}'))
    again = load(command("trace", "--config", config))
    assert (again.settings.folds, again.n_patched) == (folds, patched)


def test_a_test_on_another_dataset_opens_and_repeats(command):
    assert assert_opens(RUNS / "tested").transfer.trained_on == "rows.csv"
    assert_repeats(command, "test", RUNS / "tested")


def test_a_run_of_mean_pooling_scans_long_rows_once_it_is_given_a_window():
    run = load(CELLS / "mean")
    short = table("rows.csv")[0]["text"]
    assert run.predict([short], progress=False).passage.isna().all()
    with pytest.raises(InputError, match="Pass their usual number of tokens as --window"):
        run.predict([short * 9], progress=False)
    assert run.predict([short * 9], window=5, progress=False).passage[0] in short * 9


def test_a_run_with_edits_opens_repeats_and_predicts(command):
    folder = RUNS / "edits"
    stored = results(folder)["causal"]
    causal = assert_opens(folder).causal
    assert (causal.effect, causal.gap) == (stored["effect"], stored["gap"])
    assert causal.used_from.layer == stored["used_from"]["layer"]
    assert_repeats(command, "fit", folder)
    assert_probes_work(command, folder)


def test_a_run_on_own_answers_opens_repeats_and_predicts(command, monkeypatch):
    folder = RUNS / "own_answers"
    stored = results(folder)
    run = assert_opens(folder)
    assert run.responses.n_right == stored["responses"]["n_right"]
    assert run.baselines.confidence == stored["baselines"]["confidence"]
    again = assert_repeats(command, "fit", folder)
    assert again.responses.generated == 0
    assert again.baselines.confidence == pytest.approx(1 - run.baselines.confidence)  # It was 0.48.
    assert load(command("fit", "--ckpt_path", folder)).auc == pytest.approx(run.auc)
    monkeypatch.setattr(Grader, "is_right", lambda *_: None)  # The run keeps the grades it had.
    assert_probes_work(command, folder, "questions.csv")


def test_a_trace_opens_and_repeats(command):
    folder = RUNS / "trace"
    stored = json.loads((folder / "trace.json").read_text())
    trace = load(folder)
    assert all(hasattr(trace, key) for key in stored.keys() - {"format"})
    assert (trace.sentence, trace.gap) == (stored["sentence"], stored["gap"])
    assert trace.methods.split() == stored_methods(folder).split()
    assert (trace.parts.empty, trace.knockout, trace.settings.unequal_spans) == (True, None, "last")
    assert trace.plot().axes
    frames = {"trace": trace.to_dataframe(), "heads": trace.heads, "lens": trace.lens}
    for name, frame in frames.items():
        assert_close(flattened(frame.to_dict("records")), cells(folder / f"{name}.csv"))
    again = load(command("trace", "--config", folder / "config.yaml"))
    assert again.extraction.computed == 0
    assert (again.n_train, again.n_patched, again.gap) == (48, 32, rounded(trace.gap))
    for name in frames:
        assert_close(cells(again.folder / f"{name}.csv"), cells(folder / f"{name}.csv"))


def test_the_sweep_has_nothing_left_to_do(capsys):
    main(["sweep", "--config", "study.yaml"])
    assert capsys.readouterr().out.count("(done before)") == 2
    for folder in CELLS.iterdir():
        assert_opens(folder)


def test_a_report_takes_them_all(capsys):
    main(["report", "runs", "lightning_logs"])
    assert "from 11 runs, 1 trace." in capsys.readouterr().out
