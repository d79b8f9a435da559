"""Finds the files that a report is made from."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from cd_lightning.config.errors import InputError
from cd_lightning.reporting.study.authors import is_authors_file
from cd_lightning.runs.anchors import ANCHOR
from cd_lightning.runs.files import RESULTS
from cd_lightning.runs.traces import TRACE


def result_files(places: Sequence[str | Path]) -> list[Path]:
    """The results in some places, each once. A place is a file, or a folder of any depth."""
    by_real_path = {path.resolve(): path for place in places for path in _files(place)}
    return list(by_real_path.values())


def _files(place: str | Path) -> list[Path]:
    path = Path(place).expanduser()
    if not path.exists():
        raise InputError(f"There is no folder or file {path}. Pass one such as lightning_logs.")
    found = [path] if path.is_file() else list(_walk(path))
    if not found:
        raise InputError(
            f"{path} holds no finished run, no trace, no anchor, and no file of the authors' code."
        )
    return found


def _walk(top: Path) -> Iterator[Path]:
    """The results under a folder. Hidden ones, such as a sweep's unfinished cells, are skipped."""
    seen = set()
    for folder, inner, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # A symbolic link has led here again.
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        for name in sorted(names):
            path = Path(folder, name)
            is_ours = name in (RESULTS, TRACE, ANCHOR)
            if is_ours or (path.suffix == ".json" and is_authors_file(path)):
                yield path
