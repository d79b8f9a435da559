"""Real processes, which must give what one process gives."""

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from cd_lightning import HiddenStateDataModule, LayerProbes
from tests import tiny
from tests.processes import (
    FORKS,
    all_finished,
    finished,
    launch,
    start,
    start_nodes,
    start_ranks,
)
from tests.run_folders import assert_equals_sklearn, results, scores

BY_ROW = ("--data.group_column", "none")


def only_run(tmp_path):
    (folder,) = tmp_path.glob("lightning_logs/*")
    return folder


def by_rank(folder, key):
    return [rank[key] for rank in results(folder)["provenance"]["ranks"]]


def assert_same_run(folder, alone):
    ids, labels, logits = scores(folder)
    expected = scores(alone)
    assert (ids.tolist(), labels.tolist()) == (expected[0].tolist(), expected[1].tolist())
    assert logits == pytest.approx(expected[2], abs=1e-3)
    ours, theirs = (results(each)["training"]["objective"] for each in (folder, alone))
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_three_ranks_divide_uneven_rows_and_give_one_ranks_result(
    llama, llama_truth, fit, tmp_path
):
    done = all_finished(start_ranks(llama, 3, "--data.memory_gb", 2e-4, *BY_ROW))
    folder = only_run(tmp_path)
    assert (done.stdout.count("Saved in"), done.stderr) == (1, "")
    assert_equals_sklearn(folder, *llama_truth)
    run = results(folder)
    assert run["n_train"] % 3 != 0
    for key in ("n_train", "n_test"):
        assert sum(by_rank(folder, key)) == run[key]
        assert max(by_rank(folder, key)) - min(by_rank(folder, key)) <= 1
    computed = by_rank(folder, "computed")
    assert sum(computed) == run["extraction"]["computed"] == len(llama_truth[1])
    assert min(computed) > sum(computed) / 4

    alone = fit(*BY_ROW)
    assert results(alone)["extraction"]["computed"] == 0
    assert_same_run(folder, alone)


def test_a_rank_may_have_no_rows_at_all(llama, fit, tmp_path):
    rows = ["--data.limit", 4, "--data.test_size", 0.5, *BY_ROW]
    done = finished(start(llama, "--trainer.devices", 3, "--trainer.strategy", "ddp_fork", *rows))
    folder = only_run(tmp_path)
    assert done.stderr == ""
    assert by_rank(folder, "n_train") == by_rank(folder, "n_test") == [1, 1, 0]
    assert_same_run(folder, fit(*rows, "--data.cache_dir", "other"))


def test_torchrun_computes_only_what_one_device_left(llama, llama_truth, fit, tmp_path):
    fit("--data.limit", len(llama_truth[1]) - 1)
    finished(start(llama, "--trainer.devices", 2, TORCHRUN=2))
    folder = tmp_path / "lightning_logs/version_1"
    assert sorted(by_rank(folder, "computed")) == [0, 1]
    assert_equals_sklearn(folder, *llama_truth)


def test_two_nodes_with_caches_of_their_own_outlast_the_time_out(llama, llama_truth, tmp_path):
    each = [{"CD_LIGHTNING_CACHE": f"cache_{node}", "OMP_NUM_THREADS": node + 1} for node in (0, 1)]
    strategy = ["--trainer.strategy", "DDPStrategy", "--trainer.strategy.timeout", "0:00:05"]
    for node in start_nodes(llama, *strategy, each=each, fault="slow 1 0.18"):
        finished(node)
    folder = only_run(tmp_path)
    assert results(folder)["extraction"]["seconds"] > 6.5
    assert_equals_sklearn(folder, *llama_truth)
    assert all(list(tmp_path.glob(f"cache_{node}/states/*/*/*.safetensors")) for node in (0, 1))


def test_a_node_that_dies_ends_the_other_at_once_and_nothing_is_lost(llama, llama_truth, fit):
    survivor, victim = start_nodes(llama, fault="slow 0 0.3,die 1 20")
    finished(victim, succeeds=False)
    assert finished(survivor, succeeds=False).stderr.startswith("error: Another rank died")
    again = fit()
    # The survivor did not go on to finish its half.
    rows = len(llama_truth[1])
    assert rows / 2 < results(again)["extraction"]["computed"] < rows
    assert_equals_sklearn(again, *llama_truth)


def test_nodes_with_other_weights_under_one_name_are_refused(tmp_path):
    for node in (0, 1):
        tiny.save(tmp_path / f"home_{node}/llm", seed=node)
    each = [{"HOME": tmp_path / f"home_{node}"} for node in (0, 1)]
    for node in start_nodes("~/llm", each=each):
        assert finished(node, succeeds=False).stderr.startswith(
            "error: The ranks differ in: weights."
        )


def test_after_ddp_spawn_the_starting_process_has_the_probes(llama, tmp_path):
    probes = LayerProbes()
    data = HiddenStateDataModule(llm=llama, limit=40)
    strategy = DDPStrategy(start_method=FORKS.get_start_method())  # As spawn, less its imports.
    options = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=99, **options)
    trainer.fit(probes, datamodule=data)
    saved = LayerProbes.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert probes.stack.weight.any()
    assert torch.equal(probes.stack.flat(), saved.stack.flat())


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs more CUDA devices")
def test_two_gpus_give_one_devices_result(llama, llama_truth, tmp_path):
    flags = ["--trainer.accelerator", "cuda", "--trainer.devices", 2, "--data.dtype", "float32"]
    finished(launch(llama, *flags))
    assert by_rank(only_run(tmp_path), "device") == ["cuda:0", "cuda:1"]
    assert_equals_sklearn(only_run(tmp_path), *llama_truth)
