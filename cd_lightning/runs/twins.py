"""Refuses a split by row that puts twins, like texts with opposite labels, on both sides.

Whatever learns from one twin then gets the other wrong, and the curve sinks below its true height.
The words alone show that before the LLM runs.
"""

from contextlib import suppress
from statistics import NormalDist

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE
from cd_lightning.data.split import Split, fold_numbers
from cd_lightning.probes.logits import predictions
from cd_lightning.runs.baselines import rounds_of, text_scores
from cd_lightning.runs.plan import Plan

FOLDS = 5
# One run in a thousand, with the variance doubled: in folds, two rows mislead each other.
CERTAIN = NormalDist().inv_cdf(0.999) * 2**0.5


def check_twins(plan: Plan) -> None:
    """Does nothing where the user has settled the split or the groups."""
    settings = plan.settings
    is_settled = settings.group_column or settings.split_column
    if is_settled or plan.given.group_column in NONE:
        return
    if settings.is_regression or not plan.has_texts:
        return
    score, chance, error = _words_alone(plan, plan.split)
    if score < chance and not plan.split.folds:
        # All rows tell a fault from bad luck far better than the test rows alone.
        rows = [*plan.split.train, *plan.split.test]
        with suppress(InputError):  # A label may have too few rows for folds.
            folds = fold_numbers(rows, FOLDS, settings.seed, plan.prompts, "")
            score, chance, error = _words_alone(plan, Split(rows, rows, folds))
    if chance - score >= CERTAIN * error:
        raise InputError(
            f"Split by row, the words alone score {score:.2f} on {settings.dataset}, far below "
            f"chance ({chance:.2f}). So twins, like texts with opposite labels, lie on both sides "
            "of the split, and would drag the curve down. Name the column that twins share as "
            "--data.group_column, or pass --data.group_column none to split by row all the same."
        )


def _words_alone(plan: Plan, split: Split) -> tuple[float, float, float]:
    """The text baseline's balanced accuracy, its chance, and its standard error at chance."""
    scores = text_scores(plan, "balanced", rounds_of(split.train, split))
    counts = scores.labels.bincount()
    chance = 1 / int(counts.count_nonzero())
    row_weights = chance / counts[scores.labels].double()
    is_right = predictions(scores.logits[0]) == scores.labels
    unit_weights = scores.units.bincount(row_weights)
    variance = chance * (1 - chance) * float(unit_weights.square().sum())
    return float(row_weights[is_right].sum()), chance, variance**0.5
