"""Chooses a threshold for a false-positive rate, on negative rows that its probe has not seen.

Those are the user's own, or else the training rows, each scored by a probe that never saw its
group. A probe separates its own training rows too well to choose a threshold on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import settings_from
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.config.wording import counted, listed, shown
from cd_lightning.data.columns import all_matching
from cd_lightning.data.overlap import overlap
from cd_lightning.data.spellings import match_labels, says_yes
from cd_lightning.data.split import USUAL_FOLDS, Split, fold_numbers
from cd_lightning.data.table import IN_MEMORY
from cd_lightning.experiments.predict.windows import scan_of, some_rows
from cd_lightning.probes.batch import ALL
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.runs.checkpoints import CheckpointInfo, RowLength
from cd_lightning.runs.fitting import Fitting, gathered_scores
from cd_lightning.runs.plan import Context, Plan
from cd_lightning.runs.states import StateLoader
from cd_lightning.runs.terminal import wrapped
from cd_lightning.runs.trained import plan_own_rows, predicted_scores
from cd_lightning.stats.arrays import Array, Integers
from cd_lightning.stats.scores import Scores

SATURATED_LOGIT = 20  # Beyond it, a probability has too few digits left to serve as a threshold.


@dataclass(frozen=True)
class Threshold:
    """Rows with a logit above `logit` count as positive.

    Attributes:
        recall: The share of the positive rows that passed, among those that it was chosen on.
            None if it was chosen on the user's negative rows.
        longest: The greatest lengths among the user's negative rows, of which `notices` warn.
    """

    logit: float
    false_positive_rate: float
    n_negatives: int
    recall: float | None
    longest: RowLength | None = None
    notices: Sequence[Notice] = ()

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
    recall = float(np.mean(logits[labels == 1] > logit)) if labels.any() else None
    return Threshold(logit, rate, len(negatives), recall)


def check_rate(
    trained: CheckpointInfo, rate: float, positive_label: str | None, has_negatives: bool
) -> None:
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
    if not has_negatives:
        negative = int(classes != trained.settings.classes)
        _check_enough_trained(rate, trained.class_counts[negative], classes[0])


def threshold_on_negatives(
    negatives: Plan, new: Plan, stack: ProbeStack, layer: int, rate: float
) -> Threshold:
    """The threshold for the `new` rows, from `negatives` that are scored in the same way."""
    assert negatives.trained is not None
    table = negatives.loaded.row_log.table
    classes = negatives.task.classes
    for column in all_matching(table.columns, negatives.trained.settings.label_columns):
        if 1 in match_labels(set(table.texts(column)), classes).values():
            raise InputError(
                f'--negatives has rows whose "{shown(column)}" is "{shown(classes[1])}", the label '
                "to be flagged. Keep only the negative rows."
            )
    of_new, of_negatives = (len(scan_of(p).rows) / len(p.loaded.rows) for p in (new, negatives))
    if of_new > 2 * of_negatives + rate or of_new > of_negatives == 0:
        raise InputError(
            f"{len(scan_of(new).rows):,} of {len(new.loaded.rows):,} new rows are long, and are "
            f"scored by their highest window, but only {of_negatives:.0%} of --negatives. Pass "
            "negative rows as long as the new ones."
        )
    rows = negatives.loaded.rows
    shared = overlap(negatives.trained.seen, rows, negatives.prompts)
    unseen = shared.unseen - shared.folds.keys()
    distinct = list({(row.texts, row.mark): row for row in rows if row.id in unseen}.values())
    wanted = "negative rows that were not in training, and --negatives"
    _check_enough(rate, len(distinct), wanted, "add more such rows")

    states = StateLoader(negatives)
    scores = predicted_scores(stack, states.test_batch(), negatives, layer)
    logits = scores.only({row.id for row in distinct}).outputs[0, 0]
    threshold = threshold_for(logits, np.zeros(len(logits), dtype=int), rate)
    notices = [replace(each, message=f"In --negatives: {each.message}") for each in states.notices]
    if unused := len(rows) - len(distinct):
        message = f"Left out {counted(unused, 'row')} of --negatives: repeats, or training rows."
        notices.append(Notice("seen_in_training", message))
    longest = replace(negatives.longest(distinct), averaged=0)  # Windows average alike.
    return replace(threshold, longest=longest, notices=notices)


def check_none_scanned(new: Plan) -> None:
    """Refuses rows for which the run's own cannot set a threshold."""
    if scanned := scan_of(new).rows:
        raise InputError(
            f"The highest window of tokens scores {some_rows(new, scanned)}. More windows give "
            "more false alarms, so the training rows cannot set a false-positive rate there. Pass "
            "negative rows like the new ones as --negatives."
        )


def threshold_on_own_rows(new: Plan, layer: int, rate: float, context: Context) -> Threshold:
    """The threshold for the `new` rows, from the run's own. `context` has any in memory."""
    trained = new.trained
    assert trained is not None
    negative = int(new.sign < 0)  # Its index among the run's classes.
    own_rows = trained.own_rows_beside(new.given)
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
    # A repeated prompt tells nothing new.
    negatives = {plan.keys[row.id] for row in plan.split.train if row.label == negative}
    _check_enough_trained(rate, len(negatives), new.task.classes[0])
    scores = out_of_fold_scores(plan, trained, layer)
    return threshold_for(new.sign * scores.outputs[0, 0], scores.labels ^ negative, rate)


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


def _check_enough_trained(rate: float, count: int, label: str) -> None:
    rows = f'training rows with the negative label, "{shown(label)}", and the run'
    _check_enough(rate, count, rows, "`fit` on more such rows, or pass others as --negatives")


def _check_enough(rate: float, count: int, rows: str, cure: str) -> None:
    needed = math.ceil(1 / rate - 1e-9)  # The fewest rows of which one is no more than the rate.
    if count < needed:
        higher_rate = f"Pass {-(-1000 // count) / 1000:g} or more, or " if count > 1 else "Please "
        raise InputError(
            f"A false-positive rate of {rate:g} needs {needed:,} different {rows} has "
            f"{count:,}. {higher_rate}{cure}."
        )


def threshold_in_words(threshold: Threshold | None, classes: Sequence[str]) -> list[str]:
    """The lines on a threshold for a false-positive rate, if there is one."""
    if threshold is None:
        return []
    negative, positive = map(shown, classes)
    above = _above_logit(threshold.logit)
    share = f"at most {100 * threshold.false_positive_rate:g}% of the {threshold.n_negatives:,}"
    passes = f"It flags {share} rows of --negatives."
    if threshold.recall is not None:
        passes = (
            f'In cross-validation, it flags {share} "{negative}" training rows, and '
            f'{threshold.recall:.0%} of the "{positive}" ones.'
        )
    return wrapped([f'Threshold: "{positive}" is {above}. {passes}'])


def _above_logit(logit: float) -> str:
    """A threshold in words, such as "a probability above 0.7"."""
    if abs(logit) >= SATURATED_LOGIT:
        return f"a logit above {logit:.6g}"
    digits = 6 + int(max(0, logit) / math.log(10))  # Near 1, the first digits are all nines.
    return f"a probability above {expit(logit):.{digits}g}"
