"""Any LightningModule trains and tests on the DataModule's batches, on one rank or several."""

import os
import re

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from cd_lightning import ConceptDepth, HiddenStateDataModule, InputError, LayerProbes, probe
from cd_lightning.data.catalogue import JUDGE
from tests import tiny
from tests.conftest import ROOT
from tests.processes import FORKS, PATIENCE, free_port
from tests.run_folders import scores

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
TEXTS = [f"{'Lyon is in France' if n % 3 else 'a city of Japan'} {n}" for n in range(95)]
LABELS = [int((n % 3 > 0) != (n % 7 == 0)) for n in range(95)]  # So that some rows are missed.


@pytest.fixture
def rows():
    pd.DataFrame({"text": TEXTS, "label": LABELS}).to_csv("rows.csv", index=False)
    return os.path.abspath("rows.csv")


def docs_module():
    """The module of docs/guides/python.md, which also notes the batches that it is given."""
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/python.md").read_text(), re.DOTALL
    )
    (code,) = (each for each in blocks if "class LayerMix" in each)
    assert len(code[code.index("class LayerMix") :].splitlines()) <= 20
    names = {}
    exec(code, names)
    module = names["LayerMix"]()
    module.trained_on = []
    module.tested = []
    module.on_train_batch_start = lambda batch, _: module.trained_on.append(batch)
    module.on_test_batch_start = lambda batch, *_: module.tested.append(batch)
    return module


def joined(batches):
    return tuple(torch.cat(each) for each in zip(*batches, strict=True))


def ids_of(states, truth):
    """Which rows some states are of, by the plain forward pass."""
    distances = (states[:, None] - truth).abs().amax((2, 3))
    assert distances.amin(1).max() < 1e-4
    return distances.argmin(1).tolist()


def ids_tested_by_fit(llama, rows):
    """The test rows of `fit` with one split."""
    return scores(probe(rows, llm=llama, root_dir=".", folds="none", progress=False).folder)[
        0
    ].tolist()


def test_a_module_gets_the_plain_states_of_fits_split_and_its_test_rows_in_order(llama, rows):
    data = HiddenStateDataModule(llm=llama, dataset=rows, batch_size=32)
    module = docs_module()
    trainer = Trainer(accelerator="cpu", max_epochs=20, **QUIET)
    trainer.fit(module, datamodule=data)
    (found,) = trainer.test(module, datamodule=data, verbose=False)
    assert isinstance(data.train_dataloader(), DataLoader)
    assert [len(labels) for _, labels in module.trained_on[:3]] == [32, 32, 12]
    truth = tiny.states(TEXTS)
    test = ids_tested_by_fit(llama, rows)
    states, labels = joined(module.tested)
    assert ids_of(states, truth) == test == sorted(test)
    assert labels.tolist() == [LABELS[row] for row in test]
    epochs = [joined(module.trained_on[at : at + 3]) for at in (0, 3)]
    first, second = (ids_of(states, truth) for states, _ in epochs)
    assert first != second
    assert sorted(first) == sorted(second) == [row for row in range(95) if row not in test]
    assert epochs[0][1].tolist() == [LABELS[row] for row in first]
    assert found["accuracy"] == pytest.approx((module(states).argmax(1) == labels).float().mean())
    assert found["accuracy"] > 0.7


def as_rank(rank, variables, llama, rows):
    os.environ.update(variables)
    rank_zero_only.rank = rank
    torch.set_num_threads(1)
    os.chdir(os.path.dirname(rows))
    data = HiddenStateDataModule(llm=llama, dataset=rows, batch_size=9)
    module = docs_module()
    layout = {"num_nodes": 2} if "NODE_RANK" in variables else {"devices": 2}
    trainer = Trainer(accelerator="cpu", strategy="ddp", max_epochs=10, **layout, **QUIET)
    trainer.fit(module, datamodule=data)
    (found,) = trainer.test(module, datamodule=data, verbose=False)
    states, labels = joined(module.tested)
    hits = module(states).argmax(1) == labels
    torch.save((states, hits, module.head.weight.data, found["accuracy"]), f"rank{rank}.pt")


@pytest.mark.parametrize("machines", [1, 2])
def test_two_ranks_train_one_module_and_test_every_row_once(machines, llama, rows, tmp_path):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    processes = []
    for rank in range(2):
        own = {"LOCAL_RANK": str(rank), "CD_LIGHTNING_CACHE": str(tmp_path / "shared")}
        if machines == 2:
            own = {"NODE_RANK": str(rank), "CD_LIGHTNING_CACHE": str(tmp_path / f"disk{rank}")}
        variables = shared | own | {"GLOO_SOCKET_IFNAME": "lo"}
        processes.append(FORKS.Process(target=as_rank, args=(rank, variables, llama, rows)))
        processes[-1].start()
    for process in processes:
        process.join(PATIENCE)
        process.kill()
    assert [each.exitcode for each in processes] == [0, 0]
    states, hits, weights, accuracy = zip(*map(torch.load, ["rank0.pt", "rank1.pt"]), strict=True)
    test = ids_tested_by_fit(llama, rows)
    assert len(test) % 2 == 1  # Lightning's own sampler would repeat a row.
    assert [ids_of(each, tiny.states(TEXTS)) for each in states] == [test[::2], test[1::2]]
    assert torch.equal(*weights)
    assert accuracy == pytest.approx([float(torch.cat(hits).float().mean())] * 2)
    assert accuracy[0] != hits[0].float().mean()


def test_reading_batches_runs_no_llm_and_needs_no_trainer(llama, rows):
    data = HiddenStateDataModule(llm=llama, dataset=rows, dtype="bfloat16")
    data.setup("fit")
    passes = []
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: passes.append(1)):
        ((states, labels),) = data.train_dataloader()
    assert not passes
    assert states.shape == (76, data.n_layers, data.width)
    assert (states.dtype, labels.dtype, data.classes) == (torch.float32, torch.int64, ["0", "1"])


def test_a_regression_gets_its_targets(llama):
    frame = pd.DataFrame({"text": TEXTS, "x": np.arange(95) / 4, "y": np.arange(95) ** 2})
    frame.to_csv("numbers.csv", index=False)
    flags = {"dataset": "numbers.csv", "task": "regression", "label_column": ["x", "y"]}
    data = HiddenStateDataModule(llm=llama, template=JUDGE, batch_size=4, **flags)
    states, targets = joined(data.test_dataloader())
    ids = ids_of(states, tiny.states([JUDGE.format(text=text) for text in TEXTS]))
    assert targets.tolist() == frame.loc[ids, ["x", "y"]].to_numpy().tolist()


def test_layer_probes_take_all_rows_whatever_the_batch_size(llama, rows):
    depth = ConceptDepth()
    data = HiddenStateDataModule(llm=llama, dataset=rows, batch_size=8, folds=2)
    Trainer(accelerator="cpu", max_epochs=200, callbacks=[depth]).fit(LayerProbes(), data)
    assert depth.result.auc == probe(rows, llm=llama, folds=2, progress=False).auc


@pytest.mark.parametrize("flags", [{"folds": 5}, {"repeats": 2}])
def test_a_module_of_ones_own_is_refused_several_splits(flags, llama):
    with pytest.raises(InputError, match="gets one split"):
        HiddenStateDataModule(llm=llama, batch_size=32, **flags).setup("fit")


def test_a_batch_has_at_least_one_row():
    with pytest.raises(InputError, match="batch_size is 0"):
        HiddenStateDataModule(batch_size=0)
