"""`--help`: a short page for each command, and the rest on request."""

from dataclasses import fields

import pytest

from cd_lightning.cli import main
from cd_lightning.cli.arguments import COMMANDS
from cd_lightning.cli.help import MAIN_FLAGS
from cd_lightning.config.settings import DataSettings, ProbeSettings

SCREEN = 24


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def printed(command, *topic):
        with pytest.raises(SystemExit) as ended:
            main([command, "--help", *topic])
        assert not ended.value.code
        return capsys.readouterr().out

    return printed


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_fits_two_screens(command, help_of):
    page = help_of(command)
    assert sum(1 + max(0, len(line) - 1) // 80 for line in page.splitlines()) <= 2 * SCREEN
    assert all(f"\n  --{name} " in page for name in MAIN_FLAGS.get(command, ()))


def test_the_short_page_names_every_flag_of_ours_and_none_of_the_trainers(help_of):
    page = help_of("fit")
    assert all(each.name in page for each in (*fields(DataSettings), *fields(ProbeSettings)))
    assert "max_epochs" not in page


def test_a_topic_is_a_section_or_a_flag(help_of):
    trainer = help_of("predict", "trainer")
    assert "--trainer.devices" in trainer
    assert "--data.site" not in trainer
    for spelling in ("site", "data.site", "--data.site"):
        site = help_of("fit", spelling)
        assert "MLP block" in site
        assert len(site.splitlines()) < SCREEN


def test_the_config_flag_is_a_topic_too(help_of):
    assert "YAML file" in " ".join(help_of("fit", "--config").split())


def test_an_unknown_topic_gets_a_suggestion():
    with pytest.raises(SystemExit, match=r"no flag --data\.sit\..*data\.site"):
        main(["fit", "--help", "data.sit"])
