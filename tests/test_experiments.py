"""An experiment or a probe is a file or a folder, and one line. Each test changes a copy."""

import json
import os
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss

from cd_lightning.data import geography
from cd_lightning.data.catalogue import JUDGE
from tests import tiny
from tests.conftest import ROOT
from tests.oracles import sklearn_probe
from tests.processes import FORKS, PATIENCE
from tests.run_folders import assert_equals_sklearn, results, scores, table

PACKAGE = Path("copy/cd_lightning")
LIST = PACKAGE / "experiments/__init__.py"
RUN = Path("lightning_logs/version_0")
# By experiment, a file that only its share of the report has.
OWN_FILES = {
    "own_answers": "own-answers.csv",
    "edits": "causal.csv",
    "trace": "trace-spans.csv",
    "paper": "table3.csv",
}
HEADS = """
from dataclasses import dataclass, replace

from cd_lightning.experiments import Experiment
from cd_lightning.llm.architecture import ATTENTION_HEADS
from cd_lightning.runs.fitting import Fitting, gathered_scores
from cd_lightning.runs.parts import Part
from cd_lightning.runs.planning import plan_fit


@dataclass(frozen=True)
class HeadProbes(Part):
    key = "heads"
    logits: list[list[list[float]]]  # [heads][layers][test rows]

    @classmethod
    def added_to(cls, run, evidence):
        if (states := evidence.further_states.get("heads")) is None:
            return run
        train, test = states.train_batch(), states.test_batch()
        logits = []
        for known, new in zip(*(each.states[:, :].chunk(4, dim=-1) for each in (train, test))):
            stack, _ = Fitting(states.plan, run.settings).trained_on(train.but(states=known))
            found = gathered_scores(stack, test.but(states=new), states.group)
            logits.append(found.outputs[:, 0].tolist())
        return run.with_part(cls(logits))


def reads(plan):
    return {"heads": plan_fit(replace(plan.given, site=ATTENTION_HEADS), plan.context)}


EXPERIMENT = Experiment(reads=reads, part=HeadProbes)
"""


@pytest.fixture(autouse=True)
def copy():
    shutil.copytree(ROOT / "cd_lightning", PACKAGE)


def from_docs(containing):
    text = (ROOT / "docs/reference/architecture.md").read_text()
    (code,) = (
        each for each in re.findall(r"```python\n(.*?)```", text, re.S) if containing in each
    )
    return code


def change(file, old, new):
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


def with_copy(folder, variables, commands):
    """Runs in a fork, which has the libraries imported already."""
    os.chdir(folder)
    os.environ.update(variables)
    torch.set_num_threads(1)
    for name in [name for name in sys.modules if name.partition(".")[0] == "cd_lightning"]:
        del sys.modules[name]
    sys.path.insert(0, str(PACKAGE.parent.absolute()))
    cli = import_module("cd_lightning.cli")
    assert Path(cli.__file__).is_relative_to(PACKAGE.absolute())
    import_module("cd_lightning.base.style").Picture.files = blank_files
    for command in commands:
        cli.main(list(map(str, command)))


def blank_files(picture):
    """Drawing is quick. Saving a figure is not."""
    png = (ROOT / "docs/images/spans.png").read_bytes()
    return {f"{picture.name}.png": png, f"{picture.name}.pdf": b""}


def run(*commands):
    process = FORKS.Process(target=with_copy, args=(os.getcwd(), dict(os.environ), commands))
    process.start()
    process.join(PATIENCE)
    process.kill()
    assert process.exitcode == 0


def fit_command(llama, *flags):
    return ["fit", "--data.llm", llama, "--trainer.accelerator", "cpu", *flags]


@pytest.mark.parametrize("name", OWN_FILES)
def test_fit_and_report_run_without_an_experiment_even_on_its_stored_runs(name, llama, llama_truth):
    shutil.rmtree(PACKAGE / "experiments" / name)
    change(LIST, f'    "{name}",\n', "")
    for folder in ("own_answers", "edits", "trace"):
        shutil.copytree(ROOT / "tests/released/format-3/runs" / folder, Path("stored", folder))
    run(fit_command(llama), ["report", "lightning_logs", "stored"])
    assert_equals_sklearn(RUN, *llama_truth)
    written = {file for file in OWN_FILES.values() if Path("report", file).exists()}
    assert written == set(OWN_FILES.values()) - {OWN_FILES[name]}
    assert len(table("report/depths.csv")) == 3


def test_the_docs_experiment_gets_a_flag_a_curve_a_sentence_and_a_section(llama):
    (PACKAGE / "experiments/code_length.py").write_text(from_docs("class CodeLength"))
    change(LIST, "EXPERIMENTS = [\n", 'EXPERIMENTS = [\n    "code_length",\n')
    test = ["test", "--ckpt_path", RUN, "--trainer.accelerator", "cpu"]
    run(fit_command(llama, "--data.code_length", "true"), ["report"], test, fit_command(llama))
    _, labels, logits = scores(RUN)
    bits = [log_loss(labels, 1 / (1 + np.exp(-each))) / np.log(2) for each in logits]
    found = results(RUN)
    part = {"shortest_at": np.argmin(bits), "bits": pytest.approx(bits)}
    assert found["description_length"] == part
    assert [float(row["bits"]) for row in table(RUN / "layers.csv")] == pytest.approx(bits)
    sentence = f"The labels are shortest to describe at layer {np.argmin(bits)}."
    assert found["verdict"]["sentence"].endswith(sentence)
    page = Path("report/index.html").read_text()
    section = re.search(r'<article id="section-description_length".*?</article>', page, re.S)[0]
    assert sentence in section
    assert "<img" in section
    assert results(RUN.with_name("version_1"))["description_length"] == part
    assert results(RUN.with_name("version_2"))["description_length"] is None


def test_an_experiment_can_probe_each_attention_head_from_the_same_pass(llama, llama_truth):
    (PACKAGE / "experiments/heads.py").write_text(HEADS)
    change(LIST, "EXPERIMENTS = [\n", 'EXPERIMENTS = [\n    "heads",\n')
    run(
        fit_command(llama, "--data.folds=none"),
        ["test", "--ckpt_path", RUN, "--trainer.accelerator", "cpu"],
    )
    test, _, _ = scores(RUN)
    labels = np.array(llama_truth[1])
    train = np.setdiff1d(np.arange(len(labels)), test)
    model = tiny.model()
    seen = []
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(
        lambda _, given: seen.append(given[0][0, -1].detach())
    )
    for text in geography.statements().texts("statement"):
        model(**tiny.tokenizer()(JUDGE.format(text=text), return_tensors="pt"))
    heads = torch.stack(seen).chunk(4, dim=-1)
    for states, logits in zip(heads, results(RUN)["heads"]["logits"], strict=True):
        _, theirs = sklearn_probe(states[train], labels[train], 1.0, None, True)
        assert logits[1] == pytest.approx(theirs(states[test]), abs=5e-3)


def test_the_docs_probe_trains_and_serves_test_predict_and_the_report(llama):
    (PACKAGE / "probes/low_rank.py").write_text(from_docs("class LowRankStack"))
    change(PACKAGE / "probes/kinds.py", "PROBES = {\n", "PROBES = {\n" + from_docs("ProbeKind("))
    texts = [f"{'Lyon is in France' if n % 2 else 'a city of Japan'} {n}" for n in range(40)]
    rows = [json.dumps({"text": text, "label": n % 2}) for n, text in enumerate(texts)]
    Path("rows.jsonl").write_text("\n".join(rows))
    trained = ["--ckpt_path", RUN, "--trainer.accelerator", "cpu", "--data.dataset", "rows.jsonl"]
    flags = ["--model.probe", "low_rank", "--data.dataset", "rows.jsonl", "--data.folds", 2]
    run(
        fit_command(llama, *flags),
        ["test", *trained],
        ["predict", *trained, "--output", "p.csv"],
        ["report"],
    )
    assert max(results(RUN)["accuracy"]) == 1
    assert results(RUN.with_name("version_1"))["auc"] == results(RUN)["auc"]
    assert [row["prediction"] for row in table("p.csv")] == ["0", "1"] * 20
    assert "we fitted a probe of rank 4" in (RUN / "methods.txt").read_text()
