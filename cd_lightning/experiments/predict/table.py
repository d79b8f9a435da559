"""The table of predictions, which the `predict` command writes and `Result.predict` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import RESPONSE
from cd_lightning.config.wording import counted
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.writers import Cell, input_columns
from cd_lightning.experiments.predict.threshold import Threshold
from cd_lightning.experiments.predict.windows import HOW_TO_SCAN, far_longer, scan_of, some_rows
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.states import StateLoader
from cd_lightning.stats.scores import Scores
from cd_lightning.stats.warnings import training_warnings
from cd_lightning.tasks import Task, task_for


@dataclass(frozen=True)
class Predictions:
    """The table's `columns`, with a cell for each row of the input, and the warnings about it.

    `task` is the run's, with its classes in the order that the table has them.
    """

    columns: dict[str, Sequence[Cell]]
    notices: list[Notice]
    task: Task
    threshold: Threshold | None


def copied_columns(plan: Plan, taken: Sequence[str] = ()) -> dict[str, Sequence[Cell]]:
    """The input's columns that the table repeats."""
    return (
        {}
        if is_confidential(plan.settings.dataset)
        else input_columns(plan.loaded.row_log.table, taken)
    )


def predictions(
    loader: StateLoader, trained: CheckpointInfo, scores: Scores, threshold: Threshold | None
) -> Predictions:
    """The input's rows with one layer's `scores`. A row that was left out has empty cells."""
    plan = loader.plan
    ours: dict[str, list[Cell]] = {}
    if plan.responses:
        ours[RESPONSE] = [plan.responses[row].text for row in scores.ids]
    task = task_for(replace(trained.settings, classes=plan.settings.classes))
    ours |= task.answer_columns(scores.outputs[0])
    if threshold is not None:
        is_positive = scores.outputs[0, 0] > threshold.logit
        ours["prediction"] = [task.classes[each] for each in is_positive.tolist()]
        ours["threshold"] = [threshold.probability] * len(scores.ids)
    too_long, of_lengths = _too_long(plan, trained, threshold)
    if trained.longest is not None or too_long:
        ours["too_long"] = [row in too_long for row in scores.ids]
    scan = scan_of(plan)
    if trained.is_mean_of_tokens and not is_confidential(plan.settings.dataset):
        passages = {row: scan.rows[row].text_at(own.tokens) for row, own in scan.highest.items()}
        ours["passage"] = [passages[row].strip() if row in passages else None for row in scores.ids]
    notices = [
        *loader.notices,
        *scan.notices,
        *(threshold.notices if threshold else ()),
        *training_warnings(trained.outcome.converged, ()),
        *of_lengths,
    ]
    all_rows = range(len(plan.loaded.row_log.table))
    columns = {"row": all_rows, **copied_columns(plan, ["row", *ours])}
    for name, cells in ours.items():
        by_id = dict(zip(scores.ids, cells, strict=True))
        columns[name] = [by_id.get(row) for row in all_rows]
    return Predictions(columns, list(dict.fromkeys(notices)), task, threshold)


def _too_long(
    plan: Plan, trained: CheckpointInfo, threshold: Threshold | None
) -> tuple[set[int], list[Notice]]:
    """The ids of the rows whose prediction cannot be trusted at their length, and the warnings."""
    scan = scan_of(plan)
    notices = []
    if scan.rows and threshold is None:
        message = (
            f"The highest-scoring window of {counted(scan.size, 'token')} gives the probability of "
            f"{some_rows(plan, scan.rows)}. Among many windows one is often high by chance, so "
            "the column prediction has many false positives. Compare rows of like length, or pass "
            "--false_positive_rate with --negatives."
        )
        notices.append(Notice("windows", message))
    if scan.rows:  # No other row is then too long for the probe.
        scanned = (row for row in plan.loaded.rows if row.id in scan.rows)
        too_long = far_longer(plan, scanned, threshold.longest if threshold else None)
        why = (
            "row of --negatives. More windows give more false alarms, so the rate does not hold "
            "there. Add negative rows of their length."
        )
    else:
        too_long = far_longer(plan, plan.split.test, trained.longest)
        why = (
            "training row. A probe can miss in a long text what it finds in a short one, so "
            "neither its probability nor a threshold holds there. To have long rows scanned in "
            f"windows, {HOW_TO_SCAN}. Or split such texts."
        )
    if too_long:
        marked = f"The column too_long marks {some_rows(plan, too_long)}"
        notices.append(Notice("too_long", f"{marked}, of over twice the length of any {why}"))
    return too_long, notices
