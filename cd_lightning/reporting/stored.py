"""results.json: a result's form on disk, and the way back."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cd_lightning.base.errors import InputError
from cd_lightning.base.plain import from_plain, reading_stored, stored_json
from cd_lightning.reporting.result import Result

FORMAT = 1
RESULTS, PROBES, SCORES = "results.json", "probes.safetensors", "test_scores.csv"
PROJECTION = "projection.csv"
_BESIDE = {"exported": PROBES, "scored": SCORES, "projected": PROJECTION}


def to_json(result: Result) -> bytes:
    rest = asdict(result)
    for name in (*_BESIDE, "folder"):
        del rest[name]
    content = {
        "llm": result.settings.llm,
        "dataset": result.settings.dataset,
        "n_layers": result.n_layers,
        **{name: rest.pop(name) for name in ("n_train", "n_test", "n_truncated")},
        **rest.pop("points"),
        **rest.pop("curves"),
        **rest.pop("statistics"),
        "classes": result.classes,
        "positive_label": result.positive_label,
        **rest,
    }
    return stored_json(FORMAT, content)


def load(run_dir: str | os.PathLike[str]) -> Result:
    """The result of a `fit` or a `test`, from its folder or its results.json."""
    path = Path(run_dir).expanduser()
    file = path if path.is_file() else path / RESULTS
    if not file.is_file():
        runs = [*path.glob(f"*/{RESULTS}"), *path.glob(f"lightning_logs/*/{RESULTS}")]
        example = max(runs, key=os.path.getmtime).parent if runs else "lightning_logs/version_0"
        raise InputError(f"{path} has no {RESULTS}. Pass a finished run's folder, like {example}.")
    with reading_stored(file, FORMAT) as content:
        result = from_plain(
            Result, content | dict.fromkeys(("points", "curves", "statistics"), content)
        )
        paths = {field: file.with_name(name) for field, name in _BESIDE.items()}
        beside: dict[str, Any] = {
            k: path.read_bytes() for k, path in paths.items() if path.is_file()
        }
    return replace(result, **beside, folder=file.parent)
