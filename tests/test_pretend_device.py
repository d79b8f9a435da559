"""Whole runs on a device that is not the CPU give the CPU's results, with and without float64."""

from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from cd_lightning import ConceptDepth, HiddenStateDataModule, LayerProbes, hidden_states
from cd_lightning.data import geography
from tests import pretend_device, tiny
from tests.conftest import blank_png
from tests.processes import FORKS

pytestmark = pytest.mark.filterwarnings("ignore:The dirpath has changed")
NUMBERS = {"dataset": "table.csv", "task": "regression", "label_column": "length"}
CASES = {
    "plain": ({}, {}),
    "choosing": ({"folds": 2}, {"l2": [0.1, 10], "standardize": True}),
    "streamed": ({"memory_gb": 1e-4}, {}),
    "three classes": ({"dataset": "table.csv", "label_column": "third", "pooling": "mean"}, {}),
    "edits": ({"dataset": "agreement", "limit": 40, "answers": "auto", "span": "subject"}, {}),
    "regression": (NUMBERS, {}),
    "streamed regression": (NUMBERS | {"memory_gb": 1e-4}, {"standardize": True}),
    "mean difference": ({}, {"probe": "mean_difference"}),
    "mlp": ({}, {"probe": "mlp"}),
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


def run(device, llm, folder, case):
    """Fits on the device, and there tests and predicts with its own probes and with the CPU's."""
    data, model = CASES[case][0], CASES[case][1] | {"statistics": False}
    data = {"llm": llm, "limit": 80, "dtype": "float32"} | data
    if data.get("dataset") == "table.csv":
        texts = geography.statements().texts("statement")
        columns = {"text": texts, "length": [len(each) for each in texts]}
        data["dataset"] = str(folder / "table.csv")
        pd.DataFrame(columns).assign(third=lambda f: f.length % 3).to_csv(data["dataset"])
    root, cache = folder / device.type, {"cache_dir": folder / device.type / "cache"}
    fitting, probes = trainer(device, root), LayerProbes(**model)
    fitting.fit(probes, datamodule=HiddenStateDataModule(**data, **cache))
    result = next(c for c in fitting.callbacks if isinstance(c, ConceptDepth)).result
    assert result.extraction.computed
    assert all(result.training.converged)
    assert "slow_path" not in [each.code for each in result.warnings]
    found = {"fit": probes.scored.scores.logits, "effects": result.causal and result.causal.effect}
    for name, saved in {"own": root, "the CPU's": folder / "cpu"}.items():
        saved = saved / "lightning_logs/version_0"
        rows, probes = HiddenStateDataModule.from_run(saved, **cache), LayerProbes.from_run(saved)
        trainer(device, root).predict(probes, datamodule=rows)
        found["predict", name], probes = probes.scored.scores.logits, LayerProbes(**model)
        (checkpoint,) = saved.glob("checkpoints/*")
        trainer(device, root).test(probes, datamodule=rows, ckpt_path=checkpoint, verbose=False)
        found["test", name] = probes.scored.scores.logits
    return {name: torch.as_tensor(each).numpy() for name, each in found.items() if each is not None}


def states(device, family):
    texts, model = geography.statements().texts("statement")[:30], tiny.model(family).to(device)
    options = {"tokenizer": tiny.tokenizer(), "progress": False, "cache_dir": "cache"}
    return hidden_states(texts, llm=model, pooling="max", **options).numpy()


def on_device(function, folder, *arguments):
    pretend_device.OPERATIONS.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(
            "cd_lightning.reporting.pictures.pictures", lambda _: {"curve.png": blank_png()}
        )
        found = function(torch.device(pretend_device.NAME, 0), *arguments)
    return found, pretend_device.OPERATIONS


@pytest.fixture(scope="module", params=["with float64", "without float64"])
def elsewhere(request):
    has_float64 = request.param == "with float64"
    with ProcessPoolExecutor(1, FORKS, pretend_device.install, (has_float64,)) as process:
        yield lambda *arguments: process.submit(on_device, *arguments).result()


@pytest.mark.parametrize("case", CASES)
def test_fit_test_predict_and_edits_give_the_cpus_results(case, elsewhere, llama, tmp_path):
    expected = run(torch.device("cpu"), llama, tmp_path, case)
    found, operations = elsewhere(run, tmp_path, llama, tmp_path, case)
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
    assert 0 < operations["embedding"] < 30  # It did not fall back on one prompt at a time.
    assert found == pytest.approx(states(torch.device("cpu"), family), abs=1e-4)


def mistake(device, kind):
    values = torch.ones(2, device=device)
    return values.numpy() if kind == "NumPy" else values + torch.ones(2)


@pytest.mark.parametrize("kind", ["NumPy", "two devices"])
def test_the_device_refuses_what_a_gpu_does(kind, elsewhere, tmp_path):
    with pytest.raises((RuntimeError, TypeError), match=r"two devices|numpy"):
        elsewhere(mistake, tmp_path, kind)
