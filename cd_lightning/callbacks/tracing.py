"""The two callbacks of a trace: one patches between twins, and the other writes the result."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.callbacks.device_lines import show_device
from cd_lightning.reporting import terminal
from cd_lightning.reporting.methods import methods_file
from cd_lightning.reporting.trace_result import Trace, trace_summary
from cd_lightning.run_batch import fit_batch
from cd_lightning.runs.traces import check_trace_folder, write_trace

if TYPE_CHECKING:
    from cd_lightning.planning.trace_plan import TracePlan


class TwinPatching(Callback):
    """Patches every span and head, before the probes are trained."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        from cd_lightning.interventions.twin_patching import patch_twins  # Slow to import.
        from cd_lightning.llm.saved import reusing_llms

        batch = fit_batch(trainer)
        with reusing_llms():  # So that one load serves the states and the patches.
            loader = batch.loader
            with batch.stopping_at_once():
                plan = cast("TracePlan", batch.plan)
                batch.findings.append(patch_twins(plan, loader.group, loader.progress))


class TraceWriter(Callback):
    """Makes the `trace` of the spans' probes and the patches, and saves it in any `folder`.

    Args:
        shows_rows: Whether to print what was read, before the LLM runs.
        shows_result: Whether to print the result.
        others: Further files for the folder, by name.
    """

    def __init__(
        self,
        folder: Path | None,
        shows_rows: bool,
        shows_result: bool,
        others: Mapping[str, bytes] | None = None,
    ) -> None:
        self.trace: Trace | None = None
        self._folder = folder
        self._shows_rows = shows_rows
        self._shows_result = shows_result
        self._others = others or {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        plan = cast("TracePlan", fit_batch(trainer).plan)

        def prepare() -> None:
            if trainer.is_global_zero and self._folder is not None:
                check_trace_folder(self._folder)

        ProcessGroup.of(trainer).gather(prepare)
        if trainer.is_global_zero and self._shows_rows:
            show_device(trainer, plan.llm)
            terminal.show(terminal.introduction(plan.settings, plan.rows, plan.first_rows))
            spans = ", ".join(span.name for span in plan.spans)
            terminal.show(
                [*terminal.wrapped([f"Spans: {spans}"]), *terminal.warnings(plan.notices)]
            )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        from cd_lightning.assessment.tracing import assess_spans  # Slow to import.
        from cd_lightning.reporting.trace_plot import trace_files

        batch = fit_batch(trainer)
        plan = cast("TracePlan", batch.plan)
        probes = batch.scored_probes() if plan.has_probes else None
        record = assess_spans(plan, batch.loader, probes)
        for findings in batch.findings:
            record = findings.added_to(record)
        self.trace = Trace(**vars(record))
        if not trainer.is_global_zero:
            return
        if self._folder is not None:
            files = trace_files(record) | methods_file(self.trace.methods)
            write_trace(self._folder, record, {**files, **self._others})
            self.trace = replace(self.trace, folder=self._folder)
        if self._shows_result:
            terminal.show(trace_summary(self.trace))
