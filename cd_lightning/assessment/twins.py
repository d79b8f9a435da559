"""Refuses a split by row that puts twins, like texts with opposite labels, on both sides.

Whatever learns from one twin then gets the other wrong, and the curve sinks below its true height.
The words alone show that before the LLM runs.
"""

from contextlib import suppress
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from cd_lightning.analysis.bootstrap import Units
from cd_lightning.analysis.metrics import METRICS, measure
from cd_lightning.assessment.baselines import rounds_of, text_scores
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE
from cd_lightning.data.split import Split, fold_numbers
from cd_lightning.planning.plan import Plan

FOLDS = 5
# The z of one false alarm in 1,000 runs. The variance is doubled, as rows in folds are dependent.
CERTAIN = NormalDist().inv_cdf(0.999) * 2**0.5


def check_twins(plan: Plan) -> None:
    """Refuses a split with twins on both sides, unless the user chose the split or the groups."""
    settings = plan.settings
    is_settled = settings.group_column or settings.split_column
    if is_settled or plan.given.group_column in NONE:
        return
    metric = plan.task.twins_metric
    if metric is None or not plan.has_texts:
        return
    score, chance, error = _words_alone(plan, metric)
    if score < chance and not plan.split.folds:
        # All rows tell a fault from bad luck far better than the test rows alone.
        rows = [*plan.split.train, *plan.split.test]
        with suppress(InputError):  # A label may have too few rows for folds.
            folds = fold_numbers(rows, FOLDS, settings.seed, plan.prompts, "")
            score, chance, error = _words_alone(
                replace(plan, split=Split(rows, rows, folds)), metric
            )
    if chance - score >= CERTAIN * error:
        raise InputError(
            f"Split by row, the words alone score {score:.2f} on {settings.dataset}, far below "
            f"chance ({chance:.2f}). So twins, like texts with opposite labels, lie on both sides "
            "of the split, and would drag the curve down. Name the column that twins share as "
            "--data.group_column, or pass --data.group_column none to split by row all the same."
        )


def _words_alone(plan: Plan, metric: str) -> tuple[float, float, float]:
    """The text baseline's score, its chance level, and its standard error at chance."""
    scores = text_scores(plan, "balanced", rounds_of(plan.split.train, plan.split))
    curve = measure(scores, [metric])[metric]
    least_error = METRICS[metric].least_error
    assert least_error is not None
    return curve.array[0], curve.level, float(np.max(least_error(scores, Units(scores.units))))
