import pickle
import re
from dataclasses import replace

import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer

from cd_lightning import ConceptDepth, HiddenStateDataModule, InputError, LayerProbes, probe
from cd_lightning.data.catalogue import JUDGE
from cd_lightning.store.cache import StateCache
from tests import tiny
from tests.conftest import ROOT
from tests.run_folders import assert_equals_sklearn, results, scores
from tests.tables import facts, labelled


def train(data, flags=None, **options):
    probes = LayerProbes(**flags or {})
    trainer = Trainer(accelerator="cpu", max_epochs=200, **options)
    trainer.fit(probes, datamodule=data)
    return probes, trainer


def test_the_docs_examples_run(llama, llama_truth, tmp_path):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/python.md").read_text(), re.DOTALL
    )
    names = {}
    exec("".join(blocks).replace("HuggingFaceTB/SmolLM2-135M", llama), names)
    result, depth = names["result"], names["depth"]
    assert_equals_sklearn(result.folder, tiny.states(names["texts"]), names["labels"])
    assert names["same"].accuracy == result.accuracy
    assert names["probability"].shape == (1, 1)
    assert_equals_sklearn(tmp_path / "lightning_logs/version_1", *llama_truth)
    assert depth.points.peak.layer == results(names["run"])["peak"]["layer"]
    assert sum(isinstance(each, ConceptDepth) for each in names["trainer"].callbacks) == 1
    state = tiny.states([JUDGE.format(text="The city of Lyon is in France.")])
    expected = names["probes"](state.transpose(0, 1))[depth.points.peak.layer].sigmoid()
    assert names["probabilities"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_readmes_example_runs(llama):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    texts = [text for text, *_ in facts(40)]
    names = {"texts": texts, "labels": [len(text) > 38 for text in texts]}
    exec(code.replace("gpt2", llama), names)
    assert names["result"].n_test == 40


def test_trained_probes_are_pickled_without_their_rows(llama, llama_truth):
    probes, _ = train(HiddenStateDataModule(llm=llama))
    pickled = pickle.dumps(probes)
    states = llama_truth[0].transpose(0, 1)
    assert torch.equal(pickle.loads(pickled)(states), probes(states))
    assert b"The city of" not in pickled


def test_testing_with_the_same_trainer_keeps_the_result_of_fit(llama, tmp_path):
    probes, trainer = train(HiddenStateDataModule(llm=llama, limit=100))
    folder, path = (
        tmp_path / "lightning_logs/version_0",
        trainer.checkpoint_callback.best_model_path,
    )
    before = results(folder)
    trainer.test(probes, datamodule=trainer.datamodule)
    other = HiddenStateDataModule(llm=llama, dataset=labelled([0, 1] * 3))
    trainer.test(LayerProbes(), datamodule=other, ckpt_path=path)
    assert results(folder) == before
    assert results(folder / "test_0")["accuracy"] == before["accuracy"]
    assert results(folder / "test_1")["transfer"]["n_unseen"] == 6
    with pytest.raises(InputError, match="no trained probes"):
        trainer.test(LayerProbes(), datamodule=other)
    probes.load_state_dict(probes.state_dict())  # Whose weights these are, nothing says.
    with pytest.raises(InputError, match="no trained probes"):
        trainer.test(probes, datamodule=other)


def test_64_bit_precision_gives_the_same_optimum(llama, llama_truth, tmp_path):
    train(HiddenStateDataModule(llm=llama), precision="64-true")
    assert_equals_sklearn(tmp_path / "lightning_logs/version_0", *llama_truth)


@pytest.mark.parametrize("choosing", [{}, {"l2": [0.1, 10], "standardize": True}])
def test_other_test_states_change_nothing_in_training_not_even_when_it_stops(choosing, llama):
    data = HiddenStateDataModule(llm=llama, limit=100, folds="none")
    first, _ = train(data, choosing)
    plan = data.plan
    training, testing = (
        [plan.prompts[row.id] for row in part] for part in (plan.split.train, plan.split.test)
    )
    kept = plan.extractor.cache.read(training)[:, :].transpose(0, 1).contiguous()
    for shard in plan.extractor.cache.folder.glob("*.safetensors"):
        shard.unlink()
    with StateCache(plan.extractor.cache.root, plan.extractor.cache.spec).writing() as add:
        add(training, kept)
        add(testing, 1000 * torch.randn(len(testing), *kept.shape[1:]))
    second, _ = train(data, choosing)
    assert data.extract().coverage.extraction.computed == 0
    ours, theirs = first.trained.outcome, second.trained.outcome
    assert replace(ours, seconds=0) == replace(theirs, seconds=0)
    for name, value in first.stack.state_dict().items():
        assert torch.equal(value, second.stack.state_dict()[name])


def test_other_test_labels_change_nothing_in_training():
    states = torch.randn(100, 2, 8, generator=torch.Generator().manual_seed(0))
    frame = pd.DataFrame({"text": map(str, range(100)), "split": ["train"] * 80 + ["test"] * 20})
    labels = (states[:, 0, 0] > 0).long().tolist()
    flipped = labels[:80] + [1 - label for label in labels[80:]]
    first, second = (
        probe(frame, each, states=states, split_column="split") for each in (labels, flipped)
    )
    assert first.accuracy == pytest.approx([1 - each for each in second.accuracy])
    assert first.training.iterations == second.training.iterations
    assert torch.equal(first.weight, second.weight)


def test_a_checkpoint_holds_the_final_probes_and_their_settings(llama, tmp_path):
    data = HiddenStateDataModule(llm=llama, limit=100, site="residual", folds="none")
    _, trainer = train(data)
    path = trainer.checkpoint_callback.best_model_path
    settings = torch.load(path, weights_only=True)["cd_lightning"]["settings"]
    assert (settings["llm"], settings["site"]) == (llama, "residual")
    assert settings["classes"] == ["false", "true"]
    testing = [data.plan.prompts[row.id] for row in data.plan.split.test]
    probes = LayerProbes.load_from_checkpoint(path, map_location="cpu")
    logits = probes(data.plan.extractor.cache.read(testing)[:, :]).detach().numpy()
    assert logits == pytest.approx(scores(tmp_path / "lightning_logs/version_0")[2])


def test_arguments_are_checked_in_python_too():
    with pytest.raises(InputError, match="Pass one of: last, first, mean, max"):
        HiddenStateDataModule(pooling="median")
    with pytest.raises(InputError, match="Pass True or False"):
        HiddenStateDataModule(trust_remote_code="false")
    with pytest.raises(InputError, match="datamodule=HiddenStateDataModule"):
        train(None)
