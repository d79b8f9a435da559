"""What the project was asked to be: its packages, and its three Lightning classes."""

import re
import sys
import tomllib

import datasets
import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchmetrics import Metric, classification

from cd_lightning import ConceptDepth, HiddenStateDataModule, LayerProbes
from tests.conftest import ROOT
from tests.run_folders import results
from tests.tables import facts

PACKAGES = {
    *("lightning", "torch", "transformers", "torchmetrics"),
    *("datasets", "bitsandbytes", "tensorboard", "jsonargparse"),
}


def test_every_package_is_a_dependency_and_does_work_in_a_run(fit):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", each)[0] for each in declared} >= PACKAGES
    texts, labels, *_ = zip(*facts(20), strict=True)
    datasets.Dataset.from_dict({"text": texts, "label": labels}).save_to_disk("rows")
    flags = ["--data.dataset", "rows", "--data.quantization", "nf4", "--data.group_column", "none"]
    fit(*flags, "--data.cache_dir", "first")  # So that no import counts as work.
    called = set()
    sys.setprofile(
        lambda frame, *_: called.add((frame.f_globals.get("__name__"), frame.f_code.co_name))
    )
    try:
        fit(*flags)
    finally:
        sys.setprofile(None)
    assert {str(module).partition(".")[0] for module, _ in called} >= PACKAGES
    # Lightning calls on torchmetrics in any run, so its metrics must be seen to compute.
    assert ("torchmetrics.classification.auroc", "compute") in called


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_the_reported_accuracy_f1_and_auc_are_what_torchmetrics_computes(stage, llama, monkeypatch):
    """Each metric is made to compute a value that nothing else would."""
    kinds = {
        "accuracy": classification.BinaryAccuracy,
        "f1": classification.BinaryF1Score,
        "auc": classification.BinaryAUROC,
    }
    data = HiddenStateDataModule(llm=llama, limit=60)
    probes = LayerProbes()
    depth = ConceptDepth()

    def run(which):
        trainer = Trainer(accelerator="cpu", max_epochs=200, callbacks=[depth])
        getattr(trainer, which)(probes, datamodule=data)
        return results(depth.result.folder)

    true = run("fit")
    for kind in kinds.values():
        monkeypatch.setattr(kind, "compute", lambda self, own=kind.compute: 0.9 * own(self) + 0.01)
    reported = run(stage)
    boards = EventAccumulator(str(depth.result.folder)).Reload()
    for name, kind in kinds.items():
        expected = 0.9 * np.array(true[name]) + 0.01
        held = probes.metrics[name]
        assert all(isinstance(each, kind) and isinstance(each, Metric) for each in held)
        assert [float(each.compute()) for each in held] == pytest.approx(expected)
        assert reported[name] == pytest.approx(expected)
        assert [each.value for each in boards.Scalars(f"by_layer/{name}")] == pytest.approx(
            expected
        )
    # The callback finds its points on those curves.
    assert reported["peak"]["accuracy"] == max(reported["accuracy"])


def test_the_batch_of_layer_probes_is_data_and_reading_it_runs_no_llm(llama, llama_truth):
    truth, labels = llama_truth
    seen = []

    class Reader(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            passes = []
            with torch.nn.modules.module.register_module_forward_hook(lambda *_: passes.append(1)):
                seen.append((batch, batch.states[:, :], passes))

    trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=[Reader()])
    trainer.fit(LayerProbes(), datamodule=HiddenStateDataModule(llm=llama, folds=2))
    ((batch, states, passes),) = seen
    assert not passes
    assert sorted(batch.ids) == list(range(len(labels)))
    assert torch.allclose(states.transpose(0, 1), truth[batch.ids].float(), atol=1e-4)
    # The probes of all rows, of the first fold, of its control, and of the second fold.
    assert batch.weights.shape == (4, len(labels))
    assert batch.weights[0].tolist() == [1] * len(labels)
    assert (batch.weights[1] + batch.weights[3]).tolist() == [1] * len(labels)
    assert batch.labels.tolist() == [labels[row] for row in batch.ids]
