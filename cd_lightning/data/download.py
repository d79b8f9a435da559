"""Finds a dataset's file in the data folder, or downloads it there."""

import hashlib
import http.client
import io
import json
import logging
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cd_lightning.base.errors import InputError
from cd_lightning.base.files import file_sha256, write_whole

TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """A file and its address.

    Attributes:
        terms: What the user is told before the download.
        convert: From the bytes at `url` to those of `file`, where they differ.
        by_hand: How to do that conversion oneself.
    """

    file: str
    url: str
    sha256: str | None
    terms: str = ""
    convert: Callable[[bytes], bytes] | None = None
    by_hand: str = ""


def imdb_download() -> Download:
    return Download(
        "imdb.jsonl",
        "https://huggingface.co/datasets/stanfordnlp/imdb/resolve/main/plain_text/"
        "test-00000-of-00001.parquet",
        sha256=None,
        convert=_parquet_to_json_lines,
        by_hand=', as JSON Lines with the keys "text" and "label"',
    )


def obtain(download: Download, folder: Path) -> Path:
    """The path of the file, which matches its checksum if it has one."""
    path = folder / download.file
    if not path.is_file():
        write_whole(path, _fetch(download, path))
    elif download.sha256 and file_sha256(path) != download.sha256:
        raise InputError(
            f"{path} is not the paper's file: its SHA-256 should be {download.sha256}. "
            f"Move it away, and the right one is downloaded from {download.url}"
        )
    return path


def _fetch(download: Download, path: Path) -> bytes:
    def failure(cause: object) -> InputError:
        return InputError(
            f"{download.file} is not in {path.parent}, and its download failed: {cause}.\n"
            f"Get it from {download.url}\n"
            f"and save it as {path}{download.by_hand}. Or name its folder with --data.data_dir."
        )

    log.info("Downloading %s to %s", download.file, path.parent)
    if download.terms:
        log.warning(download.terms)
    try:
        with urllib.request.urlopen(download.url, timeout=TIMEOUT_SECONDS) as response:
            content: bytes = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise failure(getattr(error, "reason", error)) from error
    if download.sha256 and hashlib.sha256(content).hexdigest() != download.sha256:
        raise failure("what arrived has the wrong checksum")
    try:
        return download.convert(content) if download.convert else content
    except ValueError as error:
        raise failure(error) from error


def _parquet_to_json_lines(content: bytes) -> bytes:
    import pyarrow.parquet  # Slow to import, and needed once.

    try:
        rows = pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
    except (ValueError, OSError) as error:
        raise ValueError("what arrived is not a Parquet file") from error
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
