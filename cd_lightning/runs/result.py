"""A run's result as users get it: the record, with its table, its picture and its summary."""

import base64
import os
from dataclasses import replace
from html import escape
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from cd_lightning.config.errors import Notice
from cd_lightning.data.table import Table
from cd_lightning.experiments import experiments
from cd_lightning.runs.conclusion import cautions, conclusion
from cd_lightning.runs.files import METHODS, RESULTS, read_run
from cd_lightning.runs.layout import keys_of, layer_columns, statistics_of
from cd_lightning.runs.methods import run_methods
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.score_tables import point_notes, point_table
from cd_lightning.runs.severity import gravest_first
from cd_lightning.runs.terminal import account, brief, findings, split_sizes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Result(RunRecord):
    """A concept-depth curve and its points.

    Each key of results.json is an attribute, such as `accuracy`, `peak` or `verdict`.
    The experiments add methods, which docs/guides/python.md lists.

    Attributes:
        rows_in_memory: The run's rows, if they have no file.
        kept_probes: The trained probes, since a run need not have a folder.
    """

    rows_in_memory: Table | None = None
    kept_probes: Any = None

    def __getattr__(self, name: str) -> Any:
        if name in _methods():
            return _methods()[name].__get__(self)
        # `copy` and `pickle` look up attributes on an instance that has no fields yet.
        keys = keys_of(self) if "curves" in vars(self) else {}
        if name not in keys:
            raise AttributeError(f"A result has no {name}.")
        return keys[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *keys_of(self), *_methods()]

    @property
    def statistics(self) -> SimpleNamespace:
        """All that comes from resamples and controls: intervals, tests and the verdict."""
        return SimpleNamespace(**statistics_of(self))

    @property
    def methods(self) -> str:
        """What the run did, as a paragraph for a paper's methods. A saved run has it as written."""
        if self.folder and (self.folder / METHODS).is_file():
            return (self.folder / METHODS).read_text("utf-8", "replace").rstrip("\n")
        return run_methods(self)

    def to_dataframe(self) -> "DataFrame":
        """A row per layer, with the columns of layers.csv."""
        from pandas import DataFrame

        return DataFrame(layer_columns(self)).astype(dict.fromkeys(self.metrics, float))

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draws curve.png's picture, on a figure of its own or into `ax`."""
        from cd_lightning.runs.figure import curve_figure

        return curve_figure(self, ax)

    def keep_rows(self, table: Table) -> None:
        """Keeps rows that exist only in memory, since `transfer` and `predict` read them again."""
        cells = [table.values(at) for at in range(len(table.columns))]
        self.rows_in_memory = replace(table, cells=cells)

    def __repr__(self) -> str:
        return brief(self)

    def _repr_html_(self) -> str:
        head, *points = point_table(self)
        return notebook_html(
            f"<strong>{escape(self.title)}</strong>: {split_sizes(self)}",
            [conclusion(self)],
            cautions(self),
            image_html(self.plot(), 480, "The test scores of every layer"),
            f"<table>{_row('th', head)}{''.join(_row('td', cells) for cells in points)}</table>",
            _paragraph(point_notes(self) + findings(self)),
            _paragraph(account(self.settings, self.data)),
        )


def _methods() -> dict[str, Any]:
    return {name: method for each in experiments() for name, method in each.methods.items()}


def load(run_dir: str | os.PathLike[str]) -> Any:
    """Opens a saved `Result` or `Trace`, from its folder or its JSON file."""
    path = Path(run_dir).expanduser()
    for kind in (each.record for each in experiments() if each.record):
        is_in_folder = (path / kind.file).is_file() and not (path / RESULTS).is_file()
        if path.name == kind.file or is_in_folder:
            return kind.read(path / kind.file if is_in_folder else path)
    return load_result(path)


def load_result(run_dir: str | os.PathLike[str]) -> Result:
    """The result of a `fit` or a `test`, from its folder or its results.json."""
    return read_run(run_dir, Result)


def notebook_html(title: str, answer: list[str], warnings: list[Notice], *rest: str) -> str:
    """A result as a notebook shows it. `title` and the `rest` are HTML already."""
    messages = (escape(each.message) for each in gravest_first(warnings))
    parts = [
        f"<p>{title}</p>",
        _paragraph(answer),
        *(f"<p><strong>Warning:</strong> {message}</p>" for message in messages),
        *rest,
    ]
    # Without these classes, Jupyter typesets what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def image_html(figure: Any, width: int, description: str) -> str:
    picture = base64.b64encode(figure._repr_png_()).decode()
    return (
        f'<img src="data:image/png;base64,{picture}" width="{width}" style="max-width:100%" '
        f'alt="{description}">'
    )


def _paragraph(lines: list[str]) -> str:
    return f"<p>{'<br>'.join(map(escape, lines))}</p>"


def _row(tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
