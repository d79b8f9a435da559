"""results.json: a result's form on disk, and the way back."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cd_lightning.base.errors import InputError, described
from cd_lightning.base.plain import from_plain
from cd_lightning.reporting.result import Result

FORMAT = 1
RESULTS, PROBES, SCORES = "results.json", "probes.safetensors", "test_scores.csv"


def to_json(result: Result) -> bytes:
    rest = asdict(result)
    for name in ("exported", "scored", "folder"):
        del rest[name]
    content = {
        "format": FORMAT,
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
    return json.dumps(content, indent=2, allow_nan=False).encode() + b"\n"


def load(run_dir: str | os.PathLike[str]) -> Result:
    """The result of a `fit` or a `test`, from its folder or its results.json."""
    path = Path(run_dir).expanduser()
    file = path if path.is_file() else path / RESULTS
    if not file.is_file():
        runs = [*path.glob(f"*/{RESULTS}"), *path.glob(f"lightning_logs/*/{RESULTS}")]
        example = max(runs, key=os.path.getmtime).parent if runs else "lightning_logs/version_0"
        raise InputError(f"{path} has no {RESULTS}. Pass a finished run's folder, like {example}.")
    try:
        content: dict[str, Any] = json.loads(file.read_bytes())
        if content["format"] > FORMAT:
            raise InputError(f"{file} is from a newer cd_lightning. Upgrade to read it.")
        result = from_plain(
            Result, content | dict.fromkeys(("points", "curves", "statistics"), content)
        )
        beside = (file.with_name(PROBES), file.with_name(SCORES))
        exported, scored = (each.read_bytes() if each.is_file() else b"" for each in beside)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{file} is not a result of cd_lightning, or is damaged: {described(error)}."
        ) from error
    return replace(result, exported=exported, scored=scored, folder=file.parent)
