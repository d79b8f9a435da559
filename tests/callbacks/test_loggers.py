from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from cd_lightning import HiddenStateDataModule, LayerProbes, load
from tests.run_folders import results

FLAT = "{class_path: CSVLogger, init_args: {save_dir: ., name: '', version: ''}}"


@pytest.mark.filterwarnings("ignore:Experiment logs directory")
@pytest.mark.parametrize("logger", ["false", "lightning.pytorch.loggers.logger.DummyLogger", FLAT])
def test_a_run_has_its_own_folder_whatever_its_logger(logger, fit, command):
    Path("config.yaml").write_text("data: {limit: 60}")
    runs = [fit("--config", "config.yaml", "--trainer.logger", logger) for _ in range(2)]
    assert Path("config.yaml").read_text() == "data: {limit: 60}"
    assert [run.name for run in runs] == ["version_0", "version_1"]
    assert not list(runs[0].glob("events*"))
    assert results(command("test", "--ckpt_path", runs[1]))["auc"] == results(runs[0])["auc"]


def test_so_it_has_under_a_trainer_of_the_users_own(llama):
    Path("results.json").write_text("mine")
    trainer = Trainer(logger=False, accelerator="cpu", max_epochs=99, enable_progress_bar=False)
    trainer.fit(LayerProbes(), datamodule=HiddenStateDataModule(llm=llama, limit=60))
    assert Path("results.json").read_text() == "mine"
    assert LayerProbes.from_run(trainer.log_dir).trained.peak == load(trainer.log_dir).peak.layer
