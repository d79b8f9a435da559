"""cell.json: the names that a sweep's file gave to a run."""

from dataclasses import asdict, dataclass
from pathlib import Path

from cd_lightning.base.files import write_whole
from cd_lightning.runs.formats import from_plain, reading_stored, stored_json

CELL = "cell.json"


@dataclass(frozen=True)
class CellNames:
    """A sweep cell's names as typed, which a folder's name may not keep. None if not given."""

    model: str | None = None
    dataset: str | None = None
    variant: str | None = None

    def write(self, folder: Path) -> None:
        write_whole(folder / CELL, stored_json("cell", asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "CellNames":
        if not (folder / CELL).is_file():
            return cls()
        with reading_stored(folder / CELL, "cell") as content:
            return from_plain(cls, content)
