"""No work is lost, and nothing stale is served."""

import errno
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

from cd_lightning import LayerProbes, probe
from cd_lightning.cli import main
from tests import tiny
from tests.processes import finished, start
from tests.run_folders import assert_equals_sklearn, faults, results

SMALL = ("--data.limit", 60)


def shards(tmp_path):
    return sorted(tmp_path.glob("cache/states/*/*/*.safetensors"))


def stored(paths):
    return sum(len(safetensors.torch.load_file(path)["keys"]) for path in paths)


def computed(folder):
    return results(folder)["extraction"]["computed"]


def leave_room(monkeypatch, folder, free):
    """As if this folder were on a disk of its own."""
    os.makedirs(folder, exist_ok=True)
    usage = shutil.disk_usage(folder)
    small = usage._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: small if path.name == folder else usage)


def test_after_kill_9_the_same_command_goes_on(llama, llama_truth, fit, tmp_path):
    assert finished(start(llama, fault="die 0 30"), succeeds=False).status == -signal.SIGKILL
    assert not list(tmp_path.glob("lightning_logs/*/results.json"))
    kept = stored(shards(tmp_path))
    again = fit()
    assert kept > 100
    assert computed(again) == len(llama_truth[1]) - kept
    assert_equals_sklearn(again, *llama_truth)


def test_after_a_write_that_fails_the_same_command_goes_on(llama_truth, fit, tmp_path):
    fit(*SMALL)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"Cannot write to .*Make room"):
            fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob("**/*.partial"))
    again = fit()
    assert computed(again) == len(llama_truth[1]) - 60
    assert_equals_sklearn(again, *llama_truth)


@pytest.mark.parametrize(
    ("flags", "needed"),
    [
        ([], "24 kB"),  # 60 × (3 × 32 × 4 + 16)
        (["--data.site", "up_proj"], "35.5 kB"),  # 48 wide
        (["--data.memory_gb", 1e-5], "50.1 kB"),  # And the preconditioner: 2 × 3 × 33 × 33 × 4
    ],
)
def test_a_run_that_cannot_fit_says_so_before_the_llm_loads(flags, needed, fit, monkeypatch):
    leave_room(monkeypatch, "cache", 20_000)
    monkeypatch.delattr("cd_lightning.llm.weights.loading.load_llm")
    with pytest.raises(SystemExit, match=f"needs {needed} more in .*, but 20 kB are free"):
        fit(*SMALL, *flags)


def test_a_full_disk_for_the_runs_own_files_is_refused_at_once(fit, monkeypatch, tmp_path):
    leave_room(monkeypatch, "lightning_logs", 5000)
    with pytest.raises(SystemExit, match=r"Only 5 kB are free .* --trainer.default_root_dir"):
        fit()
    assert not shards(tmp_path)


def test_what_is_cached_needs_no_room(fit, monkeypatch):
    fit(*SMALL)
    leave_room(monkeypatch, "cache", 0)
    assert computed(fit(*SMALL)) == 0


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("spoil", [flip_a_bit, lambda path: os.truncate(path, 5000)])
def test_only_a_damaged_shards_states_are_computed_again(spoil, llama_truth, fit, tmp_path):
    fit(*SMALL)
    (first,) = shards(tmp_path)
    fit()
    spoil(first)
    again = fit()
    assert computed(again) == 60
    assert_equals_sklearn(again, *llama_truth)


def test_new_weights_in_the_same_folder_are_noticed(llama_truth, fit, tmp_path):
    fit(llm=tiny.save(tmp_path / "llm", seed=1))
    assert_equals_sklearn(fit(llm=tiny.save(tmp_path / "llm", seed=0)), *llama_truth)


def test_two_runs_share_the_cache_and_store_each_state_once(llama, llama_truth, tmp_path):
    for run in [start(llama, fault="slow 0 0.02") for _ in range(2)]:
        finished(run)
    for version in (0, 1):
        assert_equals_sklearn(tmp_path / f"lightning_logs/version_{version}", *llama_truth)
    assert stored(shards(tmp_path)) == len(llama_truth[1])


def test_the_cache_takes_at_most_5_percent_more_than_the_states(llama_truth, fit, tmp_path):
    fit()
    files = [path for path in tmp_path.glob("cache/**/*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 1.05 * llama_truth[0].nbytes
    assert {path.suffix for path in files} == {".safetensors", ".json", ""}


def test_a_run_that_stops_short_says_so_and_resumes_with_its_settings(fit, llama_truth, capsys):
    flags = ["--model.l2", 3, "--seed_everything", 4, "--data.group_column", "none"]
    short = fit("--trainer.max_epochs", 2, *flags)
    assert faults(short) == ["not_converged"]
    assert "did not converge at layers 0-2" in capsys.readouterr().out
    resumed = fit("--ckpt_path", short, llm=None)
    assert results(resumed)["settings"] == results(short)["settings"]
    assert_equals_sklearn(resumed, *llama_truth, l2=3)
    # One more step from the checkpoint gets further than a first one from zero.
    more = results(
        fit("--ckpt_path", short, "--config", short / "config.yaml", "--trainer.max_epochs", 3)
    )
    pairs = zip(more["training"]["objective"], results(short)["training"]["objective"], strict=True)
    assert [after < before for after, before in pairs] == [True] * 3
    assert torch.load(next(short.glob("checkpoints/*.ckpt")))["global_step"] == 2
    with pytest.raises(SystemExit, match="No iteration was left"):
        fit("--ckpt_path", short, "--trainer.max_epochs", 2)


@pytest.mark.parametrize("flag", ["--model.l2=2", "--data.site=residual", "--data.limit=80"])
def test_resuming_with_other_settings_is_refused_before_the_llm_loads(flag, fit, monkeypatch):
    short = fit(*SMALL, "--trainer.max_epochs", 1)
    monkeypatch.delattr("cd_lightning.llm.weights.loading.load_llm")
    name = flag.split(".")[1].split("=")[0]
    with pytest.raises(SystemExit, match=f"differs from this one in: {name}"):
        main(["fit", "--ckpt_path", str(short), flag])


@pytest.mark.parametrize("number", [errno.EIO, errno.EMFILE, errno.ESTALE])
def test_a_passing_read_error_is_reported_and_the_shard_stays(number, fit, monkeypatch):
    fit(*SMALL)
    usual = Path.open

    def failing(path, *more, **options):
        if path.suffix == ".safetensors" and "states" in path.parts:
            raise OSError(number, os.strerror(number))
        return usual(path, *more, **options)

    with monkeypatch.context() as patched, pytest.raises(SystemExit, match=os.strerror(number)):
        patched.setattr(Path, "open", failing) or fit(*SMALL)
    assert computed(fit(*SMALL)) == 0


@pytest.mark.parametrize("verb", ["fit", "sweep"])
@pytest.mark.parametrize(("sent", "status"), [("term", 143), ("int", 130)])
def test_sigterm_or_ctrl_c_stores_the_states_and_is_no_success(
    verb, sent, status, llama, llama_truth, fit, tmp_path
):
    Path("study.yaml").write_text(f"{{models: [{llama}], datasets: [geography]}}")
    flags = [llama] if verb == "fit" else [None, "--config", "study.yaml"]
    done = finished(start(*flags, subcommand=verb, fault=f"{sent} 0 30"), succeeds=False)
    assert (done.status, done.stderr.count("run the same command again")) == (status, 1)
    assert "Traceback" not in done.stderr
    kept = stored(shards(tmp_path))
    assert kept > 100
    assert computed(fit()) == len(llama_truth[1]) - kept


def test_ctrl_c_outside_a_trainer_says_the_same(monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("cd_lightning.cli.report.run", interrupt)
    with pytest.raises(SystemExit, match="130"):
        main(["report"])
    assert "Stopped by Ctrl-C" in capsys.readouterr().err


def test_sigterm_in_training_stops_at_once(fit, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(LayerProbes, "on_train_epoch_end", lambda _: signal.raise_signal(15))
    with pytest.raises(SystemExit, match="143"):
        fit(*SMALL)
    assert "Stopped by SIGTERM" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with pytest.raises(SystemExit) as stopped:
        probe("geography", llm=tiny.save(tmp_path / "llm"), limit=60, progress=False)
    assert stopped.value.code == 143
