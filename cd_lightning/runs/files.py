"""A run's folder: its name, its files, and the way back from them."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from cd_lightning.base.files import disk_of, write_together
from cd_lightning.base.records import CURVES, REGRESSION_CURVES
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import size_in_words
from cd_lightning.data.writers import as_csv
from cd_lightning.runs.formats import from_plain, reading_stored, stored_json
from cd_lightning.runs.record import FLATTENED, RunRecord

RESULTS, PROBES, SCORES = "results.json", "probes.safetensors", "test_scores.csv"
PROJECTION, PICTURE, CONFIG = "projection.csv", "curve.png", "config.yaml"
LEAST_ROOM = 10**6  # About what a small run writes.
_BESIDE = {
    "exported": PROBES,
    "scored": SCORES,
    "projected": PROJECTION,
    "means": "means.safetensors",
}
_FIRST = ("n_train", "n_test", "n_truncated", "metric", "metric_chance", "concept_depth", "rise")
Run = TypeVar("Run", bound=RunRecord)


def claim_version(logs: Path, prefix: str = "version_") -> int:
    """Makes the next `version_N`. Making it is the claim, so runs that start together differ."""
    if (free := disk_of(logs)[1]) < LEAST_ROOM:
        raise InputError(
            f"Only {size_in_words(free)} are free in {logs}. "
            "Make room, or pass another --trainer.default_root_dir."
        )
    taken = [path.name.removeprefix(prefix) for path in logs.glob(f"{prefix}*")]
    for version in count(max((int(name) for name in taken if name.isdecimal()), default=-1) + 1):
        try:
            (logs / f"{prefix}{version}").mkdir(parents=True)
        except OSError as error:
            if not (logs / f"{prefix}{version}").exists():
                raise InputError(
                    f"Cannot write to {logs}: {error.strerror}. "
                    "Pass another --trainer.default_root_dir."
                ) from error
        else:
            break
    return version


def write_run(folder: Path, run: RunRecord, pictures: Mapping[str, bytes]) -> None:
    """Writes a run's files. results.json comes last, so a folder that has it has the rest."""
    beside = {name: getattr(run, field) for field, name in _BESIDE.items() if getattr(run, field)}
    files = {"layers.csv": as_csv(run.by_layer()), **beside, **pictures}
    write_together(folder, files | {RESULTS: to_json(run)})


def to_json(result: RunRecord) -> bytes:
    rest = asdict(result)
    for name in (*_BESIDE, "folder", "curves"):
        del rest[name]
    content = {
        "llm": result.settings.llm,
        "dataset": result.settings.dataset,
        "n_layers": result.n_layers,
        **{name: rest.pop(name) for name in _FIRST},
        **rest.pop("points"),
        "meaningless": result.meaningless,
        **result.curves,
        **rest.pop("statistics"),
        **rest.pop("by_class"),
        "classes": result.classes,
        "positive_label": result.positive_label,
        **rest,
    }
    return stored_json("run", content)


def read_run(run_dir: str | os.PathLike[str], kind: type[Run]) -> Run:
    """The result of a `fit` or a `test`, from its folder or its results.json."""
    path = Path(run_dir).expanduser()
    file = path if path.is_file() else path / RESULTS
    if not file.is_file():
        runs = [*path.glob(f"*/{RESULTS}"), *path.glob(f"lightning_logs/*/{RESULTS}")]
        example = max(runs, key=os.path.getmtime).parent if runs else "lightning_logs/version_0"
        raise InputError(f"{path} has no {RESULTS}. Pass a finished run's folder, like {example}.")
    with reading_stored(file, "run") as content:
        curves = {
            name: content[name] for name in (REGRESSION_CURVES if "r2" in content else CURVES)
        }
        result = from_plain(kind, content | {"curves": curves} | dict.fromkeys(FLATTENED, content))
        paths = {field: file.with_name(name) for field, name in _BESIDE.items()}
        beside: dict[str, Any] = {
            k: path.read_bytes() for k, path in paths.items() if path.is_file()
        }
    result = replace(result, **beside, folder=file.parent)
    if "concept_depth" not in content:  # Format 1 has the scores that it follows from.
        from cd_lightning.runs.headline import stored_scores, with_headline

        with suppress(InputError):
            result = with_headline(result, stored_scores(result), result.metric)[0]
    return result
