"""The figure of a trace: where a concept can be read, where it is used, and by which parts."""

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
from cd_lightning.runs.figure import draw_cells, draw_curve, layer_axis
from cd_lightning.stats.metrics import METRICS

SPAN_HEIGHT = 0.15  # Inches.
LOWER_HEIGHT = 2.0
MOST_SPANS_HEIGHT = 3.0
LABEL_LETTERS = 26
_EFFECT = "Effect of patching"
_TITLES = {"residual": "Residual stream", "attention": "Attention", "mlp": "MLP block"}


def trace_picture(
    trace: Trace, title: str | None = None, colour: str = style.BLUE, name: str = "trace"
) -> style.Picture:
    """Two columns wide: maps of spans by layers, and below them the lens and the heads."""
    route = trace.route
    effects = route.at_spans
    n_maps = trace.has_probes + len(effects)
    columns = 2 if n_maps == 4 else max(1, n_maps)
    rows = n_maps // columns
    maps_height = rows * (min(MOST_SPANS_HEIGHT, max(1.0, SPAN_HEIGHT * len(trace.spans))) + 0.5)
    with style.house_style():
        size = (style.WIDTH, maps_height + LOWER_HEIGHT + 0.3)
        figure = style.NotebookFigure(figsize=size, layout="constrained")
        figure.suptitle(style.folded(title or trace.title, style.PAGE_LETTERS), fontsize=8)
        lower: Any = figure
        if n_maps:
            grid = figure.add_gridspec(2, 1, height_ratios=(maps_height, LOWER_HEIGHT))
            upper = figure.add_subfigure(grid[0])
            lower = figure.add_subfigure(grid[1])
            maps = upper.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
            _draw_maps(list(maps.flat), trace, effects)
            for axes in maps[-1]:
                layer_axis(axes, trace.n_layers)
        below = lower.subplots(1, 2 if route.heads else 1, squeeze=False)[0]
        _draw_lens(below[0], route, colour)
        if route.heads:
            _draw_heads(below[1], route)
        for axes in below:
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
            "the effect of activation patching, where 1 is as much as swapping the whole prompt"
        )
    sentences = [f"Above, by span of an example prompt: {', and '.join(above)}"] if above else []
    sentences.append(f"{'Below: the' if above else 'The'} logit lens with its 95% interval")
    if route.heads:
        sentences[-1] += ", and the effect of patching each head at the last token"
    if route.spans:
        sentences.append(f"A dot marks a significant effect of at least {NOTABLE} in size")
    return ". ".join(sentences) + "."


def _draw_maps(maps: list[Axes], trace: Trace, effects: dict[str, list[Effect]]) -> None:
    """The probes' map, if there is one, and then a map for each kind of patch, on one scale."""
    first = maps[0]
    if trace.has_probes:
        _draw_scores(maps.pop(0), trace)
    reach = _reach([each for own in effects.values() for each in own], least=1.0)
    for axes, (name, own) in zip(maps, effects.items(), strict=True):
        mesh = _draw_effects(axes, own, reach)
        axes.set_title(_TITLES[name])
        if trace.has_probes or axes is maps[-1]:
            axes.figure.colorbar(mesh, ax=axes, label=_EFFECT, fraction=0.05)
    labels = [_span_label(span, span is trace.spans[-1]) for span in trace.spans]
    first.set_yticks(range(len(labels)), labels)
    for axes in [first, *maps]:
        for label, span in zip(axes.get_yticklabels(), trace.spans, strict=False):
            label.set_fontweight("normal" if span.text == span.twin_text else "bold")


def _draw_scores(axes: Axes, trace: Trace) -> None:
    scores = np.array([span.score.array for span in trace.spans])
    chance = min(0.9, trace.spans[-1].score.chance or 0)
    mesh = draw_cells(axes, scores, "Greens", Normalize(chance, 1))
    words = capitalized(METRICS[trace.metric].words)
    axes.figure.colorbar(mesh, ax=axes, label=words, extend="min", fraction=0.05)
    axes.set_title("Probes")


def _draw_heads(axes: Axes, route: Route) -> None:
    axes.set_title("Heads at the last token")
    mesh = _draw_effects(axes, route.heads, _reach(route.heads, least=2 * NOTABLE))
    axes.figure.colorbar(mesh, ax=axes, label=_EFFECT, fraction=0.05)
    axes.set_ylabel("Head")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _draw_lens(axes: Axes, route: Route, colour: str) -> None:
    draw_curve(axes, route.lens, colour, "Margin")
    axes.axhline(0, color=style.GREY, linewidth=0.8)
    axes.set_ylabel("Logit difference")
    axes.set_title("Logit lens at the last token")


def _reach(effects: Sequence[Effect], least: float) -> float:
    return float(np.nanmax(np.abs([each.curve.array for each in effects]), initial=least))


def _draw_effects(axes: Axes, effects: Sequence[Effect], reach: float) -> Any:
    """A row for each effect, on a scale that reaches as far on both sides of 0."""
    values = np.array([each.curve.array for each in effects])
    mesh = draw_cells(axes, values, style.DIVERGING, Normalize(-reach, reach))
    rows, layers = np.nonzero([each.notable for each in effects])
    colours = np.where(np.abs(values[rows, layers]) > 0.6 * reach, "white", "black")
    axes.scatter(layers, rows, s=2.5, c=colours.tolist(), linewidths=0)
    return mesh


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
