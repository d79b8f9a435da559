"""Each trace's section of a report: its sentence, its figure, and its clear effects."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cd_lightning.data.writers import Cell
from cd_lightning.experiments.trace.figure import trace_picture
from cd_lightning.experiments.trace.record import Trace
from cd_lightning.experiments.trace.route import NOTABLE, USED, Effect
from cd_lightning.experiments.trace.sentence import PART_WORDS, head_name
from cd_lightning.report.chapters import Chapter, FileKind, Report, Section
from cd_lightning.report.figures import numbered
from cd_lightning.report.naming import (
    disambiguated,
    marks,
    model_name,
    shown_warnings,
    with_folders,
)
from cd_lightning.report.study import Concept, Named
from cd_lightning.report.tables import Table
from cd_lightning.runs.record import short
from cd_lightning.stats.metrics import METRICS
from cd_lightning.stats.warnings import layer_ranges

_IN_NAMES = ("llm", "revision", "dataset")
_HEADER = ("span", "clear at", "largest at layer", "effect", "low", "high")


@dataclass(frozen=True, eq=False, kw_only=True)
class NamedTrace(Named):
    noun = "trace"

    result: Trace


def _read(path: Path) -> NamedTrace:
    trace = Trace.read(path)
    settings = trace.settings
    return NamedTrace(
        model=model_name(settings.llm),
        dataset=short(settings.dataset),
        source=Concept.of(settings, settings.classes or []),
        path=path,
        result=trace,
    )


def _add_sections(report: Report) -> None:
    traces = report.study.of_kind(NamedTrace)
    names = numbered("trace", len(traces))
    for name, title, named in zip(names, _titles(traces), traces, strict=True):
        trace = named.result
        tables = [make(name, title, trace) for make in (_spans_table, _parts_table, _heads_table)]
        section = Section(
            name=name,
            kind="Traces",
            title=f"Trace of {title}",
            sentence=trace.sentence,
            draw=partial(trace_picture, trace, title, report.pens.models[named.model].colour, name),
            warnings=shown_warnings(trace.warnings, trace.settings.llm, trace.settings.dataset),
            tables=[table for table in tables if table.rows],
        )
        report.sections.append(section)


def _titles(traces: list[NamedTrace]) -> list[str]:
    """Names the traces of one model and dataset by how they differ."""
    titles = []
    facts = []
    for each in traces:
        settings = vars(each.result.settings)
        titles.append(", ".join([each.title, *marks(settings)]))
        facts.append({key: value for key, value in settings.items() if key not in _IN_NAMES})
    return with_folders(disambiguated(titles, facts), [each.path.parent for each in traces])


def _clear_effects(trace: Trace, effects: list[Effect]) -> Iterator[tuple[list[Cell], Cell]]:
    """For each span and sign with a clear effect, its cells, and the probe's score at its peak."""
    for span, effect in zip(trace.spans, effects, strict=False):
        tokens = "last token" if span is trace.spans[-1] else span.name
        for sign in (1, -1):
            sizes = sign * effect.curve.array
            if layers := np.flatnonzero(np.array(effect.notable) & (sizes > 0)).tolist():
                largest = max(layers, key=sizes.__getitem__)
                cells: list[Cell] = [
                    tokens,
                    layer_ranges(layers),
                    largest,
                    *effect.curve.with_ends(largest),
                ]
                yield cells, span.score.values[largest]


def _spans_table(name: str, title: str, trace: Trace) -> Table:
    found = list(_clear_effects(trace, trace.route.spans))
    header = list(_HEADER)
    rows = [cells for cells, _ in found]
    if trace.has_probes:
        header.append(f"probe's {METRICS[trace.metric].words}")
        rows = [[*cells, score] for cells, score in found]
    caption = (
        f"{title}: the spans whose patch has a clear effect: at least {NOTABLE} in size and "
        f"outside the 95% band for all cells at once, or at least {USED} with an interval above "
        f"{NOTABLE}. Each has its largest effect, with its 95% interval. An effect of 1 is "
        "as much as swapping the whole prompt for its twin, which changes the logit difference by "
        f"{trace.gap or 0:.2f} on {trace.n_patched:,} rows."
    )
    return Table(f"{name}-spans", caption, header, rows)


def _parts_table(name: str, title: str, trace: Trace) -> Table:
    rows: list[list[Cell]] = [
        [PART_WORDS[part], *cells]
        for part, effects in trace.route.parts.items()
        for cells, _ in _clear_effects(trace, effects)
    ]
    caption = (
        f"{title}: the clear effects of patching only what one layer's attention or feed-forward "
        "block adds to the residual stream, with the ends of their 95% intervals."
    )
    return Table(f"{name}-parts", caption, ["part", *_HEADER], rows)


def _heads_table(name: str, title: str, trace: Trace) -> Table:
    route = trace.route

    def row(layer: int, head: int) -> list[Cell]:
        return [head_name((layer, head)), layer, head, *route.heads[head].curve.with_ends(layer)]

    rows = [row(*place) for place in route.helping_heads]
    if route.together is not None:
        rows.append(["those together", None, None, *route.together.with_ends(0)])
    rows += [row(*place) for place in route.opposing_heads]
    caption = (
        f"{title}: the heads with the largest clear effects at the last token, with the ends "
        "of their 95% intervals. Effects do not add up, so the heads that help are also patched "
        "together."
    )
    header = ["name", "layer", "head", "effect", "low", "high"]
    return Table(f"{name}-heads", caption, header, rows)


CHAPTER = Chapter(
    add_to=_add_sections, kinds=[FileKind("trace", lambda path: path.name == Trace.file, _read)]
)
