"""Atomic file writes, scratch folders, checksums and free disk space."""

import hashlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cd_lightning.config.errors import InputError

ABANDONED_SECONDS = 600
SCRATCH = "scratch"
SCRATCH_PREFIX = "run-"


def write_whole(path: Path, content: bytes, durable: bool = False) -> None:
    """Writes a file beside `path` and renames it, so that no reader ever meets half a file."""
    write_together(path.parent, {path.name: content}, durable)


def write_together(folder: Path, files: dict[str, bytes], durable: bool = True) -> None:
    """Writes files that belong together, and renames none into place until all are written.

    The last file is removed first and put in place last, so whenever it exists, the others are of
    the same write. `durable` files are synced to disk, and so outlast a power cut.
    """
    partials = {name: folder / f".{uuid.uuid4().hex}.partial" for name in files}
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for name, content in files.items():
                with partials[name].open("wb") as file:
                    file.write(content)
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
            if len(files) > 1:
                last_name = list(files)[-1]
                (folder / last_name).unlink(missing_ok=True)
            for name, partial in partials.items():
                os.replace(partial, folder / name)
        finally:
            for partial in partials.values():
                partial.unlink(missing_ok=True)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turns an OSError into an InputError which says that `folder` cannot be written to."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Make room there, or choose a folder "
            "that you can write to, and run the same command again."
        ) from error


def unreadable(path: Path, error: OSError) -> InputError:
    """The error to raise for a file that could not be read."""
    return InputError(
        f"Cannot read {path}: {error.strerror}. The file is left as it is. Check the disk and the "
        "limit on open files, and run the same command again."
    )


@contextmanager
def scratch_folder(cache_dir: Path) -> Iterator[Path]:
    """A temporary folder in the cache: for offloaded weights, or states that are not to be kept."""
    with writing_to(cache_dir / SCRATCH):
        (cache_dir / SCRATCH).mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=cache_dir / SCRATCH)
    with folder as path:
        yield Path(path)


def remove_abandoned(folder: Path) -> None:
    """Removes the half-written files of killed runs, but not recent ones: a run may be live."""
    for partial in folder.glob(".*.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_SECONDS:
                partial.unlink()


def disk_of(folder: Path) -> tuple[int, int]:
    """The device number and the free bytes of the disk where `folder` is, or will be."""
    folder = folder.absolute()
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    return existing.stat().st_dev, shutil.disk_usage(existing).free


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
