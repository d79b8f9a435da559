"""Each trace's section of a report: its sentence, its figure, and its spans and heads."""

from dataclasses import replace
from functools import partial

import numpy as np

from cd_lightning.analysis.curve import Curve
from cd_lightning.analysis.metrics import METRICS
from cd_lightning.analysis.route import NOTABLE
from cd_lightning.analysis.warnings import layer_ranges
from cd_lightning.base.style import Picture
from cd_lightning.data.writers import Cell
from cd_lightning.reporting.study.cautions import messages
from cd_lightning.reporting.study.pens import Pens
from cd_lightning.reporting.study.records import NamedTrace, Study
from cd_lightning.reporting.study.sections import Section, numbered
from cd_lightning.reporting.study.table import Table
from cd_lightning.reporting.trace_plot import trace_picture
from cd_lightning.runs.traces import TraceRecord


def trace_sections(study: Study, pens: Pens) -> list[Section]:
    names = numbered("trace", len(study.traces))
    return [_section(name, each, pens) for name, each in zip(names, study.traces, strict=True)]


def _section(name: str, named: NamedTrace, pens: Pens) -> Section:
    trace = named.trace
    sources = (trace.settings.llm, trace.settings.dataset)
    tables = [_spans_table(name, named), _heads_table(name, named)]
    return Section(
        name=name,
        kind="Traces",
        title=f"Trace of {named.title}",
        sentence=trace.sentence,
        draw=partial(_picture, name, named, pens.models[named.model].colour),
        warnings=messages(trace.warnings, sources),
        tables=[table for table in tables if table.rows],
    )


def _picture(name: str, named: NamedTrace, colour: str) -> Picture:
    return replace(trace_picture(named.trace, named.title, colour), name=name)


def _spans_table(name: str, named: NamedTrace) -> Table:
    trace = named.trace
    rows: list[list[Cell]] = []
    for span, effect in zip(trace.spans, trace.findings.spans, strict=False):
        title = "last token" if span is trace.spans[-1] else span.name
        for sign in (1, -1):
            sizes = sign * effect.curve.array
            layers = np.flatnonzero(np.array(effect.notable) & (sizes > 0)).tolist()
            if not layers:
                continue
            largest = max(layers, key=sizes.__getitem__)
            size = _with_interval(effect.curve, largest)
            rows.append([title, layer_ranges(layers), largest, *size, span.score.values[largest]])
    header = ["span", "clear at", "largest at layer", "effect", "low", "high"]
    header.append(f"probe's {METRICS[trace.metric].words}")
    caption = (
        f"{named.title}: the spans whose patch has a clear effect, which is at least {NOTABLE} in "
        "size and outside the 95% band for all cells at once. Each has its largest effect, the "
        f"ends of that one's 95% interval, and the probe's score there. {_about_effects(trace)}"
    )
    return Table(f"{name}-spans", caption, header, rows)


def _heads_table(name: str, named: NamedTrace) -> Table:
    route = named.trace.findings

    def row(layer: int, head: int) -> list[Cell]:
        return [f"{layer}.{head}", layer, head, *_with_interval(route.heads[head].curve, layer)]

    rows = [row(*place) for place in route.helping_heads]
    if route.together is not None:
        rows.append(["those together", None, None, *_with_interval(route.together, 0)])
    rows += [row(*place) for place in route.opposing_heads]
    caption = (
        f"{named.title}: the heads with the largest clear effects at the last token, with the ends "
        "of their 95% intervals. Effects do not add up, so the heads that help are also patched "
        "together."
    )
    header = ["name", "layer", "head", "effect", "low", "high"]
    return Table(f"{name}-heads", caption, header, rows)


def _about_effects(trace: TraceRecord) -> str:
    return (
        "An effect of 1 is as much as swapping the whole prompt for its twin, which moves the "
        f"log-odds by {trace.gap or 0:.2f} on {trace.n_patched:,} test rows."
    )


def _with_interval(curve: Curve, layer: int) -> list[Cell]:
    ends = curve.interval_at(layer)
    return [curve.values[layer], *(ends or (None, None))]
