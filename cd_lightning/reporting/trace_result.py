"""A trace as users get it: the record, with its tables, its figure and its summary."""

import base64
from html import escape
from typing import TYPE_CHECKING

from cd_lightning.analysis.metrics import METRICS
from cd_lightning.config.wording import aligned, counted, shown
from cd_lightning.reporting import terminal
from cd_lightning.reporting.gravity import gravest_first
from cd_lightning.reporting.methods import trace_methods
from cd_lightning.runs.traces import Columns, TraceRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Trace(TraceRecord):
    """Where a concept can be read, and where the LLM takes it from.

    Each key of trace.json is an attribute, such as `gap`, `sentence` or `warnings`.
    """

    @property
    def methods(self) -> str:
        """What the trace did, as a paragraph for a paper's methods."""
        return trace_methods(self)

    def to_dataframe(self) -> "DataFrame":
        """trace.csv: a row for each span and layer."""
        return _frame(self.span_columns())

    @property
    def heads(self) -> "DataFrame":
        """heads.csv: a row for each attention head."""
        return _frame(self.head_columns())

    @property
    def lens(self) -> "DataFrame":
        """lens.csv: a row for each layer."""
        return _frame(self.lens_columns())

    def plot(self) -> "Figure":
        """Draws the figure of trace.png."""
        from cd_lightning.reporting.trace_plot import trace_picture

        return trace_picture(self).figure

    def __repr__(self) -> str:
        return "\n".join([_heading(self), *_ending(self)])

    def _repr_html_(self) -> str:
        picture = base64.b64encode(self.plot()._repr_png_()).decode()  # type: ignore[attr-defined]
        warnings = (escape(each.message) for each in gravest_first(self.warnings))
        return "".join(
            [
                # Without these classes, Jupyter typesets what stands between two dollar signs.
                '<div class="tex2jax_ignore mathjax_ignore">',
                f"<p><strong>{escape(_heading(self))}</strong></p>",
                f"<p>{escape(self.sentence)}</p>",
                *(f"<p><strong>Warning:</strong> {message}</p>" for message in warnings),
                f'<img src="data:image/png;base64,{picture}" width="760" style="max-width:100%" '
                'alt="Probes and patching by span and layer, the lens, and the heads">',
                "</div>",
            ]
        )


def trace_summary(trace: TraceRecord) -> list[str]:
    """What the command prints at its end."""
    lines = ["", _heading(trace), "", *_span_table(trace), ""]
    lines.append(terminal.work(trace.extraction, len(trace.provenance.ranks), "spans"))
    return [*lines, f"Saved in {trace.folder}", "", *_ending(trace)]


def _heading(trace: TraceRecord) -> str:
    rows = (
        f"{counted(trace.n_patched, 'test row')} with twins, in {counted(trace.n_units, 'group')}"
    )
    return f"{trace.title}: {counted(trace.n_layers, 'layer')}, {rows}"


def _ending(trace: TraceRecord) -> list[str]:
    lines = [trace.sentence]
    route = trace.findings
    if route.lack is None and (ends := route.gap.interval_at(0)):
        gap = f"{trace.gap:.2f} (95% interval {ends[0]:.2f} to {ends[1]:.2f})"
        lines.insert(0, f"Swapping a prompt for its twin moves the log-odds by {gap}.")
    return [*terminal.wrapped(lines), *terminal.warnings(trace.warnings)]


def _span_table(trace: TraceRecord) -> list[str]:
    """For each span, its best probe and its largest effect."""
    effects = trace.findings.spans
    rows = [["span", f"best {METRICS[trace.metric].heading}", "at layer"]]
    if effects:
        rows[0] += ["largest effect", "at layer"]
    for at, span in enumerate(trace.spans):
        rows.append([shown(span.name, 30), "-", ""])
        if span.score.top is not None:
            rows[-1][1:] = [f"{span.score.top:.3f}", str(span.score.peak)]
        if effects:
            values = effects[at].curve.array
            layer = int(abs(values).argmax())
            rows[-1] += [f"{values[layer]:z.2f}", str(layer) if round(values[layer], 2) else ""]
    return aligned(rows, "<")


def _frame(columns: Columns) -> "DataFrame":
    from pandas import DataFrame

    numbers = {name: float for name in columns if name not in ("span", "layer", "head")}
    return DataFrame(columns).astype(numbers)
