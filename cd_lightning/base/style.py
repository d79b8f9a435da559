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

# Okabe and Ito's palette without its yellow, which is faint on white, and two more, so that the
# paper's nine models differ. For print, lines also differ in their dashes and marks.
COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000"),
    *("#8A63D2", "#8C8C1E"),
)
DASHES = (
    *((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (9, 2)),
    *((2.2, 3), (1, 1, 1, 3.5), (9, 1.2, 3, 1.2), (1, 3.5)),
)
BLUE, RED, GREY = "#0072B2", "#D55E00", "#555555"
DIVERGING = "RdBu_r"
MARKS = "os^Dv<>PXp"
WIDTH = 6.29  # In inches: the 16 cm of a page with two columns, as in ACL's template.
COLUMN = 3.03  # One of those columns.
COLUMN_LETTERS = 38  # The characters of a title that fit across a column.
PAGE_LETTERS = 92
SMALLEST = 7  # The smallest font size that publishers accept, in points.
DPI = 300
LINE_HEIGHT = 0.15  # Of a legend's row or a footer's line, in inches.
FOOTER_LETTERS = 17  # In an inch.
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
        # Layout takes half of the time, so a second format reuses the first one's.
        self.figure.set_layout_engine("none")
        return content.getvalue()

    def files(self) -> dict[str, bytes]:
        """The figure as PNG and as PDF, by file name."""
        return {f"{self.name}.{kind}": self.rendered(kind) for kind in ("png", "pdf")}


@dataclass(frozen=True)
class LineStyle:
    """The colour, dashes and marker of the line with this `number` in a figure.

    A `pattern` gives it other dashes and another marker in the same colour. No two are alike.
    """

    number: int
    pattern: int | None = None

    @property
    def colour(self) -> str:
        return COLOURS[self.number % len(COLOURS)]

    @property
    def dashes(self) -> tuple[float, ...]:
        pattern = self.number if self.pattern is None else self.pattern
        if pattern < len(DASHES):
            return DASHES[pattern]
        dots = 2 + pattern - len(DASHES)
        return (4, 1.2) + (1, 1.2) * dots

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": (0, self.dashes) if self.dashes else "-"}

    @property
    def mark(self) -> dict[str, Any]:
        number = self.number if self.pattern is None else self.pattern
        return {"color": self.colour, "marker": MARKS[number % len(MARKS)]}


def styles_for(names: Iterable[str]) -> dict[str, LineStyle]:
    return {name: LineStyle(number) for number, name in enumerate(dict.fromkeys(names))}


@contextmanager
def house_style() -> Iterator[None]:
    """Draws in our style, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        yield


def panels(count: int, most: int, height: float, **shared: Any) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels, at `most` so many to a row, each `height` inches high."""
    rows = math.ceil(count / most)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(WIDTH, rows * height + 0.55), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def pages(
    name: str, items: Sequence[Item], most: int, even: bool = True
) -> Iterator[tuple[str, Sequence[Item]]]:
    """Splits a figure's items into pages of at `most` so many. Yields each one's name and items.

    With `even`, the pages are about equally full. Otherwise all but the last are full.
    """
    count = math.ceil(len(items) / most)
    for number in range(count):
        if even:
            start = number * len(items) // count
            stop = (number + 1) * len(items) // count
        else:
            start = number * most
            stop = start + most
        page_name = f"{name}-{number + 1}" if count > 1 else name
        yield page_name, items[start:stop]


def folded(text: str, width: int = 32, lines: int = 3) -> str:
    """Wraps a label to at most so many `lines`."""
    return textwrap.fill(text, width, max_lines=lines, placeholder="…", break_on_hyphens=False)


def add_legend(figure: Figure, looks: Mapping[str, Mapping[str, Any]]) -> None:
    """Adds a legend. matplotlib's own would leave out a name that begins with an underscore."""
    handles = [Line2D([], [], **look) for look in looks.values()]
    names = [folded(name, 50) for name in looks]
    longest = max(len(line) for name in names for line in name.splitlines() or [""])
    columns = max(1, min(len(names), 88 // (longest + 11)))
    legend = figure.legend(
        handles, ["?"] * len(names), loc="outside upper center", ncols=columns, handlelength=3.6
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)
    rows = math.ceil(len(names) / columns)
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * max(0, rows - 2))


def add_footer(figure: Figure, *paragraphs: str) -> None:
    """Writes beneath all panels and any earlier footer. Empty paragraphs are left out."""
    letters = int(FOOTER_LETTERS * figure.get_figwidth())
    lines = [line for each in paragraphs for line in textwrap.wrap(each, letters)]
    if lines:
        earlier = figure.get_supxlabel().splitlines()
        figure.supxlabel("\n".join(earlier + lines), fontsize=SMALLEST)
        figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * len(lines))


def heights(values: Sequence[float | None]) -> list[float]:
    """Scores as matplotlib takes them: a missing one is NaN, which leaves a gap."""
    return [math.nan if each is None else each for each in values]


def edges(band: Sequence[Sequence[float] | None]) -> tuple[list[float], list[float]]:
    """A band's lower and upper line."""
    low = [interval[0] if interval else math.nan for interval in band]
    high = [interval[1] if interval else math.nan for interval in band]
    return low, high
