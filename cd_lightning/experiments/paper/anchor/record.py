"""anchor.json: how well an LLM answers a dataset's question."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cd_lightning.base.files import write_together
from cd_lightning.config.errors import Notice
from cd_lightning.report.study import Concept
from cd_lightning.runs.formats import from_plain, reading_stored, stored_json

ANCHOR = "anchor.json"
ANSWERS = "answers.csv"


@dataclass(frozen=True)
class Anchor:
    """An LLM's answers to a dataset's question, scored. An unreadable reply counts as wrong.

    Attributes:
        answers: The answer for each class. `answer_counts` says how often each was given.
        n_asked: The number of distinct questions that had no stored answer.
        interval: Wilson's 95% interval of the accuracy.
        majority: The share of the commonest label.
        auc: The AUC of a local LLM's odds between two answers. A bias towards one answer does not
            lower it.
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
