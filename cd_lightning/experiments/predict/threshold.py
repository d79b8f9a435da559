"""Chooses a threshold on the training rows, each scored by a probe that never saw its group.

A probe separates its own training rows too well, so a threshold from those lets too many pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit

from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import settings_from
from cd_lightning.config.settings import DataSettings, ProbeSettings
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.spellings import says_yes
from cd_lightning.data.split import USUAL_FOLDS, Split, fold_numbers
from cd_lightning.data.table import IN_MEMORY
from cd_lightning.probes.batch import ALL
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.fitting import Fitting, gathered_scores
from cd_lightning.runs.plan import Context, Plan
from cd_lightning.runs.states import StateLoader
from cd_lightning.runs.terminal import wrapped
from cd_lightning.runs.trained import plan_own_rows
from cd_lightning.stats.arrays import Array, Integers
from cd_lightning.stats.scores import Scores

SATURATED_LOGIT = 20  # Beyond it, a probability has too few digits left to serve as a threshold.


@dataclass(frozen=True)
class Threshold:
    """Rows with a logit above `logit` count as positive.

    Attributes:
        recall: The share of the positive rows that passed, among those that it was chosen on.
    """

    logit: float
    false_positive_rate: float
    n_negatives: int
    recall: float

    @property
    def probability(self) -> float:
        return float(expit(self.logit))


def threshold_for(logits: Array, labels: Integers, rate: float) -> Threshold:
    """Chooses a threshold on rows that their probe was not trained on. logits, labels: [rows].

    A new negative row lies above the k-th highest of n with a chance of k / (n + 1). So k is the
    greatest for which that is within the `rate`.
    """
    negatives = np.sort(logits[labels == 0])[::-1]
    rank = int(rate * (len(negatives) + 1) + 1e-9)
    assert rank >= 1, "too few negative rows"
    logit = float(negatives[rank - 1])
    return Threshold(logit, rate, len(negatives), float(np.mean(logits[labels == 1] > logit)))


def check_rate(trained: CheckpointInfo, rate: float, positive_label: str | None) -> None:
    """Refuses a false-positive rate that the run's labels cannot give a threshold for."""
    if not 0 < rate < 1:
        raise InputError(f"The false-positive rate is {rate}. Pass a share, such as 0.05 for 5%.")
    if len(trained.class_counts) != 2:
        raise InputError("A false-positive rate is for a run with two labels. Leave it out.")
    classes = trained.classes_with_positive(positive_label)
    is_named = positive_label or trained.row_flags.get("positive_label")
    if not (is_named or says_yes(classes[1], classes[0])):
        raise InputError(
            f"A false-positive rate needs to know which of {listed(classes)} is to be flagged. "
            "Name it as --data.positive_label, or in Python as positive_label."
        )
    negative = _negative_class(trained, positive_label)
    _check_enough_negatives(classes[0], rate, trained.class_counts[negative])


def _negative_class(trained: CheckpointInfo, positive_label: str | None) -> int:
    """The index, among the run's classes, of the one that is not to be flagged."""
    return int(trained.classes_with_positive(positive_label) != trained.settings.classes)


def choose_threshold(
    trained: CheckpointInfo,
    layer: int,
    rate: float,
    positive_label: str | None,
    own_rows: DataSettings,
    context: Context,
) -> Threshold:
    """The threshold of a layer's probe for a false-positive `rate`. `own_rows` name the run's."""
    check_rate(trained, rate, positive_label)
    if own_rows.dataset == IN_MEMORY and context.in_memory.table is None:
        raise InputError(
            "The threshold is chosen on the run's own rows, which were only in memory. Use the "
            "Result that probe gave, and not its folder, or save the rows and probe their file."
        )
    try:
        plan = plan_own_rows(own_rows, context, trained)
    except InputError as error:
        raise InputError(
            f"The threshold is chosen on the run's own rows, which cannot be read again. {error}"
        ) from error
    negative = _negative_class(trained, positive_label)
    # A repeated prompt tells nothing new.
    negatives = {plan.keys[row.id] for row in plan.split.train if row.label == negative}
    _check_enough_negatives(plan.task.classes[negative], rate, len(negatives))
    scores = out_of_fold_scores(plan, trained, layer)
    logits = -scores.outputs[0, 0] if negative else scores.outputs[0, 0]
    return threshold_for(logits, scores.labels ^ negative, rate)


def out_of_fold_scores(plan: Plan, trained: CheckpointInfo, layer: int) -> Scores:
    """The training rows' scores at one layer, by probes like the run's that are fitted in folds."""
    rows = plan.split.train
    seed = plan.settings.seed
    flag = "the false-positive rate"
    folds = plan.split.folds or fold_numbers(rows, USUAL_FOLDS, seed, plan.prompts, flag)
    l2 = trained.outcome.l2[layer]
    settings = settings_from(
        ProbeSettings, trained.settings, l2=l2, choose_layer=False, statistics=False
    )
    whole = StateLoader(plan).batch_of(rows)
    batch = whole.but(states=whole.states[slice(layer, layer + 1), ALL])
    in_folds = replace(plan, split=Split(rows, rows, folds))
    stack, _ = Fitting(in_folds, settings).trained_on(batch)
    parts = torch.tensor([folds[row] + 1 for row in batch.ids])
    return gathered_scores(stack, batch.but(parts=parts), plan.context.group)


def _check_enough_negatives(label: str, rate: float, count: int) -> None:
    needed = math.ceil(1 / rate - 1e-9)  # The fewest rows of which one is no more than the rate.
    if count < needed:
        least = -(-1000 // count) / 1000
        raise InputError(
            f"A false-positive rate of {rate:g} needs {needed:,} different training rows with the "
            f'negative label, "{shown(label)}", and the run has {count:,}. Pass {least:g} or more, '
            "or `fit` on more such rows."
        )


def threshold_in_words(threshold: Threshold | None, classes: Sequence[str]) -> list[str]:
    """The lines on a threshold for a false-positive rate, if there is one."""
    if threshold is None:
        return []
    negative, positive = map(shown, classes)
    above = _above_logit(threshold.logit)
    line = (
        f'Threshold: "{positive}" is {above}. Out of fold, that passes at most '
        f'{100 * threshold.false_positive_rate:g}% of the {threshold.n_negatives:,} "{negative}" '
        f'training rows, and {threshold.recall:.0%} of the "{positive}" ones.'
    )
    return wrapped([line])


def _above_logit(logit: float) -> str:
    """A threshold in words, such as "a probability above 0.7"."""
    if abs(logit) >= SATURATED_LOGIT:
        return f"a logit above {logit:.6g}"
    digits = 6 + int(max(0, logit) / math.log(10))  # Near 1, the first digits are all nines.
    return f"a probability above {expit(logit):.{digits}g}"
