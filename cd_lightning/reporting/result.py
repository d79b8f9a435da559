"""A run's result as users get it: the record, with its table, its picture and its summary."""

import os
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cd_lightning.data.table import Table
from cd_lightning.reporting.terminal import brief
from cd_lightning.runs.files import read_run
from cd_lightning.runs.record import RunRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Result(RunRecord):
    """A concept-depth curve and its points. Each list of numbers has one per layer.

    Each curve, point and statistic is an attribute, such as `accuracy`, `peak` or `verdict`.
    """

    rows_in_memory: Table | None = None

    def to_dataframe(self) -> "DataFrame":
        """A row per layer, with the columns of layers.csv."""
        from pandas import DataFrame

        return DataFrame(self.by_layer()).astype(dict.fromkeys(self.curves, float))

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draws curve.png's picture, on a figure of its own or into `ax`."""
        from cd_lightning.reporting.plot import curve_figure

        return curve_figure(self, ax)

    def steer(
        self, model: Any, *, layer: int, towards: object, strength: float = 1.0
    ) -> AbstractContextManager[None]:
        """A context in which `model` adds a label's direction to one layer's output, at all tokens.

        The direction leads from the other labels' mean state to that of `towards`, and `strength`
        counts in its length. The run must have read the residual stream.
        """
        from cd_lightning.runs.steering import steering

        return steering(self, model, layer, str(towards), strength)

    def keep_rows(self, table: Table) -> None:
        """Holds on to rows that no file has, since `transfer` reads them again."""
        cells = [table.values(at) for at in range(len(table.columns))]
        vars(self)["rows_in_memory"] = replace(table, cells=cells)

    def __repr__(self) -> str:
        return brief(self)

    def _repr_html_(self) -> str:
        from cd_lightning.reporting.notebook import as_html

        return as_html(self)


def load(run_dir: str | os.PathLike[str]) -> Result:
    """The result of a `fit` or a `test`, from its folder or its results.json."""
    return read_run(run_dir, Result)
