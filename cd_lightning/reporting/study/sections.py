"""A part of a report that stands for itself, such as one trace."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from cd_lightning.base.style import Picture
from cd_lightning.reporting.study.table import Table


@dataclass(frozen=True)
class Section:
    """A sentence with its evidence. `name` is that of its figure's files.

    Attributes:
        kind: What the page's links call all such sections.
        draw: Makes the figure. Figures are large, so only one exists at a time.
        warnings: The gravest first.
        remarks: What else to say after the sentence.
        is_narrow: Whether the figure is as wide as one column of a paper, and not two.
    """

    name: str
    kind: str
    title: str
    sentence: str
    draw: Callable[[], Picture]
    warnings: list[str]
    tables: list[Table]
    remarks: Sequence[str] = ()
    is_narrow: bool = False


def numbered(name: str, count: int) -> Iterable[str]:
    """The names of `count` things of a kind: trace, or else trace-1, trace-2 and so on."""
    return [name] if count == 1 else [f"{name}-{number + 1}" for number in range(count)]
