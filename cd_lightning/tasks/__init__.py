"""What probes are to predict. No code outside this package asks which task a run has."""

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.tasks.classification import Classification
from cd_lightning.tasks.regression import Regression
from cd_lightning.tasks.task import Task

__all__ = ["TASKS", "Task", "check_known_metric", "task_for"]

TASKS: dict[str, type[Task]] = {each.name: each for each in (Classification, Regression)}


def check_known_metric(metric: str) -> None:
    """Refuses a `--model.metric` that no task has."""
    known = ["auto", *(name for task in TASKS.values() for name in task.headline_metrics())]
    if metric not in known:
        raise InputError(f"--model.metric is {metric!r}. Pass one of: {', '.join(known)}.")


def task_for(settings: RecordedSettings) -> Task:
    """The task of a run. Its classes and its outputs are known once the labels have been read."""
    return TASKS[settings.task or Classification.name](settings)
