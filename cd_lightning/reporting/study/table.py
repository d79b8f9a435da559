"""A table as CSV, Markdown, LaTeX and plain text, with users' text escaped in each."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from cd_lightning.config.wording import aligned, shown
from cd_lightning.data.writers import Cell, as_csv
from cd_lightning.reporting.study.latex import as_latex


@dataclass(frozen=True)
class Table:
    """A table, and the `name` of its files. The CSV has every digit, and the others three.

    The first `n_keys` columns say what a row is of.
    """

    name: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    n_keys: int = 1

    @property
    def sides(self) -> str:
        """The alignment of each column: "<" for text, and ">" for numbers."""
        columns = ([row[at] for row in self.rows] for at in range(len(self.header)))
        return "".join("<" if any(isinstance(c, str) for c in each) else ">" for each in columns)

    def cells(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The header and the rows, as text."""
        rows = ([_formatted(cell, escape) for cell in row] for row in self.rows)
        return [list(map(escape, self.header)), *rows]

    def as_text(self) -> list[str]:
        return aligned(self.cells(lambda text: shown(text, 60)), self.sides)

    def files(self) -> dict[str, bytes]:
        columns = {name: [row[at] for row in self.rows] for at, name in enumerate(self.header)}
        assert len(columns) == len(self.header), "two columns have one name"
        latex = as_latex(self.name, self.caption, self.cells(), self.sides, self.n_keys)
        return {
            f"{self.name}.csv": as_csv(columns),
            f"{self.name}.md": self._markdown().encode(errors="replace"),
            f"{self.name}.tex": latex.encode(errors="replace"),
        }

    def _markdown(self) -> str:
        header, *rows = self.cells(_for_markdown)
        rule = [{"<": ":--", ">": "--:"}[side] for side in self.sides]
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        return "\n".join([_for_markdown(self.caption), "", *lines, ""])


def _formatted(cell: Cell, escape: Callable[[str], str]) -> str:
    if isinstance(cell, str):
        return escape(cell)
    if cell is None:
        return ""
    return f"{cell:z.3f}" if isinstance(cell, float) else f"{cell:,}"


def _for_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", shown(text, len(text)))
