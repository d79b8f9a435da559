"""The flags that repeat a run of an earlier release, which had other defaults and refused less.

A run's config lists every flag of its release. So a config that lacks a flag is older than it.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, names
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.pairs import PAIR
from cd_lightning.runs.files import CONFIG, read_run
from cd_lightning.runs.record import RunRecord

EARLIER_DEFAULTS = {"standardize": False, "class_weight": None, "l2_per_target": False}
"""Those `--model.*` defaults of formats 1 and 2 that have changed since."""
_HEADER = b"# lightning.pytorch=="  # Begins a config that was written out whole.


def is_earlier(config: dict[str, Any]) -> bool:
    """Whether a run's config is of format 1 or 2."""
    return "l2_per_target" not in config["model"]


def unwritten_flags(config: str) -> dict[str, object]:
    """The flags that an earlier release's config implied. Empty for any other config."""
    flags: dict[str, object] = {}
    # Errors are ignored: the parser reports an unreadable config, and the results may be elsewhere.
    with suppress(InputError, OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        content = Path(config).read_bytes()
        if content.startswith(_HEADER) and is_earlier(yaml.safe_load(content)):
            flags |= {"model.l2_per_target": False, "data.occurrence": "last"}
            run = read_run(Path(config).parent, RunRecord)
            flags |= _as_it_ran(run)
            if _took_16_bits(yaml.safe_load(content)["data"]["dtype"], run):
                flags["data.dtype"] = run.settings.dtype
    return flags


def folder_flags(run: RunRecord) -> dict[str, Any]:
    """The folder flags in a run's config.yaml. Consent to remote code is never passed on."""
    with suppress(OSError, KeyError, TypeError, yaml.YAMLError):
        saved = yaml.safe_load(Path(str(run.folder), CONFIG).read_bytes())["data"]
        folders = {name: saved[name] for name in names(DataSettings, Tag.FOLDER)}
        return {name: path for name, path in folders.items() if path and os.path.isdir(path)}
    return {}


def rows_as_they_were(run: RunRecord) -> dict[str, Any]:
    """The `--data.*` settings that read a run's rows as its earlier release did.

    That release guessed in some cases where this one refuses to.
    """
    codes = {each.code for each in run.warnings}
    settled: dict[str, Any] = {"task": run.settings.task, "subject_column": "none"}
    settled |= {"decimal_mark": ".", "missing_value": "none"}  # Only a regression reads these.
    if run.settings.answers:
        settled["answers_are_endings"] = True
    if run.settings.group_column == PAIR:
        settled["prompt_column"] = "none"
    if codes & {"minus_one", "merged_labels"}:
        settled["classes"] = run.classes
    if "ambiguous_label" in codes:
        settled["label_column"] = "1"
    return settled


def by_earlier_rules(settings: DataSettings, run: RunRecord) -> DataSettings:
    """The settings, with each open one decided as the earlier release of `run` decided it."""
    settled = rows_as_they_were(run)
    settled |= {"task": "classification", "occurrence": "last", "trust_remote_code": False}
    left_open = {name: each for name, each in settled.items() if not getattr(settings, name)}
    if _took_16_bits(settings.dtype, run):
        left_open["dtype"] = run.settings.dtype
    return replace(settings, **left_open)


def _took_16_bits(dtype: str, run: RunRecord) -> bool:
    """Whether `auto` gave the run 16 bits, as it did on any GPU, whatever the checkpoint had."""
    return dtype == "auto" and run.settings.dtype in ("bfloat16", "float16")


def _as_it_ran(run: RunRecord) -> dict[str, object]:
    """The flags that keep an earlier release's choices where this one would choose otherwise."""
    flags = {f"data.{name}": value for name, value in rows_as_they_were(run).items()}
    settings = run.settings
    default_metric = run.task.default_metric(run.data.class_counts)
    if settings.metric == "auto" and run.metric != default_metric:
        flags["model.metric"] = run.metric
    had_twins = any(each.code == "below_chance" for each in run.warnings)
    if had_twins and settings.group_column is None:
        flags["data.group_column"] = "none"
    return flags
