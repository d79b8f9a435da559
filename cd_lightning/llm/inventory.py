"""What a cache holds, and its removal. This imports no torch, so that it answers at once."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from cd_lightning.base.errors import InputError
from cd_lightning.base.files import remove_abandoned, write_whole, writing_to
from cd_lightning.llm import shards

STATES, HASHES, SCRATCH = "states", "hashes", "scratch"
_TEMPORARY = "run-"
SPEC, USE = "spec.json", "use.json"


@dataclass(frozen=True)
class Entry:
    """The states of one LLM in one setting. `llm` is the name by which it was last used."""

    folder: Path
    llm: str
    spec: dict[str, Any]
    prompts: int
    size: int
    last_used: float


def user_folder() -> Path:
    return platformdirs.user_cache_path("cd_lightning")


def cache_root(given: str | Path | None) -> Path:
    return Path(given or os.environ.get("CD_LIGHTNING_CACHE") or user_folder()).expanduser()


def note_use(folder: Path, llm: str) -> None:
    """Records the LLM's name for the listing, and tidies up after killed runs."""
    remove_abandoned(folder)
    with suppress(InputError):  # A full or read-only cache still serves what it has.
        write_whole(folder / USE, json.dumps({"llm": llm}).encode())


def entries(root: Path) -> list[Entry]:
    """The most recently used come first. Only folders that are named as ours are counted."""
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


@contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """For offloaded weights, or states that no later run may use."""
    with writing_to(root / SCRATCH):
        (root / SCRATCH).mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=_TEMPORARY, dir=root / SCRATCH)
    with folder as path:
        yield Path(path)


def scratch_size(root: Path) -> int:
    """A run removes its own scratch folders, unless it is killed."""
    size = 0
    for path in (root / SCRATCH).glob(f"{_TEMPORARY}*/**/*"):
        with suppress(OSError):
            size += path.stat().st_size if path.is_file() else 0
    return size


def remove_scratch(root: Path) -> int:
    """Gives the bytes that were freed."""
    size = scratch_size(root)
    for folder in (root / SCRATCH).glob(f"{_TEMPORARY}*"):
        shutil.rmtree(folder, ignore_errors=True)
    return size - scratch_size(root)


def _entry(folder: Path) -> Entry:
    prompts = size = 0
    last_used = 0.0
    for path in folder.glob("*"):
        with suppress(OSError, shards.DamagedError):  # A run may be at work here.
            status = path.stat()
            size, last_used = size + status.st_size, max(last_used, status.st_mtime)
            if path.match(shards.PATTERN):
                prompts += shards.open_shard(path).rows
    llm = str(_json(folder / USE).get("llm", "?"))
    return Entry(folder, llm, _json(folder / SPEC), prompts, size, last_used)


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
