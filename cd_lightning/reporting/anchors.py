"""anchor.json: how well an LLM answers a dataset's question."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cd_lightning.base.errors import Notice
from cd_lightning.base.files import write_together
from cd_lightning.base.plain import from_plain, reading_stored, stored_json

FORMAT = 1
ANCHOR, ANSWERS = "anchor.json", "answers.csv"


@dataclass(frozen=True)
class Source:
    """What makes a concept: one file may hold several."""

    dataset: str
    subset: str | None = None
    label_column: str | None = None
    text_column: str | None = None
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, flags: Any, classes: Sequence[str]) -> "Source":
        """`flags` are a run's settings or options."""
        columns = (flags.label_column, flags.text_column)
        return cls(flags.dataset, flags.subset, *columns, tuple(classes))


@dataclass(frozen=True)
class Anchor:
    """`answers` and their counts go with the classes. An unreadable reply counts as not right.

    Attributes:
        n_asked: The distinct questions that had no kept answer.
        interval: Wilson's, of 95%.
        majority: The share of the commonest label.
        auc: Of a local LLM's odds between two answers. A leaning to one of them does not lower it.
    """

    llm: str
    source: Source
    template: str
    answers: list[str]
    n_rows: int
    n_asked: int
    n_unreadable: int
    answer_counts: list[int]
    accuracy: float
    interval: list[float]
    majority: float
    auc: float | None
    settings: dict[str, Any]
    warnings: list[Notice]


def write_anchor(folder: Path, anchor: Anchor, answers: bytes) -> None:
    write_together(folder, {ANSWERS: answers, ANCHOR: stored_json(FORMAT, asdict(anchor))})


def load_anchor(folder: Path) -> Anchor:
    with reading_stored(folder / ANCHOR, FORMAT) as content:
        return from_plain(Anchor, content)
