"""A run's folder."""

from itertools import count
from pathlib import Path

from cd_lightning.base.errors import InputError
from cd_lightning.base.files import disk_of, size_in_words, write_together
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.stored import PROBES, PROJECTION, RESULTS, SCORES, to_json
from cd_lightning.reporting.tables import as_csv

PICTURE = "curve.png"
LEAST_ROOM = 10**6  # About what a small run writes.


def claim_version(logs: Path, prefix: str = "version_") -> int:
    """Makes the next `version_N`. Making it is the claim, so runs that start together differ."""
    if (free := disk_of(logs)[1]) < LEAST_ROOM:
        raise InputError(
            f"Only {size_in_words(free)} are free in {logs}. "
            "Make room, or pass another --trainer.default_root_dir."
        )
    taken = [path.name.removeprefix(prefix) for path in logs.glob(f"{prefix}*")]
    for version in count(max((int(name) for name in taken if name.isdecimal()), default=-1) + 1):
        try:
            (logs / f"{prefix}{version}").mkdir(parents=True)
        except OSError as error:
            if not (logs / f"{prefix}{version}").exists():
                raise InputError(
                    f"Cannot write to {logs}: {error.strerror}. "
                    "Pass another --trainer.default_root_dir."
                ) from error
        else:
            break
    return version


def write_run(folder: Path, result: Result) -> None:
    """results.json comes last, so a folder that has it has the rest."""
    from cd_lightning.reporting.plot import curve_png  # Slow to import.

    files = {
        "layers.csv": as_csv(result.by_layer()),
        SCORES: result.scored,
        PROJECTION: result.projected,
        PICTURE: curve_png(result),
        PROBES: result.exported,
        RESULTS: to_json(result),
    }
    write_together(folder, files)
