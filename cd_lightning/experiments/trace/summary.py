"""What a trace prints, and its paragraph for methods.txt."""

from typing import TYPE_CHECKING

from cd_lightning.config.wording import aligned, counted, shown
from cd_lightning.experiments.trace.route import NOTABLE
from cd_lightning.runs import terminal
from cd_lightning.runs.methods import (
    on_intervals,
    on_probes,
    on_prompts,
    on_split,
    on_states,
    paragraph,
)
from cd_lightning.stats.metrics import METRICS

if TYPE_CHECKING:
    from cd_lightning.experiments.trace.record import Trace


def trace_summary(trace: "Trace") -> list[str]:
    """What the command prints at its end."""
    lines = ["", heading(trace), "", *_span_table(trace), ""]
    lines.append(terminal.work(trace.extraction, len(trace.provenance.ranks), "spans"))
    return [*lines, f"Saved in {trace.folder}", "", *ending(trace)]


def heading(trace: "Trace") -> str:
    rows = (
        f"{counted(trace.n_patched, 'test row')} with twins, in {counted(trace.n_units, 'group')}"
    )
    return f"{trace.title}: {counted(trace.n_layers, 'layer')}, {rows}"


def ending(trace: "Trace") -> list[str]:
    lines = [trace.sentence]
    route = trace.route
    if route.lack is None and (ends := route.gap.interval_at(0)):
        gap = f"{trace.gap:.2f} (95% interval {ends[0]:.2f} to {ends[1]:.2f})"
        lines.insert(0, f"Swapping a prompt for its twin moves the log-odds by {gap}.")
    return [*terminal.wrapped(lines), *terminal.warnings(trace.warnings)]


def _span_table(trace: "Trace") -> list[str]:
    """For each span, its best probe and its largest effect."""
    effects = trace.route.spans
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


def trace_methods(trace: "Trace") -> str:
    """The paragraph of a `trace`."""
    settings = trace.settings
    tokens = f"the last token of each of {counted(len(trace.spans), 'span')}"
    twin = "the row of its group with another label whose prompt differs least"
    if trace.twins_are_drawn:
        twin = "a test row with another label, drawn at random"
    sentences = [
        on_states(settings, trace.provenance, trace.n_layers, tokens),
        on_prompts(settings, 0),
    ]
    if trace.has_probes:
        sentences.append(on_probes(settings, "span and layer"))
        sentences.append(on_split(settings, trace.n_train, trace.n_test))
    sentences.append(f"Each of {counted(trace.n_patched, 'test row')} had as its twin {twin}.")
    if trace.route.spans:
        heads = ""
        if trace.route.heads:
            heads = ", and at each attention head's output at the last token"
        sentences += [
            f"We patched in the twin's activations at each span and layer{heads}. An effect is the "
            "mean shift of the log-odds of the twin's answer against the row's own, divided by the "
            "mean shift from swapping the whole prompt.",
            f"We name effects of at least {NOTABLE} in size that lie outside a simultaneous 95% "
            "band (max-t, by flipping the signs of groups).",
        ]
    sentences.append(on_intervals(settings))
    return paragraph(sentences, trace.provenance)
