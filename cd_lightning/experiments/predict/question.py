"""What `predict` is asked for beside its rows, and the stages that come before their scores.

The command and `Result.predict` both take them.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from cd_lightning.base.files import writing_to
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.table import Table
from cd_lightning.experiments.predict.page import rows_that_fit
from cd_lightning.experiments.predict.threshold import (
    Threshold,
    check_none_scanned,
    check_rate,
    threshold_on_negatives,
    threshold_on_own_rows,
)
from cd_lightning.experiments.predict.tokens import check_has_direction
from cd_lightning.experiments.predict.windows import checked_window, scan_of
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.plan import Context, Plan
from cd_lightning.runs.trained import plan_predict


@dataclass(frozen=True, kw_only=True)
class Question:
    """The flags of `predict` that are its own.

    Attributes:
        negatives: The settings that read the user's negative rows, and their table if in memory.
        own_table: The run's rows, if they were in memory.
        known: The thresholds from the run's rows so far, by layer, rate and sign.
    """

    layer: int
    window: int | None
    rate: float | None
    negatives: tuple[DataSettings, Table | None] | None
    page: Path | None
    own_table: Table | None = None
    known: dict[tuple[int, float, int], Threshold] = field(default_factory=dict)

    def check(self, trained: CheckpointInfo, given: DataSettings) -> None:
        """Refuses what the probes cannot answer, before any row is read."""
        checked_window(trained, self.window)
        if self.rate is not None:
            check_rate(trained, self.rate, given.positive_label, bool(self.negatives))
        elif self.negatives:
            raise InputError("--negatives set a threshold. Pass its --false_positive_rate too.")
        if self.page is None:
            return
        check_has_direction(trained, "--page")
        if self.page.suffix.lower() not in (".html", ".htm") or self.page.is_dir():
            raise InputError(f"--page is {self.page}. Pass a file that ends in .html.")
        if is_confidential(given.dataset):
            raise InputError(f"The terms of {given.dataset} forbid a page of its texts.")

    def prepare(self, plan: Plan, stack: ProbeStack) -> Threshold | None:
        """Readies the page, and chooses any threshold. All ranks must call it together."""
        if page := self.page:
            plan.context.group.on_first(lambda: check_writable(page))
            scan = scan_of(plan)
            on_page = rows_that_fit(scan.rows, len(stack.centre))
            scan.keeps_all_layers = len(on_page) == len(scan.rows)
        if self.rate is None:
            return None
        if self.negatives:
            assert plan.trained is not None
            given, table = self.negatives
            given = replace(given, llm=plan.given.llm, cache_dir=plan.given.cache_dir)
            context = _with(plan, table)
            try:
                rows = plan_predict(given, context, plan.trained, self.layer, self.window)
            except InputError as error:
                message = str(error).replace("--data.dataset", "--negatives")
                raise type(error)(f"In --negatives: {message}") from error
            return threshold_on_negatives(rows, plan, stack, self.layer, self.rate)
        check_none_scanned(plan)
        asked = (self.layer, self.rate, plan.sign)
        if asked not in self.known:
            own = _with(plan, self.own_table)
            with torch.inference_mode(False):  # Probes are fitted, also under `Trainer.predict`.
                self.known[asked] = threshold_on_own_rows(plan, self.layer, self.rate, own)
        return self.known[asked]


def _with(plan: Plan, table: Table | None) -> Context:
    """The plan's context, with other rows in memory."""
    return replace(plan.context, in_memory=replace(plan.context.in_memory, table=table))


def check_writable(path: Path) -> None:
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(0, "Permission denied")
