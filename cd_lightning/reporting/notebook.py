"""A result as a notebook shows it."""

import base64
from html import escape

from cd_lightning.reporting.gravity import gravest_first
from cd_lightning.reporting.plot import curve_figure
from cd_lightning.reporting.score_tables import point_notes, point_table
from cd_lightning.reporting.terminal import account, conclusion, findings, split_sizes
from cd_lightning.runs.record import RunRecord


def as_html(result: RunRecord) -> str:
    picture = base64.b64encode(curve_figure(result)._repr_png_()).decode()  # type: ignore[attr-defined]
    head, *points = point_table(result)
    warnings = gravest_first(result.warnings)
    return "".join(
        [
            # Without these classes, Jupyter typesets what stands between two dollar signs.
            '<div class="tex2jax_ignore mathjax_ignore">',
            f"<p><strong>{escape(result.title)}</strong>: {split_sizes(result)}</p>",
            f"<p>{'<br>'.join(map(escape, conclusion(result)))}</p>",
            *(f"<p><strong>Warning:</strong> {escape(w.message)}</p>" for w in warnings),
            f'<img src="data:image/png;base64,{picture}" width="480" style="max-width:100%" '
            'alt="The test scores of every layer">',
            f"<table>{_row('th', head)}",
            *(_row("td", cells) for cells in points),
            "</table>",
            f"<p>{'<br>'.join(map(escape, point_notes(result) + findings(result)))}</p>",
            f"<p>{'<br>'.join(map(escape, account(result.settings, result.data)))}</p>",
            "</div>",
        ]
    )


def _row(tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
