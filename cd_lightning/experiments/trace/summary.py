"""What a trace prints, and its paragraph for methods.txt."""

from typing import TYPE_CHECKING

from cd_lightning.config.wording import aligned, counted, shown
from cd_lightning.experiments.trace.route import NOTABLE, USED
from cd_lightning.runs import terminal
from cd_lightning.runs.methods import (
    on_probes,
    on_prompts,
    on_split,
    on_states,
    paragraph,
)
from cd_lightning.stats.bootstrap import RESAMPLES
from cd_lightning.stats.metrics import METRICS

if TYPE_CHECKING:
    from cd_lightning.experiments.trace.record import Trace

_TWINS = {
    "groups": "the row of its group with another label whose prompt differs least",
    "labels": "a near prompt with another label",
    "answers": "a near prompt with another answer",
    "random": "a test row with another label, drawn at random",
}


def trace_summary(trace: "Trace") -> list[str]:
    """What the command prints at its end."""
    lines = ["", heading(trace), "", *_span_table(trace), ""]
    lines.append(terminal.work(trace.extraction, len(trace.provenance.ranks), "spans"))
    return [*lines, f"Saved in {trace.folder}", "", *ending(trace)]


def heading(trace: "Trace") -> str:
    rows = f"{counted(trace.n_patched, 'patched row')} from {counted(trace.n_units, trace.unit)}"
    return f"{trace.title}: {counted(trace.n_layers, 'layer')}, {rows}"


def ending(trace: "Trace") -> list[str]:
    lines = []
    if trace.route.lack is None and (ends := trace.route.gap.interval_at(0)):
        gap = f"{trace.gap:.2f} (95% interval {ends[0]:.2f} to {ends[1]:.2f})"
        lines.append(f"Swapping a prompt for its twin changes the logit difference by {gap}.")
    if (share := trace.top_answer_share) is not None:
        lines.append(f"The model's top token starts the right answer in {share:.0%} of rows.")
    return [*terminal.wrapped([*lines, trace.sentence]), *terminal.warnings(trace.warnings)]


def _span_table(trace: "Trace") -> list[str]:
    """For each span, its best probe, and the largest effect of each kind of patch."""
    columns = [["span", *(shown(span.name, 24) for span in trace.spans)]]
    if trace.has_probes:
        curves = (span.score for span in trace.spans)
        best = ("-" if each.top is None else f"{each.top:.3f} ({each.peak})" for each in curves)
        columns.append([METRICS[trace.metric].heading, *best])
    for name, effects in trace.route.at_spans.items():
        columns.append([name])
        for effect in effects:
            values = effect.curve.array
            layer = abs(values).argmax()
            columns[-1].append(
                f"{values[layer]:.0%} ({layer})" if round(values[layer], 2) else "0%"
            )
    probes = "the probes' best score, and " if trace.has_probes else ""
    legend = (
        f"For each span: {probes}the largest effect of each kind of patch. The layer is in "
        'brackets. The span "prompt" is the last token.'
    )
    return [*terminal.wrapped([legend]), *aligned(list(zip(*columns, strict=True)), "<")]


def trace_methods(trace: "Trace") -> str:
    """The paragraph of a `trace`."""
    settings = trace.settings
    tokens = f"the last token of each of {counted(len(trace.spans), 'span')}"
    sentences = [
        on_states(settings, trace.provenance, trace.n_layers, tokens),
        on_prompts(settings, 0),
    ]
    if trace.has_probes:
        sentences.append(on_probes(settings, "span and layer"))
        sentences.append(on_split(settings, trace.n_train, trace.n_test))
    rows = counted(trace.n_patched, "patched row")
    sentences.append(f"Each of {rows} had as its twin {_TWINS[trace.pairing]}.")
    if trace.n_unequal:
        pairs = counted(trace.n_unequal, "pair")
        sentences.append(f"We left out {pairs} whose spans differ in their number of tokens.")
    if trace.route.spans:
        sentences += _on_patches(trace)
    units = "prompts' jackknife pseudo-values" if trace.unit == "prompt" else "groups of twins"
    sentences.append(f"Intervals are 95%, from {RESAMPLES:,} bootstrap resamples of the {units}.")
    return paragraph(sentences, trace.provenance)


def _on_patches(trace: "Trace") -> list[str]:
    route = trace.route
    places = "at each span and layer"
    if route.parts:
        places += ", at what attention and the feed-forward block each add there"
    if route.heads:
        places += ", and at each attention head's output at the last token"
    sentences = [
        f"We patched in the twin's activations {places}. An effect is the mean shift of the "
        "log-odds of the twin's answer against the row's own, divided by the mean shift from "
        "swapping the whole prompt.",
        f"We name effects of at least {NOTABLE} in size that lie outside a simultaneous 95% "
        "band (max-t, by flipping the signs of groups).",
    ]
    if trace.top_answer_share is not None:  # Traces of format 1 have neither that nor this rule.
        sentences.append(
            f"The model counts as taking the concept from a span where the effect is at least "
            f"{USED}, and its 95% interval lies above {NOTABLE}."
        )
    if route.knockout:
        sentences.append(
            "The named heads were also ablated together, by setting each one's output at the last "
            "token to its mean over the patched rows."
        )
    sentences.append(
        "A patch shows what is enough to change the answer, not what is needed, and heads may "
        "stand in for each other."
    )
    return sentences
