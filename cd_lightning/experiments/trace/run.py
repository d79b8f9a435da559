"""A trace from start to end: it patches between twins, and then reads and probes every span."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cd_lightning.base.signals import handling_sigterm, unwinding_handler
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, settings_from, tagged
from cd_lightning.config.settings import DataSettings, ProbeSettings, Settings
from cd_lightning.config.wording import counted, listed
from cd_lightning.experiments.trace.figure import trace_files
from cd_lightning.experiments.trace.patching import patch_twins
from cd_lightning.experiments.trace.plan import TracePlan, plan_trace
from cd_lightning.experiments.trace.record import Trace, TracedSpan, check_trace_folder, write_trace
from cd_lightning.experiments.trace.route import Route
from cd_lightning.experiments.trace.sentence import route_in_words
from cd_lightning.llm.saved import reusing_llms
from cd_lightning.probes.stack import OptimizerFactory
from cd_lightning.runs import terminal
from cd_lightning.runs.baselines import check_twins
from cd_lightning.runs.device_lines import show_device
from cd_lightning.runs.fitting import MOST_ITERATIONS, Fitting, gathered_scores
from cd_lightning.runs.methods import methods_file
from cd_lightning.runs.plan import Context
from cd_lightning.runs.settings import extended
from cd_lightning.runs.states import StateLoader
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import measure
from cd_lightning.stats.warnings import ENOUGH_UNITS
from cd_lightning.tasks import task_for

DATA_DEFAULTS: dict[str, Any] = {"site": "residual"}
PROBE_DEFAULTS: dict[str, Any] = {"statistics": False}  # A trace has no use for the control.
_TRACED_READ = {"site": "residual", "span": "prompt", "pooling": "last"}
MOST_OF_SHIFT = 0.8


def run_trace(
    given: DataSettings,
    probes: ProbeSettings,
    context: Context,
    folder: Path | None,
    *,
    optimizer: OptimizerFactory | None = None,
    most_iterations: int = MOST_ITERATIONS,
    shows_rows: bool = True,
    other_files: Mapping[str, bytes] | None = None,
) -> Trace:
    """Makes a trace, and saves it in any `folder`. All ranks must call it together."""
    group = context.group
    plan = plan_trace(given, context)
    fitting = None
    if plan.has_probes:
        group.on_each(lambda: check_twins(plan))
        fitting = Fitting(plan, probes, optimizer)
        fitting.check_room()
    else:
        plan.source.check_room(list(plan.keys.values()), group, 0)
    group.on_first(lambda: check_trace_folder(folder) if folder else None)
    if shows_rows and group.rank == 0:
        _introduce(plan)

    with handling_sigterm(unwinding_handler()), reusing_llms():  # One load serves both steps.
        route, notices = patch_twins(plan)
        states = StateLoader(plan)
    probes = plan.resolved(probes)
    scores = [Curve(plan.metric(probes), [None] * len(route.lens))] * len(plan.spans)
    if fitting:
        scores, of_probes = _probe_spans(plan, states, fitting, most_iterations)
        notices += of_probes
    trace = _record(plan, states, probes, route, scores, notices)

    if folder is None or group.rank != 0:
        return trace
    write_trace(
        folder, trace, {**trace_files(trace), **methods_file(trace.methods), **(other_files or {})}
    )
    return replace(trace, folder=folder)


def check_traceable(given: DataSettings) -> None:
    """Refuses the settings that a trace cannot follow."""
    task_for(given).require_classes(
        "A trace patches between answers, and a regression has none. Use `fit` with --data.span "
        "to find where numbers can be read."
    )
    for each in tagged(given, Tag.READ):
        if getattr(given, each.name) not in (None, _TRACED_READ.get(each.name)):
            raise InputError(
                "A trace reads the residual stream at the last token of every span. Leave out "
                f"--data.{each.name}, or use `fit` to read one span in that way."
            )
    if given.generates:
        raise InputError(
            "A trace patches between fixed answers. Use `fit` with --data.reference_column."
        )
    if given.repeats:
        raise InputError("A trace has one split. Use --data.folds in place of --data.repeats.")
    if given.random_weights:
        raise InputError("An untrained LLM has no answers. Use `fit` with --data.random_weights.")


def _introduce(plan: TracePlan) -> None:
    show_device(plan.llm, plan.context)
    spans = terminal.wrapped([f"Spans: {', '.join(span.name for span in plan.spans)}"])
    terminal.show([*terminal.introduction(plan), *spans, *terminal.warnings(plan.notices)])


def _probe_spans(
    plan: TracePlan, states: StateLoader, fitting: Fitting, most_iterations: int
) -> tuple[list[Curve], list[Notice]]:
    """Each span's scores by layer, and the warnings about them. All spans train as one stack."""
    metric = plan.metric(fitting.settings)
    layers = plan.extractor.llm.n_layers
    stack, outcome = fitting.trained_on(states.train_batch(), most_iterations)
    scores = gathered_scores(stack, states.test_batch(), states.group)
    curves = []
    unconverged = []
    for at, span in enumerate(plan.spans):
        own = slice(at * layers, (at + 1) * layers)
        of_span = replace(scores, outputs=scores.outputs[own]).only(span.tested)
        curves.append(measure(of_span, [metric])[metric])
        if not all(outcome.converged[own]):
            unconverged.append(span.name)
    if not unconverged:
        return curves, fitting.notices
    message = (
        f"The probes did not converge at the spans {listed(unconverged)}, so their scores are "
        "unreliable. Raise --trainer.max_epochs or --model.l2."
    )
    return curves, [*fitting.notices, Notice("not_converged", message)]


def _record(
    plan: TracePlan,
    states: StateLoader,
    probes: ProbeSettings,
    route: Route,
    scores: list[Curve],
    notices: list[Notice],
) -> Trace:
    spans = [
        TracedSpan(span.name, span.text, span.twin_text, span.ends_prompt, len(span.tested), score)
        for span, score in zip(plan.spans, scores, strict=True)
    ]
    names = [span.name for span in spans]
    ends_prompt = [span.ends_prompt for span in spans]
    chosen = plan.chosen
    n_units = len({*chosen.units, *(chosen.twin_units or ())})
    doubts = _doubts(route, n_units)
    return Trace(
        settings=settings_from(extended(Settings), plan.settings, probes),
        data=plan.rows,
        n_layers=plan.extractor.llm.n_layers,
        n_train=len(plan.split.train) if plan.has_probes else 0,
        n_test=len(plan.split.test),
        n_patched=len(plan.pairs),
        n_units=n_units,
        unit="prompt" if chosen.twin_units and plan.extras["are_tied"] else "group",
        n_unequal=chosen.n_unequal,
        pairing=chosen.pairing,
        metric=plan.metric(probes),
        spans=spans,
        extraction=states.coverage.extraction,
        warnings=list(dict.fromkeys([*states.notices, *doubts, *notices])),
        provenance=states.provenance(),
        route=route,
        sentence=route_in_words(route, names, ends_prompt, chosen.pairing == "labels"),
    )


def _doubts(route: Route, n_units: int) -> list[Notice]:
    notices = []
    if n_units < ENOUGH_UNITS // 2:
        message = (
            f"The patched rows form only {counted(n_units, 'independent group')}, so the intervals "
            "may be too narrow, and real effects may be missed. Add pairs with new prompts."
        )
        notices.append(Notice("few_test_rows", message))
    # After the last layer, the last token is all that the answers' first token is read from.
    if route.spans and (share := route.spans[-1].curve.array[-1]) < MOST_OF_SHIFT:
        message = (
            f"The answers have several tokens, and the first carries only {share:z.0%} of the "
            "change. Later ones can attend to the prompt directly, so the effects of patching the "
            "last token, and its heads, are smaller."
        )
        notices.append(Notice("later_tokens", message))
    return notices
