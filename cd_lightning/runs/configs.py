"""The flags of a run from an earlier release, which had other defaults and refused less.

A run's config lists every flag that there was. So one that lacks a flag is older than that flag.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from cd_lightning.config.errors import InputError
from cd_lightning.data.pairs import PAIR
from cd_lightning.probes.tasks import task_for
from cd_lightning.runs.files import read_run
from cd_lightning.runs.record import RunRecord

EARLIER_DEFAULTS = {"standardize": False, "class_weight": None, "l2_per_target": False}
"""Those `--model.*` defaults of formats 1 and 2 that have changed since."""
_HEADER = b"# lightning.pytorch=="  # Begins a config that was written out whole.


def is_earlier(config: dict[str, Any]) -> bool:
    """Whether a run's config is of format 1 or 2."""
    return "l2_per_target" not in config["model"]


def unwritten_flags(config: str) -> dict[str, object]:
    """What an earlier release's config meant without saying it. Any other config gives nothing."""
    flags: dict[str, object] = {}
    # The parser reports a config that cannot be read, and one may lie apart from its results.
    with suppress(InputError, OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        content = Path(config).read_bytes()
        if content.startswith(_HEADER) and is_earlier(yaml.safe_load(content)):
            flags |= {"model.l2_per_target": False, "data.occurrence": "last"}
            flags |= _as_it_ran(read_run(Path(config).parent, RunRecord))
    return flags


def rows_as_they_were(run: RunRecord) -> dict[str, Any]:
    """The `--data.*` settings that settle, as an earlier release did, what is refused today."""
    codes = {each.code for each in run.warnings}
    settled: dict[str, Any] = {"task": run.settings.task, "subject_column": "none"}
    if run.settings.is_regression:
        settled |= {"decimal_mark": ".", "missing_value": "none"}
    if run.settings.answers:
        settled["answers_are_endings"] = True
    if run.settings.group_column == PAIR:
        settled["prompt_column"] = "none"
    if codes & {"minus_one", "merged_labels"}:
        settled["classes"] = run.classes
    if "ambiguous_label" in codes:
        settled["label_column"] = "1"
    return settled


def _as_it_ran(run: RunRecord) -> dict[str, object]:
    """The flags that settle what today's rules would settle otherwise."""
    flags = {f"data.{name}": value for name, value in rows_as_they_were(run).items()}
    settings = run.settings
    todays_metric = task_for(settings).default_metric(run.data.class_counts)
    if settings.metric == "auto" and run.metric != todays_metric:
        flags["model.metric"] = run.metric
    had_twins = any(each.code == "below_chance" for each in run.warnings)
    if had_twins and settings.group_column is None:
        flags["data.group_column"] = "none"
    return flags
