"""A run's result as users get it: the record, with its table, its picture and its summary."""

import os
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from cd_lightning.data.table import Table
from cd_lightning.reporting.methods import run_methods
from cd_lightning.reporting.terminal import brief
from cd_lightning.reporting.trace_result import Trace
from cd_lightning.runs.files import RESULTS, read_run
from cd_lightning.runs.layout import keys_of, layer_columns, statistics_of
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.traces import TRACE, read_trace

if TYPE_CHECKING:
    import torch
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from cd_lightning.reporting.predicting import KeptProbes


class Result(RunRecord):
    """A concept-depth curve and its points.

    Each key of results.json is an attribute, such as `accuracy`, `peak`, `verdict` or `causal`.
    """

    rows_in_memory: Table | None = None
    _probes: "KeptProbes | None" = None

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` look up attributes on an instance that has no fields yet.
        keys = keys_of(self) if "curves" in vars(self) else {}
        if name not in keys:
            raise AttributeError(f"A result has no {name}.")
        return keys[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *keys_of(self)]

    @property
    def statistics(self) -> SimpleNamespace:
        """All that comes from resamples and controls: intervals, tests and the verdict."""
        return SimpleNamespace(**statistics_of(self))

    @property
    def methods(self) -> str:
        """What the run did, as a paragraph for a paper's methods."""
        return run_methods(self)

    def to_dataframe(self) -> "DataFrame":
        """A row per layer, with the columns of layers.csv."""
        from pandas import DataFrame

        return DataFrame(layer_columns(self)).astype(dict.fromkeys(self.metrics, float))

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draws curve.png's picture, on a figure of its own or into `ax`."""
        from cd_lightning.reporting.plot import curve_figure

        return curve_figure(self, ax)

    def predict(
        self,
        texts: Any,
        *,
        layer: int | None = None,
        false_positive_rate: float | None = None,
        llm: Any = None,
        tokenizer: Any = None,
        device: "str | torch.device | None" = None,
        progress: bool = True,
        **options: Any,
    ) -> "DataFrame":
        """Applies one layer's probe to new rows, and gives the table that `predict` writes.

        Args:
            texts: A list of texts; a DataFrame, a Dataset or a dictionary with the columns of the
                run's template; or anything that `--data.dataset` takes.
            layer: By default `predict_layer`.
            false_positive_rate: With two labels, the share of negative rows that may be predicted
                as positive. The threshold for it is chosen on the run's own rows, out of fold.
            llm: The run's LLM, if it has moved, or was a model in memory that is gone.
            tokenizer: That of a model in memory.
            device: By default a GPU, if there is one.
            progress: Whether to show progress bars.
            **options: Any `--data.*` flag that `predict` takes, such as `text_column`.
        """
        from pandas import DataFrame

        from cd_lightning.reporting.predicting import KeptProbes  # Slow to import.

        probes = self._probes or KeptProbes.from_folder(self)
        self.keep_probes(probes)
        rows = self.rows_in_memory
        found = probes.predict(
            texts, rows, layer, false_positive_rate, llm, tokenizer, device, progress, options
        )
        return DataFrame(found.columns)

    def steer(
        self, model: Any, *, layer: int, towards: object, strength: float = 1.0
    ) -> AbstractContextManager[None]:
        """A context in which `model` adds a label's direction to one layer's output, at all tokens.

        The direction leads from the other labels' mean state to that of `towards`, and `strength`
        counts in its length. The run must have read the residual stream.
        """
        from cd_lightning.interventions.steering import steering

        return steering(self, model, layer, str(towards), strength)

    def keep_rows(self, table: Table) -> None:
        """Keeps rows that exist only in memory, since `transfer` and `predict` read them again."""
        cells = [table.values(at) for at in range(len(table.columns))]
        vars(self)["rows_in_memory"] = replace(table, cells=cells)

    def keep_probes(self, probes: "KeptProbes") -> None:
        """Keeps the trained probes for `predict`, since a run need not have a folder."""
        vars(self)["_probes"] = probes

    def __repr__(self) -> str:
        return brief(self)

    def _repr_html_(self) -> str:
        from cd_lightning.reporting.notebook import as_html

        return as_html(self)


def load(run_dir: str | os.PathLike[str]) -> Result | Trace:
    """What `fit`, `test` or `trace` saved, from its folder, its results.json or its trace.json."""
    path = Path(run_dir).expanduser()
    if path.name == TRACE or ((path / TRACE).is_file() and not (path / RESULTS).is_file()):
        return read_trace(path, Trace)
    return load_result(path)


def load_result(run_dir: str | os.PathLike[str]) -> Result:
    """The result of a `fit` or a `test`, from its folder or its results.json."""
    return read_run(run_dir, Result)
