"""Probes that are damaged, unfinished or fed the wrong layout give no numbers."""

import shutil

import pytest
import torch

from cd_lightning import InputError, LayerProbes, load
from tests.run_folders import assert_equals_sklearn, results, scores
from tests.tables import facts, labelled, write_csv

SMALL = ("--data.limit", 60)


def zero_bytes(path):
    weight = torch.load(path)["state_dict"]["stack.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight[:200], bytes(200), 1))


def zero_and_save(path):
    checkpoint = torch.load(path)
    checkpoint["state_dict"]["stack.weight"].zero_()
    torch.save(checkpoint, path)


@pytest.mark.parametrize("spoil", [zero_bytes, zero_and_save])
def test_a_damaged_checkpoint_is_refused(spoil, fit, command):
    run = fit(*SMALL)
    spoil(path := next(run.glob("checkpoints/*")))
    for verb in (["test"], ["predict", "--data.dataset", "geography"], ["fit"]):
        with pytest.raises(SystemExit, match="is damaged"):
            command(*verb, "--ckpt_path", run)
    with pytest.raises(InputError, match="is damaged"):
        LayerProbes.load_from_checkpoint(path)


def test_damaged_exported_weights_are_refused(fit):
    file = fit(*SMALL) / "probes.safetensors"
    file.write_bytes(file.read_bytes()[:-40] + bytes(40))
    with pytest.raises(InputError, match="damaged"):
        _ = load(file.parent).weight


def test_a_run_that_was_killed_in_training_says_how_to_finish_it(
    fit, command, llama_truth, monkeypatch, tmp_path
):
    def die(probes):
        if probes.global_step == 2:
            raise SystemExit(137)

    with monkeypatch.context() as patched, pytest.raises(SystemExit, match="137"):
        patched.setattr(LayerProbes, "on_train_epoch_start", die) or fit()
    run = tmp_path / "lightning_logs/version_0"
    with pytest.raises(SystemExit, match=r"Finish it with: cd-lightning fit --ckpt_path .*ckpt"):
        command("predict", "--ckpt_path", run, "--data.dataset", "geography", "--layer", 1)
    with pytest.raises(InputError, match="stopped before"):
        LayerProbes.from_run(shutil.copy(next(run.glob("checkpoints/*")), "copy.ckpt"))
    assert_equals_sklearn(command("fit", "--ckpt_path", run), *llama_truth)


def test_predictions_of_probes_that_were_stopped_short_come_with_a_warning(fit, command, capsys):
    run = fit(*SMALL, "--trainer.max_epochs", 1)
    capsys.readouterr()
    command("predict", "--ckpt_path", run, "--data.dataset", labelled([0, 1]))
    assert "did not converge" in capsys.readouterr().out


def test_on_another_file_with_a_split_only_its_test_rows_are_scored(fit, command):
    rows = [(*row[:2], ["train", "dev", "test"][n // 20]) for n, row in enumerate(facts(60, 300))]
    other = ["--data.dataset", write_csv("b.csv", ["text", "label", "part"], rows)]
    trained = fit("--data.dataset", labelled([0, 1] * 10))
    run = command("test", "--ckpt_path", trained, *other, "--data.split_column", "part")
    assert scores(run)[0].tolist() == list(range(40, 60))


def test_a_checkpoint_of_format_1_keeps_its_label_of_minus_one(fit, command):
    run = fit("--data.dataset", labelled([-1, 0, 1] * 10), "--data.classes", "[-1,0,1]")
    checkpoint = torch.load(path := next(run.glob("checkpoints/*")))
    checkpoint["cd_lightning"]["format"], checkpoint["cd_lightning"]["row_flags"]["classes"] = (
        1,
        None,
    )
    torch.save(checkpoint, path)
    assert results(command("test", "--ckpt_path", run))["auc"] == results(run)["auc"]


@pytest.mark.parametrize("rows", [1, 3, 7])
def test_states_by_row_are_not_taken_for_states_by_layer(rows, fit, llama_truth):
    probes = LayerProbes.from_run(fit(*SMALL))
    states = llama_truth[0][:rows]
    assert probes(states.transpose(0, 1)).shape == (3, rows)
    with pytest.raises(InputError, match=r"\[layers, rows, width\].*transpose"):
        probes(states)
