"""cell.json: the names that a sweep's file gave to a run."""

from dataclasses import asdict, dataclass
from pathlib import Path

from cd_lightning.base.files import write_whole
from cd_lightning.base.plain import from_plain, reading_stored, stored_json

FORMAT = 1
CELL = "cell.json"


@dataclass(frozen=True)
class CellNames:
    """As they were typed, which a folder's name cannot always be. None where none was given."""

    model: str | None = None
    dataset: str | None = None
    variant: str | None = None

    def write(self, folder: Path) -> None:
        write_whole(folder / CELL, stored_json(FORMAT, asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "CellNames":
        if not (folder / CELL).is_file():
            return cls()
        with reading_stored(folder / CELL, FORMAT) as content:
            return from_plain(cls, content)
