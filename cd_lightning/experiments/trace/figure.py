"""The figure of a trace: where a concept can be read, where it is used, the lens and the heads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from cd_lightning.base import style
from cd_lightning.config.wording import capitalized, shown
from cd_lightning.experiments.trace.record import Trace, TracedSpan
from cd_lightning.experiments.trace.route import NOTABLE, Effect, Route
from cd_lightning.runs.figure import draw_curve, layer_axis
from cd_lightning.stats.metrics import METRICS

SPAN_HEIGHT = 0.15  # Inches.
LOWER_HEIGHT = 1.7
MOST_SPANS_HEIGHT = 5.5
LABEL_LETTERS = 26
_DIVERGING = "RdBu_r"


def trace_picture(
    trace: Trace, title: str | None = None, colour: str = style.BLUE, name: str = "trace"
) -> style.Picture:
    """Two columns wide. All four panels have the same axis of layers."""
    route = trace.route
    upper_height = min(MOST_SPANS_HEIGHT, max(1.0, SPAN_HEIGHT * len(trace.spans)))
    with style.house_style():
        size = (style.WIDTH, upper_height + LOWER_HEIGHT + 1.15)
        figure = style.NotebookFigure(figsize=size, layout="constrained")
        (read, used), (lens, heads) = figure.subplots(
            2, 2, sharex=True, height_ratios=(upper_height, LOWER_HEIGHT)
        )
        figure.suptitle(style.folded(title or trace.title, 100), fontsize=8)
        _draw_scores(read, trace)
        _draw_span_effects(used, trace)
        _draw_lens(lens, route, colour)
        _draw_heads(heads, route)
        for axes in (lens, heads):
            layer_axis(axes, trace.n_layers)
    return style.Picture(name, _caption(trace), figure)


def _caption(trace: Trace) -> str:
    route = trace.route
    metric = METRICS[trace.metric].words
    above = []
    if trace.has_probes:
        above.append(f"the {metric} of probes on {trace.n_test:,} test rows")
    if route.spans:
        above.append(
            "the effect of patching in the twin's states, where 1 is as much as swapping the whole "
            "prompt"
        )
    sentences = [f"Above, by span of an example prompt: {', and '.join(above)}"] if above else []
    sentences.append("Below: the logit lens with its 95% interval")
    if route.heads:
        sentences[-1] += ", and the effect of patching each head at the last token"
    if route.spans:
        sentences.append(
            f"A dot marks an effect of at least {NOTABLE} in size that lies outside the 95% band "
            "for all cells at once"
        )
    return ". ".join(sentences) + "."


def _draw_scores(axes: Axes, trace: Trace) -> None:
    scores = np.array([span.score.array for span in trace.spans])
    chance = min(0.9, trace.spans[-1].score.chance or 0)
    mesh = _draw_cells(axes, scores, "Greens", Normalize(chance, 1))
    if trace.has_probes:
        words = capitalized(METRICS[trace.metric].words)
        axes.figure.colorbar(
            mesh, ax=axes, label=f"{words}, from chance", extend="min", fraction=0.05
        )
    else:
        _draw_note(axes, "No probes: the same prompts\nrecur in many twins.")
    labels = [_span_label(span, span is trace.spans[-1]) for span in trace.spans]
    axes.set_yticks(range(len(labels)), labels)
    for label, span in zip(axes.get_yticklabels(), trace.spans, strict=True):
        if span.text != span.twin_text:
            label.set_fontweight("bold")
    axes.set_title("Where it can be read (probes)")


def _draw_span_effects(axes: Axes, trace: Trace) -> None:
    route = trace.route
    axes.set_title("Where it is used (patching)")
    if not route.spans:
        _draw_note(axes, "No effects: the LLM's answers do not\nsignificantly follow the labels.")
        return
    _draw_effects(axes, route.spans, least_reach=1.0)
    axes.set_yticks(range(len(trace.spans)), [""] * len(trace.spans))


def _draw_heads(axes: Axes, route: Route) -> None:
    axes.set_title("Heads at the last token")
    if not route.heads:
        _draw_note(axes, "No effects." if route.lack else "The heads were not found.")
        return
    _draw_effects(axes, route.heads, least_reach=2 * NOTABLE)
    axes.set_ylabel("Head")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _draw_lens(axes: Axes, route: Route, colour: str) -> None:
    draw_curve(axes, route.lens, colour, "Margin")
    axes.axhline(0, color=style.GREY, linewidth=0.8)
    axes.set_ylabel("Log-odds of the own answer\nagainst the twin's")
    axes.set_title("Logit lens at the last token")


def _draw_effects(axes: Axes, effects: Sequence[Effect], least_reach: float) -> None:
    """A row for each effect, on a scale that reaches as far on both sides of 0."""
    values = np.array([each.curve.array for each in effects])
    reach = max(least_reach, float(np.nanmax(np.abs(values))))
    mesh = _draw_cells(axes, values, _DIVERGING, Normalize(-reach, reach))
    axes.figure.colorbar(mesh, ax=axes, label="Effect", fraction=0.05)
    rows, layers = np.nonzero([each.notable for each in effects])
    colours = np.where(np.abs(values[rows, layers]) > 0.6 * reach, "white", "black")
    axes.scatter(layers, rows, s=2.5, c=colours.tolist(), linewidths=0)


def _draw_cells(axes: Axes, values: Any, colours: str, scale: Normalize) -> Any:
    """values: [rows, layers], with the first row at the top."""
    rows, layers = values.shape
    mesh = axes.pcolormesh(
        np.arange(layers + 1) - 0.5,
        np.arange(rows + 1) - 0.5,
        values,
        cmap=colours,
        norm=scale,
        edgecolors="face",  # Hides the seams that viewers of PDF draw.
        linewidth=0.2,
    )
    axes.set_ylim(rows - 0.5, -0.5)
    return mesh


def _draw_note(axes: Axes, words: str) -> None:
    axes.text(0.5, 0.5, words, ha="center", va="center", color=style.GREY, transform=axes.transAxes)
    axes.set_yticks([])


def _span_label(span: TracedSpan, is_last_token: bool) -> str:
    """The example's text there, with its twin's if that differs, after the name of any field."""
    if span.text == span.twin_text:
        text = _shortened(span.text, LABEL_LETTERS)
    else:
        own, theirs = (_shortened(each, LABEL_LETTERS // 2) for each in (span.text, span.twin_text))
        text = f"{own} / {theirs}"
    if span.name[0] in '"(':
        return text or span.name
    name = "last token" if is_last_token else shown(span.name, 16)
    return f"{name}: {text}" if text else name


def _shortened(text: str, letters: int) -> str:
    """A text on one line, which keeps its end, since a span is read there."""
    text = shown(text.strip(" "), len(text))
    return text if len(text) <= letters else f"…{text[1 - letters :]}"


def trace_files(trace: Trace) -> dict[str, bytes]:
    """The figure as PNG and as PDF, by the files' names."""
    with style.house_style():
        return trace_picture(trace).files()
