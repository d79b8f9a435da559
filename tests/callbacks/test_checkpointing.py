import pytest
import torch
from lightning.pytorch import Trainer

from cd_lightning import LayerProbes
from cd_lightning.callbacks import checkpointing


@pytest.fixture
def saved_steps(monkeypatch):
    steps, save = [], Trainer.save_checkpoint

    def noting(trainer, *args, **kwargs):
        steps.append(trainer.global_step)
        save(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "save_checkpoint", noting)
    return steps


@pytest.mark.parametrize("flags", [[], ["--trainer.max_epochs", 3], ["--trainer.max_steps", 3]])
def test_a_quick_run_saves_its_first_and_last_iteration(flags, fit, saved_steps, monkeypatch):
    monkeypatch.setattr(checkpointing, "SECONDS_BETWEEN", 3600)
    run = fit(*flags)
    (path,) = run.glob("checkpoints/*.ckpt")
    last = torch.load(path)["global_step"]
    assert last == 3 if flags else last > 3
    assert saved_steps == [1, last]
    assert LayerProbes.from_run(run).trained.has_ended


def test_a_slow_run_saves_every_iteration(fit, saved_steps, monkeypatch):
    monkeypatch.setattr(checkpointing, "SECONDS_BETWEEN", 0)
    fit("--trainer.max_epochs", 3)
    assert saved_steps == [1, 2, 3]
