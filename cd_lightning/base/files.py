"""Files that appear whole or not at all, and their checksums."""

import hashlib
import os
import uuid
from pathlib import Path

from cd_lightning.base.errors import InputError


def write_whole(path: Path, content: bytes) -> None:
    """Write beside `path` and rename, so that no reader ever meets half a file."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. "
            "Make room there, or choose a folder that you can write to."
        ) from error


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
