"""What a checkpoint says of its run, and where a run's checkpoint is."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from cd_lightning.base.errors import InputError
from cd_lightning.reporting.result import Settings

FORMAT = 1
_KEY = "cd_lightning"
# Not compared: the fingerprint of the weights covers the first two, and the split's the third.
_COVERED = ("llm", "revision", "data")


def store_settings(checkpoint: dict[str, Any], settings: dict[str, object]) -> None:
    # Not as hyperparameters, which LightningCLI would let override --model.* without a word.
    checkpoint[_KEY] = {"format": FORMAT, "settings": settings}


def stored_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if checkpoint.get(_KEY, {}).get("format") != FORMAT:
        raise InputError(
            "The checkpoint is not cd_lightning's, or is from a newer version. "
            "Check --ckpt_path, or upgrade cd_lightning."
        )
    settings: dict[str, Any] = checkpoint[_KEY]["settings"]
    return settings


def check_resumable(stored: dict[str, Any], present: dict[str, object]) -> None:
    if changed := [
        key for key in present if key not in _COVERED and stored.get(key) != present[key]
    ]:
        raise InputError(
            f"The checkpoint's run differs from this one in: {', '.join(changed)}. To resume it, "
            "use its settings, model and data. To start anew, drop --ckpt_path."
        )


def as_flags(stored: dict[str, Any]) -> dict[str, object]:
    """The run's settings as flags' defaults. Consent to remote code is never passed on."""
    data = {field.name: stored[field.name] for field in fields(Settings) if field.name != "classes"}
    data["group_column"] = data["group_column"] or "none"
    return {**{f"data.{name}": value for name, value in data.items()}, "model.l2": stored["l2"]}


def find_checkpoint(path: str | Path) -> tuple[Path, dict[str, Any]]:
    """`path` itself, or the newest checkpoint of the run in that folder, and its settings."""
    path = Path(path)
    found = [path] if path.is_file() else [*path.glob("checkpoints/*.ckpt"), *path.glob("*.ckpt")]
    if not found:
        raise InputError(
            f"There is no checkpoint at {path}. --ckpt_path takes a .ckpt file or a run's folder."
        )
    newest = max(found, key=lambda file: file.stat().st_mtime_ns)
    try:
        checkpoint = dict(torch.load(newest, map_location="cpu", weights_only=True))
    except Exception as error:  # A damaged pickle fails in every possible way.
        raise InputError(
            f"{newest} is not a checkpoint, or is damaged. Check --ckpt_path, or drop it."
        ) from error
    return newest, stored_settings(checkpoint)
