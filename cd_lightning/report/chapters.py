"""What an experiment can add to a report beyond its part of a run: results, figures and tables."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cd_lightning.base.style import Picture
from cd_lightning.experiments import experiments
from cd_lightning.report.figures import Pens
from cd_lightning.report.study import Named, Run, Study
from cd_lightning.report.tables import Table
from cd_lightning.runs.parts import SectionText


@dataclass(frozen=True)
class FileKind:
    """A kind of result file. `words` can follow "holds no"."""

    words: str
    is_one: Callable[[Path], bool]
    read: Callable[[Path], Named]


@dataclass(frozen=True, kw_only=True)
class Section(SectionText):
    """What an experiment has found in one result: a sentence with its evidence.

    Attributes:
        draw: Makes the figure. Figures are large, so only one exists at a time.
        is_narrow: Whether the figure is as wide as one column of a paper, and not two.
    """

    source: Named
    draw: Callable[[], Picture]
    tables: Sequence[Table] = ()
    is_narrow: bool = False


@dataclass(frozen=True)
class Report:
    """A report's contents, which the chapters add to.

    Attributes:
        projected: The runs whose states the user has asked to see.
        pictures: Iterables that draw lazily. They stand before the heat map, and `last_pictures`
            after all others.
    """

    study: Study
    pens: Pens
    projected: Sequence[Run]
    notes: list[str]
    tables: list[Table]
    sections: list[Section] = field(default_factory=list)
    pictures: list[Iterable[Picture]] = field(default_factory=list)
    last_pictures: list[Iterable[Picture]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Chapter:
    """An experiment's share of a report.

    Attributes:
        add_to: Adds its sections, figures, tables and notes.
        kinds: The result files that it reads.
        tidied: Changes the study once all is named, as by leaving out repeats.
    """

    add_to: Callable[[Report], None]
    kinds: Sequence[FileKind] = ()
    tidied: Callable[[Study], Study] = lambda study: study


def chapters() -> list[Chapter]:
    return [each.chapter() for each in experiments() if each.chapter]
