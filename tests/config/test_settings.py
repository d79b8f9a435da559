"""What follows from a setting's one declaration."""

import inspect
import re
from dataclasses import fields

import pytest
import yaml

from cd_lightning import HiddenStateDataModule, LayerProbes
from cd_lightning.cli import main
from cd_lightning.config.fields import Tag, tagged
from cd_lightning.config.settings import DataSettings, ProbeSettings, Settings
from cd_lightning.runs.settings import extended
from tests.conftest import ROOT

SETTINGS = {
    f"--{group}.{each.name}": each
    for group, kind in (("data", extended(DataSettings)), ("model", ProbeSettings))
    for each in fields(kind)
}


def test_every_setting_has_exactly_one_role():
    roles = Tag.STATES | Tag.ROWS | Tag.PROBES | Tag.MACHINE
    assert {len(each.metadata["tags"] & roles) for each in SETTINGS.values()} == {1}


def test_a_run_records_every_setting_that_the_cache_or_the_probes_depend_on():
    deciding = tagged(DataSettings, Tag.STATES) + tagged(ProbeSettings, Tag.PROBES)
    assert {each.name for each in deciding} <= {each.name for each in fields(Settings)}


def test_the_flag_reference_has_these_flags_with_their_defaults_and_choices_and_no_others():
    rows = re.findall(
        r"^\| (`--.*?) \|(.*?)\|(.*)", (ROOT / "docs/reference/command-line.md").read_text(), re.M
    )
    documented = {flag: rest for flags, *rest in rows for flag in re.findall("`(.*?)`", flags)}
    assert documented.keys() == SETTINGS.keys()
    for flag, each in SETTINGS.items():
        default, meaning = documented[flag]
        if each.default is not None and each.name != "optimizer":
            assert f"`{each.default}`".lower() in default.lower(), flag
        choices = re.findall(r"Literal\[(.*?)\]", str(each.metadata["accepts"] or each.type))
        for choice in re.findall(r"\w+", " ".join(choices)) if each.name != "device_map" else ():
            assert f"`{choice}`" in default + meaning, flag


def test_the_keywords_of_the_first_release_are_all_there():
    released = yaml.safe_load(next(ROOT.glob("tests/released/format-1/**/config.yaml")).read_text())
    for group, kind in (("data", HiddenStateDataModule), ("model", LayerProbes)):
        assert released[group].keys() <= inspect.signature(kind).parameters.keys()


def test_a_config_ahead_of_the_command_is_refused_with_its_place():
    with pytest.raises(SystemExit, match="Pass --config after the command"):
        main(["--config", "all.yaml", "fit"])
