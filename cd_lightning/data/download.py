"""Finds a dataset's file in the data folder, or downloads it there."""

import logging
from dataclasses import dataclass
from pathlib import Path

from cd_lightning.base.files import file_sha256, write_whole, writing_to
from cd_lightning.config.errors import InputError, described

TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """A dataset's file and its address.

    Attributes:
        terms: What the user is told before the download.
        from_parquet: Whether the address has a Parquet file, which is kept as JSON Lines.
    """

    file: str
    url: str
    sha256: str | None
    terms: str = ""
    from_parquet: bool = False


def fetch_dataset(download: Download, folder: Path) -> Path:
    """The path of a dataset's file, downloaded if missing, and verified if it has a checksum."""
    path = folder / download.file
    if not path.is_file():
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            _download(download, path)
        except (OSError, ValueError) as error:  # A wrong checksum is a ValueError in pooch.
            as_format = ""
            if download.from_parquet:
                as_format = ', as JSON Lines with the keys "text" and "label"'
            raise InputError(
                f"{download.file} is not in {folder}, and its download failed: {described(error)}."
                f"\nGet it from {download.url}\n"
                f"and save it as {path}{as_format}. Or name its folder with --data.data_dir."
            ) from error
    elif download.sha256 and file_sha256(path) != download.sha256:
        raise InputError(
            f"{path} is not the paper's file: its SHA-256 should be {download.sha256}. "
            f"Move it away, and the right one is downloaded from {download.url}"
        )
    return path


def _download(download: Download, path: Path) -> None:
    import pandas  # Both are slow to import, and needed once.
    import pooch

    if download.terms:
        log.warning(download.terms)
    name = f"{path.stem}.parquet" if download.from_parquet else path.name
    downloader = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)
    retrieved = Path(
        pooch.retrieve(download.url, download.sha256, name, path.parent, downloader=downloader)
    )
    if download.from_parquet:
        try:
            rows = pandas.read_parquet(retrieved).to_json(orient="records", lines=True)
        finally:
            retrieved.unlink()
        write_whole(path, rows.encode())
