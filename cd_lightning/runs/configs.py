"""What later commands take from a run's config.yaml."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from cd_lightning.runs.files import CONFIG
from cd_lightning.runs.record import RunRecord


def folder_flags(run: RunRecord) -> dict[str, Any]:
    """The folder flags in a run's config.yaml. Consent to remote code is never passed on."""
    with suppress(OSError, KeyError, TypeError, yaml.YAMLError):
        saved = yaml.safe_load(Path(str(run.folder), CONFIG).read_bytes())["data"]
        folders = {name: saved[name] for name in ("data_dir", "cache_dir")}
        return {name: path for name, path in folders.items() if path and os.path.isdir(path)}
    return {}


def rows_as_they_were(run: RunRecord) -> dict[str, Any]:
    """No flags: a checkpoint's migration has added those that read its rows as before."""
    return {}
