"""Lists and removes what a cache holds. It imports no torch, so that `cache` starts quickly."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cd_lightning.base.files import (
    SCRATCH,
    SCRATCH_PREFIX,
    remove_abandoned,
    write_whole,
    writing_to,
)
from cd_lightning.config.errors import InputError
from cd_lightning.store import shards

STATES = "states"
SPEC = "spec.json"
USE = "use.json"


@dataclass(frozen=True)
class Entry:
    """The states of one LLM in one setting. `llm` is the name by which it was last used."""

    folder: Path
    llm: str
    spec: dict[str, Any]
    prompts: int
    size: int
    last_used: float


def note_use(folder: Path, llm: str) -> None:
    """Records the LLM's name for the listing, and tidies up after killed runs."""
    remove_abandoned(folder)
    with suppress(InputError):  # A full or read-only cache still serves what it has.
        write_whole(folder / USE, json.dumps({"llm": llm}).encode())


def entries(root: Path) -> list[Entry]:
    """The cache's entries, the most recently used first. Other folders are passed over."""
    folders = [
        folder
        for folder in (root / STATES).glob("v*/*")
        if re.fullmatch(r"v\d+/[0-9a-f]{32}", f"{folder.parent.name}/{folder.name}")
        and folder.is_dir()
    ]
    return sorted(map(_entry, folders), key=lambda entry: -entry.last_used)


def remove(entry: Entry) -> None:
    with writing_to(entry.folder), suppress(FileNotFoundError):
        shutil.rmtree(entry.folder)


def scratch_size(root: Path) -> int:
    """The bytes in scratch folders, which a run removes unless it is killed."""
    size = 0
    for path in (root / SCRATCH).glob(f"{SCRATCH_PREFIX}*/**/*"):
        with suppress(OSError):
            size += path.stat().st_size if path.is_file() else 0
    return size


def remove_scratch(root: Path) -> int:
    """Removes the scratch folders, and gives the bytes that were freed."""
    size = scratch_size(root)
    for folder in (root / SCRATCH).glob(f"{SCRATCH_PREFIX}*"):
        shutil.rmtree(folder, ignore_errors=True)
    return size - scratch_size(root)


def _entry(folder: Path) -> Entry:
    prompts = size = 0
    last_used = 0.0
    for path in folder.glob("*"):
        with suppress(OSError, shards.DamagedError):  # A run may be writing to the folder.
            status = path.stat()
            size += status.st_size
            last_used = max(last_used, status.st_mtime)
            if path.match(shards.PATTERN):
                prompts += shards.open_shard(path).rows
    llm = str(_json(folder / USE).get("llm", "?"))
    return Entry(folder, llm, _json(folder / SPEC), prompts, size, last_used)


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
