"""From the scores of every span's probes to the record of a trace."""

from dataclasses import replace

from cd_lightning.analysis.curve import Curve
from cd_lightning.analysis.metrics import measure
from cd_lightning.analysis.warnings import ENOUGH_UNITS
from cd_lightning.assessment.assess import library_versions
from cd_lightning.assessment.scoring import ScoredProbes
from cd_lightning.config.errors import Notice
from cd_lightning.config.fields import settings_from
from cd_lightning.config.settings import ProbeSettings, Settings
from cd_lightning.config.wording import counted, listed
from cd_lightning.planning.loader import StateLoader
from cd_lightning.planning.trace_plan import TracePlan
from cd_lightning.runs.record import Provenance
from cd_lightning.runs.traces import TracedSpan, TraceRecord


def assess_spans(plan: TracePlan, loader: StateLoader, probes: ScoredProbes | None) -> TraceRecord:
    """A trace's record, still without its patches. All ranks must call it together."""
    settings = settings_from(Settings, plan.settings, ProbeSettings())
    if probes is not None:
        settings = probes.info.settings
    metric = plan.metric(settings)
    layers = plan.extractor.llm.n_layers
    spans = []
    unconverged = []
    for at, span in enumerate(plan.spans):
        own = slice(at * layers, (at + 1) * layers)
        score = Curve(metric, [None] * layers)
        if probes is not None:
            scores = replace(probes.scores, outputs=probes.scores.outputs[own]).only(span.tested)
            score = measure(scores, [metric])[metric]
            if not all(probes.info.outcome.converged[own]):
                unconverged.append(span.name)
        spans.append(
            TracedSpan(
                span.name, span.text, span.twin_text, span.ends_prompt, len(span.tested), score
            )
        )
    units = len(set(plan.units))
    of_probes = probes.notices if probes else []
    return TraceRecord(
        settings=settings,
        data=plan.rows,
        n_layers=layers,
        n_train=len(plan.split.train) if probes else 0,
        n_test=len(plan.split.test),
        n_patched=len(plan.pairs),
        n_units=units,
        twins_are_drawn=plan.twins_are_drawn,
        metric=metric,
        spans=spans,
        extraction=loader.coverage.extraction,
        warnings=[*loader.notices, *of_probes, *_warnings(plan, unconverged, units)],
        provenance=Provenance(library_versions(), loader.ranks(), plan.fingerprints),
    )


def _warnings(plan: TracePlan, unconverged: list[str], units: int) -> list[Notice]:
    notices = []
    if unconverged:
        message = (
            f"Training stopped short of the optimum at the spans {listed(unconverged)}, so their "
            "probes' scores partly measure the optimizer. Raise --trainer.max_epochs or --model.l2."
        )
        notices.append(Notice("not_converged", message))
    if units < ENOUGH_UNITS // 2:
        cure = "Add rows"
        if len(plan.split.test) < len(plan.prompts):
            cure += ", or test them all with --data.folds"
        message = (
            f"The patched rows are in only {counted(units, 'group')}, so the intervals may be too "
            f"narrow, and true effects may go unnamed. {cure}."
        )
        notices.append(Notice("few_test_rows", message))
    return notices
