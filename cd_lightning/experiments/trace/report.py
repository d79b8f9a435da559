"""Each trace's section of a report: its sentence, its figure, and its clear effects."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from cd_lightning.data.writers import Cell
from cd_lightning.experiments.trace.figure import trace_picture
from cd_lightning.experiments.trace.record import Trace
from cd_lightning.experiments.trace.route import NOTABLE, USED, Effect
from cd_lightning.experiments.trace.sentence import PART_WORDS, head_name
from cd_lightning.report.caveats import from_warnings
from cd_lightning.report.chapters import Chapter, FileKind, Report, Section
from cd_lightning.report.figures import numbered
from cd_lightning.report.naming import (
    disambiguated,
    marks,
    model_name,
    with_folders,
)
from cd_lightning.report.overview import labels_and_prompt
from cd_lightning.report.study import Concept, Named, Study
from cd_lightning.report.tables import Table
from cd_lightning.runs.record import short
from cd_lightning.stats.metrics import METRICS
from cd_lightning.stats.warnings import layer_ranges

_IN_NAMES = ("llm", "revision", "dataset")
_HEADER = ("span", "clear at", "largest at layer", "effect", "low", "high")
_INTRODUCTION = (
    "Activation patching shows where the model takes a concept from. Each prompt has a twin, a "
    "similar prompt with another answer. Activations from the twin replace the prompt's own, at "
    "one layer and one span of tokens. An effect of 1, or 100%, moves the logit difference between "
    "the two answers as far as swapping the whole prompt does. L8H10 is head 10 of layer 8."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class NamedTrace(Named):
    noun = "trace"

    result: Trace
    distinct_title: str = ""

    @property
    def title(self) -> str:
        return self.distinct_title or super().title


def _read(path: Path) -> NamedTrace:
    trace = Trace.read(path)
    settings = trace.settings
    return NamedTrace(
        model=model_name(settings.llm),
        dataset=short(settings.dataset),
        source=Concept.of(settings, settings.classes or []),
        path=path,
        result=trace,
        warnings=from_warnings(trace.warnings, settings.llm, settings.dataset),
    )


def _add_sections(report: Report) -> None:
    traces = report.study.of_kind(NamedTrace)
    for name, named in zip(numbered("trace", len(traces)), traces, strict=True):
        trace = named.result
        title = named.title
        tables = [make(name, title, trace) for make in (_spans_table, _parts_table, _heads_table)]
        section = Section(
            name=name,
            kind="Traces",
            introduction=_INTRODUCTION,
            source=named,
            # Earlier releases stored a span's name between backticks.
            sentence=re.sub("`(.*?)`", r'the span "\1"', trace.sentence),
            remarks=[" ".join(labels_and_prompt(named))],
            draw=partial(trace_picture, trace, title, report.pens.models[named.model].colour, name),
            tables=[each.with_caveats([[named]] * len(each.rows)) for each in tables if each.rows],
        )
        report.sections.append(section)


def _with_titles(study: Study) -> Study:
    """Names the traces of one model and dataset by how they differ."""
    traces = study.of_kind(NamedTrace)
    titles = []
    facts = []
    for each in traces:
        settings = vars(each.result.settings)
        titles.append(", ".join([each.title, *marks(settings)]))
        facts.append({key: value for key, value in settings.items() if key not in _IN_NAMES})
    titles = with_folders(disambiguated(titles, facts), [each.path.parent for each in traces])
    titled = [
        replace(each, distinct_title=title) for each, title in zip(traces, titles, strict=True)
    ]
    return replace(study, others=[each for each in study.others if each not in traces] + titled)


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
        header.append(f"probe's {METRICS[trace.metric].words} there")
        rows = [[*cells, score] for cells, score in found]
    caption = (
        f"Patching the residual stream of {title}: the layers with a clear effect, and the largest "
        f"effect with its 95% interval. An effect is clear if it is at least {NOTABLE} in size and "
        f"significant after correction for all spans and layers, or at least {USED} with its whole "
        f"interval above {NOTABLE}. An effect of 1 is a change of {trace.gap or 0:.2f} in the "
        f"logit difference, on {trace.n_patched:,} rows."
    )
    return Table(f"{name}-spans", caption, header, rows)


def _parts_table(name: str, title: str, trace: Trace) -> Table:
    rows: list[list[Cell]] = [
        [PART_WORDS[part], *cells]
        for part, effects in trace.route.parts.items()
        for cells, _ in _clear_effects(trace, effects)
    ]
    caption = (
        f"Patching only the output of one layer's attention or MLP block of {title}: the layers "
        "with a clear effect, and the largest effect with its 95% interval."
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
        f"Patching attention heads of {title} at the last token: the largest clear effects, with "
        "95% intervals. Effects do not add up, so the positive heads are also patched together."
    )
    header = ["name", "layer", "head", "effect", "low", "high"]
    return Table(f"{name}-heads", caption, header, rows)


CHAPTER = Chapter(
    add_to=_add_sections,
    kinds=[FileKind("trace", lambda path: path.name == Trace.file, _read)],
    tidied=_with_titles,
)
