"""Creates a run's folder, writes its files, and reads them back."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from itertools import count
from pathlib import Path
from typing import Any

from cd_lightning.analysis.metrics import measure_and_resample
from cd_lightning.base.files import disk_of, write_together
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import size_in_words
from cd_lightning.data.writers import as_csv
from cd_lightning.runs.formats import reading_stored, stored_json
from cd_lightning.runs.layout import Run, keys_of, layer_columns, record_from
from cd_lightning.runs.record import RESPONSES, RunRecord
from cd_lightning.runs.scores import stored_scores

RESULTS = "results.json"
PICTURE = "curve.png"
CONFIG = "config.yaml"
METHODS = "methods.txt"
LEAST_ROOM = 10**6  # About what a small run writes.
_FILE_OF_FIELD = {each.name: each.metadata["file"] for each in fields(RunRecord) if each.metadata}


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


def write_run(folder: Path, run: RunRecord, others: Mapping[str, bytes]) -> None:
    """Writes a run's files and `others`. results.json comes last, as the sign of a whole run."""
    files = {"layers.csv": as_csv(layer_columns(run))}
    for field, name in _FILE_OF_FIELD.items():
        if content := getattr(run, field):
            files[name] = content
    write_together(folder, {**files, **others, RESULTS: to_json(run)})


def save_responses(logs: Path | None, content: bytes) -> Path:
    """Saves the responses of a run that stopped, in a new folder of `logs` or a temporary one."""
    if logs is None:
        folder = Path(tempfile.mkdtemp(prefix="responses_"))
    else:
        folder = logs / f"responses_{claim_version(logs, 'responses_')}"
    write_together(folder, {RESPONSES: content})
    return folder / RESPONSES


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
        beside: dict[str, Any] = {}
        for field, name in _FILE_OF_FIELD.items():
            if file.with_name(name).is_file():
                beside[field] = file.with_name(name).read_bytes()
    run = replace(run, **beside, folder=file.parent)
    if "concept_depth" not in content:  # Format 1 lacks it, but has the scores that give it.
        with suppress(InputError):
            scores = stored_scores(run)
            curves = measure_and_resample(scores, [run.metric], run.settings.seed)
            run = run.with_headline(curves[run.metric], scores)
    return run
