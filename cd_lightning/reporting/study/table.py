"""A table as CSV, Markdown, LaTeX and plain text. Users' text stays text in each."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from cd_lightning.config.wording import aligned, shown
from cd_lightning.data.writers import Cell, as_csv

_LATEX = {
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
_PAGE_ROWS, _FLOATS = 40, 10  # LaTeX holds only so many floats that wait for a page.


@dataclass(frozen=True)
class Table:
    """A table, and the `name` of its files. The CSV has every digit, and the others three."""

    name: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]

    @property
    def sides(self) -> str:
        """Text stands on the left of its column, and numbers on the right."""
        columns = ([row[at] for row in self.rows] for at in range(len(self.header)))
        return "".join("<" if any(isinstance(c, str) for c in each) else ">" for each in columns)

    def cells(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The header and the rows, as text."""
        rows = ([_worded(cell, escape) for cell in row] for row in self.rows)
        return [list(map(escape, self.header)), *rows]

    def as_text(self) -> list[str]:
        return aligned(self.cells(lambda text: shown(text, 60)), self.sides)

    def files(self) -> dict[str, bytes]:
        columns = {name: [row[at] for row in self.rows] for at, name in enumerate(self.header)}
        assert len(columns) == len(self.header), "two columns have one name"
        return {
            f"{self.name}.csv": as_csv(columns),
            f"{self.name}.md": self._markdown().encode(errors="replace"),
            f"{self.name}.tex": self._latex().encode(errors="replace"),
        }

    def _markdown(self) -> str:
        header, *rows = self.cells(_for_markdown)
        rule = [{"<": ":--", ">": "--:"}[side] for side in self.sides]
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        return "\n".join([_for_markdown(self.caption), "", *lines, ""])

    def _latex(self) -> str:
        header, *rows = (" & ".join(row) + r" \\" for row in self.cells(_for_latex))
        columns = self.sides.replace("<", "l").replace(">", "r")
        fitted = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        lines = ["% Needs the packages booktabs and graphicx."]
        # A float for each page's worth of rows, since longtable does not work in two columns.
        for start in range(0, len(rows), _PAGE_ROWS):
            caption = rf"\caption{{{_for_latex(self.caption)}}}\label{{tab:{self.name}}}"
            lines += [r"\begin{table*}[tp]", r"\centering\small", fitted]
            lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule"]
            lines += [*rows[start : start + _PAGE_ROWS], r"\bottomrule", r"\end{tabular}}"]
            lines += [rf"\par Table~\ref{{tab:{self.name}}}, continued." if start else caption]
            lines += [
                r"\end{table*}",
                *[r"\clearpage"] * (start % (_FLOATS * _PAGE_ROWS) == 0 < start),
            ]
        return "\n".join([*lines, ""])


def _worded(cell: Cell, escape: Callable[[str], str]) -> str:
    if isinstance(cell, str):
        return escape(cell)
    return "" if cell is None else f"{cell:z.3f}" if isinstance(cell, float) else f"{cell:,}"


def _for_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", shown(text, len(text)))


def _for_latex(text: str) -> str:
    """pdflatex stops at a letter outside Latin-1, so that is written as its code point."""
    plain = (c if c < "\u0100" else f"U+{ord(c):04X}" for c in shown(text, len(text)))
    return "".join(_LATEX.get(each, each) for each in plain)
