"""Sets a table in LaTeX for a paper with two columns, in type of at least 7 points."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from cd_lightning.config.wording import shown

# All lengths are in points.
TYPE_SIZE = 8
LINE = 9.5
TEXT_WIDTH = 450  # ACL's template has 455, and LaTeX's own article 469.
TEXT_HEIGHT = 530  # That article has 550.
LEAST_SIZE = 7  # To which a table is shrunk if it then needs no splitting.
GAP = 6  # Between two columns.
RULES = 26  # The height that a table's rules take, with the space to the next.
KEYS_WIDTH = 280  # The most that the repeated columns take together.
CELL_WIDTH = 130
NARROW_WIDTHS = (CELL_WIDTH, 80, 60, 40)  # At which cells wrap, if that spares splitting.
HEADING_LINES = 2.5  # A long heading widens its column, so as to take about so many lines.
ROW_GAP = 2  # Between rows, so that one of several lines stands apart.
CAPTION_LETTERS = 85  # In a line of a caption.
CAPTION_LINE = 14
FLOATS = 10  # LaTeX holds only so many floats that wait for a page.

# Computer Modern's widths in ems, rounded up. Times is narrower.
_WIDTHS = {
    **dict.fromkeys("il.,:;'![]|", 0.3),
    **dict.fromkeys(" -fj", 0.36),
    **dict.fromkeys("rstI()", 0.42),
    **dict.fromkeys("0123456789acegoz", 0.54),
    **dict.fromkeys("bdhknpquvxy", 0.6),
    **dict.fromkeys("MW", 1.1),
}
_OTHER_WIDTH = 0.88
_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # After a row's end they would be its options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "²": "$^2$",
}
_PIECE = re.compile(r"\(?-?[^ /_-]*[/_-]* *")  # A line may break after each, but not a minus.


@dataclass(frozen=True)
class _Column:
    """A column's cells, the heading first, each broken into lines. `side` is l or r."""

    cells: list[list[str]]
    side: str
    width: float


@dataclass(frozen=True)
class _Block:
    """A tabular that fits a page."""

    lines: list[str]
    height: float


def as_latex(name: str, caption: str, cells: list[list[str]], sides: str, n_keys: int) -> str:
    """The floats of a table. `cells` has the heading and the rows, and `sides` is of "<" and ">".

    A wide table is split into parts, each of which repeats the first `n_keys` columns.
    """
    texts = [list(map(_plain, column)) for column in zip(*cells, strict=True)]
    caption = _plain(caption)
    room = TEXT_HEIGHT - CAPTION_LINE * (1 + math.ceil(len(caption) / CAPTION_LETTERS))
    blocks = [block for part in _parts(texts, sides, n_keys) for block in _blocks(part, room)]

    # Floats, since longtable does not work in two columns.
    lines = ["% Needs the packages booktabs and graphicx."]
    for number, places in enumerate(_packed([block.height for block in blocks], room)):
        lines += [r"\begin{table*}[tp]", r"\centering"]
        lines += [line for at in places for line in blocks[at].lines]
        if number == 0:
            lines.append(rf"\caption{{{_escaped(caption)}}}\label{{tab:{name}}}")
        else:
            lines.append(rf"Table~\ref{{tab:{name}}}, continued.")
        lines.append(r"\end{table*}")
        if number > 0 and number % FLOATS == 0:
            lines.append(r"\clearpage")
    return "\n".join([*lines, ""])


def _parts(texts: Sequence[Sequence[str]], sides: str, n_keys: int) -> list[list[_Column]]:
    """The columns of each part. There is one part if wrapping and a little shrinking allow it."""
    longest_words = [max(map(_width, _PIECE.findall(" ".join(each)))) for each in texts]
    for narrow in NARROW_WIDTHS:
        limits = [min(CELL_WIDTH, max(narrow, word)) for word in longest_words]
        columns = list(map(_column, texts, sides, limits))
        if _span(columns) <= TEXT_WIDTH * TYPE_SIZE / LEAST_SIZE:
            return [columns]
    limits = [_key_limit(texts[:n_keys])] * n_keys + [CELL_WIDTH] * (len(texts) - n_keys)
    columns = list(map(_column, texts, sides, limits))
    keys = columns[:n_keys]
    return [keys + part for part in _even_parts(columns[n_keys:], TEXT_WIDTH - _span(keys))]


def _key_limit(keys: Sequence[Sequence[str]]) -> float:
    """The width at which the repeated columns wrap, so as to leave room for the others."""
    widths = [max(map(_width, texts)) for texts in keys]
    limit = CELL_WIDTH
    while sum(min(limit, width) + GAP for width in widths) > KEYS_WIDTH:
        limit -= 1
    return limit


def _column(texts: Sequence[str], side: str, limit: float) -> _Column:
    """Wraps the cells at `limit`, and the heading at the width of the cells or of its words.

    A line also ends where a cell has a semicolon.
    """
    heading, *body = (text.split("; ") for text in texts)
    widest = max(map(_width, chain(*body, _PIECE.findall(" ".join(heading)))))
    limit = min(limit, max(widest, _width(heading[0]) / HEADING_LINES))
    cells = [[line for each in cell for line in _wrapped(each, limit)] for cell in (heading, *body)]
    width = max(_width(line) for cell in cells for line in cell)
    return _Column(cells, {"<": "l", ">": "r"}[side], width)


def _wrapped(text: str, limit: float) -> list[str]:
    if _width(text) <= limit:
        return [text]
    lines = [""]
    for piece in _PIECE.findall(text):
        is_too_long = _width(piece.rstrip()) > limit
        for unit in list(piece) if is_too_long else [piece]:
            if lines[-1] and _width((lines[-1] + unit).rstrip()) > limit:
                lines.append("")
            lines[-1] += unit
    return [line.strip() for line in lines]


def _even_parts(columns: Sequence[_Column], room: float) -> list[list[_Column]]:
    """The fewest parts that fit into `room`, of about one width."""
    widths = [column.width + GAP for column in columns]
    fewest = len(_packed(widths, room))
    while room > 0 and len(_packed(widths, room - 1)) == fewest:
        room -= 1
    return [[columns[at] for at in part] for part in _packed(widths, room)]


def _packed(sizes: Sequence[float], room: float) -> list[list[int]]:
    """The places of `sizes`, in order, in as few lists as leave each within `room`."""
    packs: list[list[int]] = [[]]
    used = 0.0
    for at, size in enumerate(sizes):
        if packs[-1] and used + size > room:
            packs.append([])
            used = 0.0
        packs[-1].append(at)
        used += size
    return packs


def _blocks(columns: Sequence[_Column], room: float) -> Iterator[_Block]:
    """A tabular for each page's worth of the rows."""
    heading, *rows = zip(*(column.cells for column in columns), strict=True)
    sides = "".join(column.side for column in columns)
    heights = [ROW_GAP + LINE * max(map(len, row)) for row in rows]
    frame = RULES + LINE * max(map(len, heading))
    for places in _packed(heights, room - frame):
        lines = [
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\fontsize{{{TYPE_SIZE}}}{{{LINE}}}\selectfont\setlength\tabcolsep{{{GAP // 2}pt}}%",
            rf"\begin{{tabular}}{{{sides}}}",
            r"\toprule",
            _row(heading, sides, "b"),
            r"\midrule",
            *(rf"{_row(rows[at], sides, 't')}\addlinespace[{ROW_GAP}pt]" for at in places),
            r"\bottomrule",
            r"\end{tabular}}\par\medskip",
        ]
        yield _Block(lines, frame + sum(heights[at] for at in places))


def _row(cells: Sequence[list[str]], sides: str, aligned_at: str) -> str:
    texts = []
    for lines, side in zip(cells, sides, strict=True):
        text = r"\\".join(map(_escaped, lines))
        if len(lines) > 1:
            text = rf"\begin{{tabular}}[{aligned_at}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"
        texts.append(text)
    return " & ".join(texts) + r" \\"


def _span(columns: Sequence[_Column]) -> float:
    return sum(column.width + GAP for column in columns)


def _width(text: str) -> float:
    return TYPE_SIZE * sum(_WIDTHS.get(each, _OTHER_WIDTH) for each in text)


def _plain(text: str) -> str:
    """Letters outside Latin-1 become code points, since pdflatex stops at them."""
    visible = shown(text, len(text))
    return "".join(each if each < "\u0100" else f"U+{ord(each):04X}" for each in visible)


def _escaped(text: str) -> str:
    return text.translate(str.maketrans(_ESCAPES))
