"""Creates a run's folder, writes its files, and reads them back."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from cd_lightning.base.files import disk_of, write_together
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import size_in_words
from cd_lightning.data.writers import as_csv
from cd_lightning.runs.formats import reading_stored, stored_json
from cd_lightning.runs.layout import Run, keys_of, layer_columns, record_from
from cd_lightning.runs.migrations import completed
from cd_lightning.runs.record import PROBES, PROJECTION, SCORES, RunRecord, part_kinds

RESULTS = "results.json"
PICTURE = "curve.png"
CONFIG = "config.yaml"
METHODS = "methods.txt"
LEAST_ROOM = 10**6  # About what a small run writes.


def claim_version(logs: Path, prefix: str = "version_") -> int:
    """Creates the next `version_N` folder, and returns N.

    Only one process can create a folder, so runs that start together get different numbers.
    """
    free = disk_of(logs)[1]
    if free < LEAST_ROOM:
        raise InputError(
            f"Only {size_in_words(free)} are free in {logs}. "
            "Make room, or pass another --trainer.default_root_dir."
        )
    taken = [path.name.removeprefix(prefix) for path in logs.glob(f"{prefix}*")]
    latest = max((int(name) for name in taken if name.isdecimal()), default=-1)
    for version in count(latest + 1):
        folder = logs / f"{prefix}{version}"
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            if not folder.exists():
                raise InputError(
                    f"Cannot write to {logs}: {error.strerror}. "
                    "Pass another --trainer.default_root_dir."
                ) from error
        else:
            break
    return version


def new_folder(logs: Path, prefix: str = "version_") -> Path:
    return logs / f"{prefix}{claim_version(logs, prefix)}"


def write_run(folder: Path, run: RunRecord, others: Mapping[str, bytes]) -> None:
    """Writes a run's files and `others`. results.json comes last, as the sign of a whole run."""
    files = {"layers.csv": as_csv(layer_columns(run)), **run.files, **others}
    write_together(folder, files | {RESULTS: to_json(run)})


def to_json(run: RunRecord) -> bytes:
    return stored_json("run", keys_of(run))


def read_run(run_dir: str | os.PathLike[str], kind: type[Run]) -> Run:
    """The result of a `fit` or a `test`, from its folder or its results.json."""
    path = Path(run_dir).expanduser()
    file = path if path.is_file() else path / RESULTS
    if not file.is_file():
        runs = [*path.glob(f"*/{RESULTS}"), *path.glob(f"lightning_logs/*/{RESULTS}")]
        example = max(runs, key=os.path.getmtime).parent if runs else "lightning_logs/version_0"
        raise InputError(f"{path} has no {RESULTS}. Pass a finished run's folder, like {example}.")
    with reading_stored(file, "run") as content:
        run = record_from(content, kind)
        names = [SCORES, PROJECTION, PROBES, *(n for each in part_kinds() for n in each.files)]
        beside = [file.with_name(name) for name in names]
        files = {each.name: each.read_bytes() for each in beside if each.is_file()}
    return completed(replace(run, files=files, folder=file.parent), content)


def folder_flags(run: RunRecord) -> dict[str, Any]:
    """The folder flags in a run's config.yaml. Consent to remote code is never passed on."""
    with suppress(OSError, KeyError, TypeError, yaml.YAMLError):
        saved = yaml.safe_load(Path(str(run.folder), CONFIG).read_bytes())["data"]
        folders = {name: saved[name] for name in ("data_dir", "cache_dir")}
        return {name: path for name, path in folders.items() if path and os.path.isdir(path)}
    return {}
