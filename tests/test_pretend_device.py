"""Whole runs on a device that is not the CPU give the CPU's results, with and without float64."""

import weakref
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from benchmarks import ours
from cd_lightning import ConceptDepth, HiddenStateDataModule, LayerProbes, hidden_states
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.data import geography
from cd_lightning.experiments.edits import scores
from cd_lightning.experiments.trace.run import run_trace
from cd_lightning.llm.generation import generator
from cd_lightning.llm.saved import reusing_llms
from cd_lightning.llm.weights import loading
from cd_lightning.runs.fitting import Fitting
from cd_lightning.runs.plan import Context
from cd_lightning.runs.scores import stored_scores
from cd_lightning.runs.settings import data_settings
from cd_lightning.store import computing, extraction
from tests import pretend_device, shortcuts, tiny
from tests.plain_generation import OPTIONS, questions, write_rows
from tests.processes import FORKS
from tests.run_folders import table

pytestmark = pytest.mark.filterwarnings("ignore:The dirpath has changed")
NUMBERS = {"dataset": "table.csv", "task": "regression", "label_column": "length"}
CASES = {
    "plain": ({}, {}),
    "choosing": ({"folds": 2}, {"l2": [3, 30], "standardize": True}),
    "streamed": ({"memory_gb": 1e-4}, {}),
    "few rows": ({"limit": 30}, {}),
    "three classes": ({"dataset": "table.csv", "label_column": "third", "pooling": "mean"}, {}),
    "edits": ({"dataset": "agreement", "limit": 40, "answers": "auto", "span": "subject"}, {}),
    "tokens": ({"pooling": "mean", "positions": 2}, {}),
    "regression": (NUMBERS, {}),
    "streamed regression": (NUMBERS | {"memory_gb": 1e-4}, {"standardize": True}),
    "mean difference": ({}, {"probe": "mean_difference"}),
    "mlp": ({}, {"probe": "mlp", "l2": 30}),
}


def trainer(device, root):
    return Trainer(
        accelerator=device.type,
        strategy=SingleDeviceStrategy(device),
        callbacks=[ConceptDepth()],
        default_root_dir=root,
        inference_mode=False,
        enable_progress_bar=False,
        max_epochs=1000,
    )


def run(device, llm, folder, case, cpu_folder=None):
    """Fits on the device, and there tests and predicts with its own probes and with the CPU's."""
    data, model = CASES[case][0], CASES[case][1] | {"statistics": False}
    data = {"llm": llm, "limit": 80, "dtype": "float32"} | data
    if data.get("dataset") == "table.csv":
        texts = geography.statements().texts("statement")
        columns = {"text": texts, "length": [len(each) for each in texts]}
        data["dataset"] = str(folder / "table.csv")
        pd.DataFrame(columns).assign(third=lambda f: f.length % 3).to_csv(data["dataset"])
    own_cache = {"cache_dir": folder / "cache"}
    fitting = trainer(device, folder)
    probes = LayerProbes(**model)
    fitting.fit(probes, datamodule=HiddenStateDataModule(**data, **own_cache))
    result = result_of(fitting)
    assert result.extraction.computed
    assert all(result.training.converged)
    assert "slow_path" not in [each.code for each in result.warnings]
    found = {
        "fit": stored_scores(result).outputs,
        "effects": result.causal and result.causal.effect,
        "positions": result.along_span and result.positions.score.tolist(),
    }
    folders = {"the CPU's": cpu_folder or folder}
    if case == "plain":  # All cases are saved in the same way.
        folders["own"] = folder
    for name, saved in folders.items():
        saved = saved / "lightning_logs/version_0"
        rows = HiddenStateDataModule.from_run(saved, **own_cache)
        predicting = trainer(device, folder)
        restored = LayerProbes.from_run(saved)
        restored.window = 3 if case == "tokens" else None
        (found["predict", name],) = predicting.predict(restored, datamodule=rows)
        (checkpoint,) = saved.glob("checkpoints/*")
        testing = trainer(device, folder)
        testing.test(LayerProbes(**model), datamodule=rows, ckpt_path=checkpoint, verbose=False)
        found["test", name] = stored_scores(result_of(testing)).outputs
    return {name: torch.as_tensor(each).numpy() for name, each in found.items() if each is not None}


def result_of(trainer):
    return next(each for each in trainer.callbacks if isinstance(each, ConceptDepth)).result


def states(device, family):
    texts = geography.statements().texts("statement")[:30]
    model = tiny.model(family).to(device)
    options = {"tokenizer": tiny.tokenizer(), "progress": False, "cache_dir": "cache"}
    return hidden_states(texts, llm=model, pooling="max", **options).numpy()


def on_device(function, folder, *arguments):
    pretend_device.OPERATIONS.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shortcuts.skip_drawing(patch)
        found = function(torch.device(pretend_device.NAME, 0), *arguments)
    return found, pretend_device.OPERATIONS


@pytest.fixture(scope="module", params=["with float64", "without float64"])
def elsewhere(request):
    has_float64 = request.param == "with float64"
    with ProcessPoolExecutor(1, FORKS, pretend_device.install, (has_float64,)) as process:
        yield lambda *arguments: process.submit(on_device, *arguments).result()


@pytest.fixture(scope="module")
def on_cpu(llama, tmp_path_factory):
    """Gives a case's folder and results on the CPU, which both devices are compared with."""

    @cache
    def folder_and_results(case):
        folder = tmp_path_factory.mktemp("cpu")
        return folder, run(torch.device("cpu"), llama, folder, case)

    return folder_and_results


@pytest.mark.parametrize("case", CASES)
def test_fit_test_predict_and_edits_give_the_cpus_results(case, elsewhere, on_cpu, llama, tmp_path):
    cpu_folder, expected = on_cpu(case)
    found, operations = elsewhere(run, tmp_path, llama, tmp_path, case, cpu_folder)
    assert operations["embedding"]
    assert operations["bmm"]
    assert found.keys() == expected.keys()
    assert ("effects" in found) == (case == "edits")
    for name, values in found.items():
        # An MLP has no one optimum, so rounding changes its way.
        slack = 1e-4 if "the CPU's" in name else 0.5 if case == "mlp" else 1e-2
        assert values == pytest.approx(expected[name], rel=1e-4, abs=slack), name


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "bert"])
def test_a_model_in_memory_runs_where_it_is(family, elsewhere, tmp_path):
    found, operations = elsewhere(states, tmp_path, family)
    passes = operations["embedding"] / (3 if family == "bert" else 1)
    assert 0 < passes < 30  # It did not fall back on one prompt at a time.
    assert found == pytest.approx(states(torch.device("cpu"), family), abs=1e-4)


def llm_while_probes_train(device, llm):
    """Runs two fits as a sweep does, and a trace. Counts the loads, and notes which LLMs lived."""
    loaded = []
    alive = set()
    load = loading.load_llm
    start = Fitting.start

    def watched_load(*arguments):
        found = load(*arguments)
        loaded.append(weakref.ref(found.tower))
        return found

    def watched_start(*arguments):
        training = start(*arguments)
        alive.update(at for at, each in enumerate(loaded) if each() is not None)
        return training

    data = {"llm": llm, "dataset": "agreement", "answers": "auto", "cache_dir": "cache"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "load_llm", watched_load)
        patch.setattr(Fitting, "start", watched_start)
        with reusing_llms():
            for limit in (10, 20):
                rows = HiddenStateDataModule(**data, limit=limit)
                trainer(device, ".").fit(LayerProbes(statistics=False), datamodule=rows)
        run_trace(
            data_settings(**data, limit=20, unequal_spans="last"),
            ProbeSettings(),
            Context(device),
            None,
            most_iterations=2,
        )
    return len(loaded), alive


@pytest.mark.parametrize("elsewhere", ["with float64"], indirect=True)
def test_a_sweep_and_a_trace_take_the_llm_off_the_device_while_probes_train(
    elsewhere, llama, tmp_path
):
    (loads, alive), _ = elsewhere(llm_while_probes_train, tmp_path, llama)
    assert loads == 3  # Once each, for its states and its edits.
    assert alive == set()


def chunks_of_edits(device, seconds_per_row):
    """The rows in each chunk of 100 rows' edits, on a made-up clock."""
    clock = SimpleNamespace(now=0.0)
    chunks = []

    def take_time(batcher, scorer, rows):
        chunks.append(len(rows))
        clock.now += seconds_per_row * len(rows)
        return torch.zeros(len(rows), 4, 2, dtype=torch.float64)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(computing, "time", SimpleNamespace(monotonic=lambda: clock.now))
        patch.setattr(scores, "_scores", take_time)
        texts = geography.statements().texts("statement")[:100]
        shifts = torch.zeros(100, 1, 3, 32)
        ours.edit(tiny.model().to(device), tiny.tokenizer(), texts, shifts, [" in", " city"])
    return chunks


@pytest.mark.parametrize(
    ("seconds", "chunks"), [(0.001, [32, 68]), (0.06, [32, 64, 4]), (1, [32, 32, 32, 4])]
)
def test_edits_come_in_chunks_that_grow_only_while_they_are_quick(
    seconds, chunks, elsewhere, tmp_path
):
    assert elsewhere(chunks_of_edits, tmp_path, seconds)[0] == chunks


def mistake(device, kind):
    values = torch.ones(2, device=device)
    return values.numpy() if kind == "NumPy" else values + torch.ones(2)


@pytest.mark.parametrize("kind", ["NumPy", "two devices"])
def test_the_device_refuses_what_a_gpu_does(kind, elsewhere, tmp_path):
    with pytest.raises((RuntimeError, TypeError), match=r"two devices|numpy"):
        elsewhere(mistake, tmp_path, kind)


def responses(device, llm):
    write_rows("questions.csv", questions(20))
    rows = HiddenStateDataModule(
        llm=llm, dataset="questions.csv", dtype="float32", cache_dir="cache", **OPTIONS
    )
    fitting = trainer(device, ".")
    fitting.fit(LayerProbes(statistics=False), datamodule=rows)
    result = result_of(fitting)
    assert "slow_path" not in [each.code for each in result.warnings]
    return [float(row["confidence"]) for row in table(result.folder / "responses.csv")]


def test_the_llm_answers_on_a_device_as_on_the_cpu(elsewhere, llama, tmp_path):
    found, operations = elsewhere(responses, tmp_path, llama)
    assert operations
    assert found == pytest.approx([row["confidence"] for row in questions(20)], abs=1e-4)


def budgets_of_generation(device, llm):
    """The types of the devices whose memory the generator was given."""
    given = []
    start = generator.Generator.__init__

    def watched(made, loaded, ending, max_new_tokens, memory):
        given.append("cpu" if memory == 1e9 else device.type)
        start(made, loaded, ending, max_new_tokens, memory)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extraction, "budget_bytes", lambda _, at: 2e9 if at == device else 1e9)
        patch.setattr(generator.Generator, "__init__", watched)
        responses(device, llm)
    return set(given)


@pytest.mark.parametrize("elsewhere", ["with float64"], indirect=True)
def test_generation_takes_the_budget_of_its_device(elsewhere, llama, tmp_path):
    assert elsewhere(budgets_of_generation, tmp_path, llama)[0] == {pretend_device.NAME}
