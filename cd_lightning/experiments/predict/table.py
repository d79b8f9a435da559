"""The table of predictions, which the `predict` command writes and `Result.predict` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import RESPONSE
from cd_lightning.config.wording import counted
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.writers import Cell, input_columns
from cd_lightning.experiments.predict.threshold import Threshold
from cd_lightning.runs.checkpoints import CheckpointInfo, RowLength
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.states import StateLoader
from cd_lightning.stats.scores import Scores
from cd_lightning.stats.warnings import training_warnings
from cd_lightning.tasks import Task, task_for

FAR_LONGER = 2  # A row is marked if it is over this many times as long as any training row.


@dataclass(frozen=True)
class Predictions:
    """The table's `columns`, with a cell for each row of the input, and the warnings about it.

    `task` is the run's, with its classes in the order that the table has them.
    """

    columns: dict[str, Sequence[Cell]]
    notices: list[Notice]
    task: Task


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
    notices = [*loader.notices, *training_warnings(trained.outcome.converged, ())]
    if trained.longest is not None:
        too_long = _too_long(plan, trained.longest)
        ours["too_long"] = [row in too_long for row in scores.ids]
        notices += _too_long_notices(plan, too_long)
    all_rows = range(len(plan.loaded.row_log.table))
    columns = {"row": all_rows, **copied_columns(plan, ["row", *ours])}
    for name, cells in ours.items():
        by_id = dict(zip(scores.ids, cells, strict=True))
        columns[name] = [by_id.get(row) for row in all_rows]
    return Predictions(columns, notices, task)


def _too_long(plan: Plan, longest: RowLength) -> set[int]:
    """The ids of the rows that are far longer than any training row.

    Tokens alone would not do, since a long template or a cut hides the length of a row's own text.
    """
    lengths = {row.id: plan.length(row) for row in plan.split.test}
    return {
        row
        for row, own in lengths.items()
        if own.tokens > FAR_LONGER * longest.tokens
        or own.characters > FAR_LONGER * longest.characters
    }


def _too_long_notices(plan: Plan, too_long: set[int]) -> list[Notice]:
    if not too_long:
        return []
    example = plan.loaded.row_log.table.place(min(too_long))
    message = (
        f"The column too_long marks {counted(len(too_long), 'row')}, such as "
        f"{example}, of over twice the length of any training row. A probe "
        "can miss in a long text what it finds in a short one, so neither its probability nor a "
        "threshold holds there. Split such texts, or `fit` on rows of their length."
    )
    return [Notice("too_long", message)]
