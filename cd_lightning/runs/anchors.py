"""anchor.json: how well an LLM answers a dataset's question."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cd_lightning.base.files import write_together
from cd_lightning.config.errors import Notice
from cd_lightning.runs.formats import from_plain, reading_stored, stored_json

ANCHOR, ANSWERS = "anchor.json", "answers.csv"


@dataclass(frozen=True)
class Concept:
    """What is probed for: a dataset's columns and classes. One file may hold several concepts."""

    dataset: str
    subset: str | None = None
    label_column: str | None = None
    text_column: str | None = None
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Any, classes: Sequence[str]) -> "Concept":
        """The source that a run's settings name."""
        columns = (", ".join(settings.label_columns) or None, settings.text_column)
        return cls(settings.dataset, settings.subset, *columns, tuple(classes))


@dataclass(frozen=True)
class Anchor:
    """An LLM's answers to a dataset's question, scored. An unreadable reply counts as not right.

    Attributes:
        answers: Like `answer_counts`, one for each class.
        n_asked: The distinct questions that had no kept answer.
        interval: Wilson's, of 95%.
        majority: The share of the commonest label.
        auc: Of a local LLM's odds between two answers. A leaning to one of them does not lower it.
    """

    llm: str
    source: Concept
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
    write_together(folder, {ANSWERS: answers, ANCHOR: stored_json("anchor", asdict(anchor))})


def load_anchor(folder: Path) -> Anchor:
    with reading_stored(folder / ANCHOR, "anchor") as content:
        return from_plain(Anchor, content)
