"""What all figures share: colours, panels, legends, and their files."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cd_lightning.base.records import Band

# Okabe and Ito's, less the yellow, which is faint on white. Dashes and marks differ too, for print.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2))
MARKS = "os^Dv<>PX"
WIDTH, COLUMN = 6.9, 3.3  # Inches: a page of two columns, and one of them.
SMALLEST = 7  # Points: the least that publishers take.
DPI = 300
Item = TypeVar("Item")
_SETTINGS = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": SMALLEST,
    "ytick.labelsize": SMALLEST,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.3,
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
    "text.parse_math": False,
}


class NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot, which would keep every one alive."""

    def _repr_png_(self) -> bytes:
        with house_style():
            return Picture("", "", self).rendered("png", 170)


@dataclass(frozen=True)
class Picture:
    """A figure with its caption, and the `name` of its files."""

    name: str
    caption: str
    figure: Figure

    def rendered(self, kind: str, dpi: int = DPI) -> bytes:
        content = io.BytesIO()
        undated = {"CreationDate": None} if kind == "pdf" else None
        self.figure.savefig(content, format=kind, dpi=dpi, metadata=undated)
        self.figure.set_layout_engine("none")  # Laying out is half of the time, and is done.
        return content.getvalue()


@dataclass(frozen=True)
class LineStyle:
    number: int

    @property
    def colour(self) -> str:
        return COLOURS[self.number % len(COLOURS)]

    @property
    def dashes(self) -> tuple[float, ...]:
        return DASHES[self.number % len(DASHES)]

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": (0, self.dashes) if self.dashes else "-"}

    @property
    def mark(self) -> dict[str, Any]:
        return {"color": self.colour, "marker": MARKS[self.number % len(MARKS)]}


def styles_for(names: Iterable[str]) -> dict[str, LineStyle]:
    return {name: LineStyle(number) for number, name in enumerate(dict.fromkeys(names))}


@contextmanager
def house_style() -> Iterator[None]:
    """Draws in our style, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        yield


def panels(count: int, most: int, height: float, **shared: Any) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, in rows of at `most` that many, each `height` inches high."""
    rows = math.ceil(count / most)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(WIDTH, rows * height + 0.7), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def pages(
    name: str, items: Sequence[Item], most: int, even: bool = True
) -> Iterator[tuple[str, Sequence[Item]]]:
    """Shares of what one figure would draw, each small enough for a page, with their names."""
    count = math.ceil(len(items) / most)
    for number in range(count):
        start, stop = (n * len(items) // count if even else n * most for n in (number, number + 1))
        own = items[start:stop]
        yield f"{name}-{number + 1}" if count > 1 else name, own


def folded(text: str, width: int = 32) -> str:
    return textwrap.fill(text, width, max_lines=3, placeholder="…", break_on_hyphens=False)


def add_legend(figure: Figure, looks: Mapping[str, Mapping[str, Any]]) -> None:
    """Adds a legend. matplotlib's own would leave out a name that begins with an underscore."""
    handles = [Line2D([], [], **look) for look in looks.values()]
    names = [folded(name, 50) for name in looks]
    longest = max(len(line) for name in names for line in name.splitlines() or [""])
    columns = max(1, min(len(names), 110 // (longest + 8)))
    legend = figure.legend(
        handles, ["?"] * len(names), loc="outside upper center", ncols=columns, handlelength=3
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def heights(values: Sequence[float | None]) -> list[float]:
    return [math.nan if each is None else each for each in values]


def edges(band: Band) -> tuple[list[float], list[float]]:
    """A band's lower and upper line."""
    low, high = ([each[end] if each else math.nan for each in band] for end in (0, 1))
    return low, high
