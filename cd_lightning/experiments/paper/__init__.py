"""What only repeats Jin et al. 2025: its anchors, figures and tables, and its authors' files."""

from typing import TYPE_CHECKING

from cd_lightning.experiments import Experiment

if TYPE_CHECKING:
    from cd_lightning.report.chapters import Chapter


def chapter() -> "Chapter":
    from cd_lightning.experiments.paper.report import CHAPTER  # Slow to import.

    return CHAPTER


EXPERIMENT = Experiment(chapter=chapter)
