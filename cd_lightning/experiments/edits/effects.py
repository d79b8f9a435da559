"""From the answers' scores under edits to the layers at which an LLM uses a concept."""

from dataclasses import dataclass

import numpy as np

from cd_lightning.experiments.edits.directions import pair_weights
from cd_lightning.experiments.edits.record import USED, Use, UsedPoint
from cd_lightning.stats.arrays import Array, Integers, as_list, ratio
from cd_lightning.stats.bootstrap import Resamples, Units, layer_interval, observed, resampled
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import measure_and_resample
from cd_lightning.stats.scores import Scores
from cd_lightning.stats.significance import above_chance


@dataclass(frozen=True)
class EditedAnswers:
    """The test rows' scores for each label's answer: log-probabilities, but for a constant.

    Attributes:
        plain: Without an edit: [rows, answers].
        edited: With each layer's state moved towards `others`: [rows, layers, answers].
        at_random: The same, with the state moved as far in a random direction.
        others: For each row, a label other than its own.
        groups: The rows' groups, if the gap is to be taken within them.
    """

    plain: Array
    edited: Array
    at_random: Array
    labels: Integers
    others: Integers
    units: Integers
    groups: Integers | None = None


@dataclass(frozen=True)
class Effects:
    """The edits' findings. If the LLM lacks the behaviour, `lack` says what shows that.

    The curves are:
        effect: The mean shift of the log-odds towards the other answer, over the gap.
        flipped: The share of the rightly answered rows that get the other answer.
        random_effect: The effect of a shift as long, in a random direction.
    """

    curves: list[Curve]
    use: Use
    lack: str | None


def effects(rows: EditedAnswers, answers: list[str], seed: int) -> Effects:
    """What the edits do to the LLM's answers, layer by layer."""
    before = _odds_of_other(rows.plain[:, None], rows)
    shifts = {
        "effect": _odds_of_other(rows.edited, rows) - before,
        "random_effect": _odds_of_other(rows.at_random, rows) - before,
    }

    def statistic(weights: Array) -> dict[str, Array]:
        shares = (weights / weights.sum(0)).T
        gaps = _gaps(rows, shares)[:, None]
        found = {name: ratio(shares @ each, np.abs(gaps)) for name, each in shifts.items()}
        return found | {"gap": gaps}

    units = Units(rows.units)
    values = observed(statistic, units.n_rows)
    draws = resampled(statistic, units, seed)
    effect, gap = (
        Curve.from_resamples(name, values[name], 0.0, Resamples(draws[name], units))
        for name in ("effect", "gap")
    )
    lack = _lack_of_behaviour(rows, gap, seed)
    is_right = rows.plain.argmax(1) == rows.labels
    flips = rows.edited[is_right].argmax(-1) == rows.others[is_right, None]
    flipped = ratio(flips.sum(0), np.array(len(flips)))
    curves = [
        effect,
        Curve("flipped", as_list(flipped)),
        Curve("random_effect", as_list(values["random_effect"]), 0.0),
    ]
    use = Use(
        answers=answers,
        own_accuracy=float(is_right.mean()),
        gap=as_list(np.abs(values["gap"]))[0],
        used_from=None if lack else _used(effect, 0),
        used_until=None if lack else _used(effect, -1),
        within_groups=rows.groups is not None,
        has_behaviour=lack is None,
        n_edited=len(rows.labels),
    )
    return Effects(curves, use, lack)


def _lack_of_behaviour(rows: EditedAnswers, gap: Curve, seed: int) -> str | None:
    """A clause saying that the LLM's log-odds do not tell the labels apart, or None if they do.

    One answer may always be the likelier, since only ranks count.
    """
    odds = (rows.plain - rows.plain.mean(1, keepdims=True)).T
    if rows.groups is not None:
        by_group = Units(rows.groups)
        odds -= (by_group.sums(odds) / by_group.sizes)[:, by_group.of_row]
    logits = odds[1:] if len(odds) == 2 else odds
    scores = Scores(list(range(len(rows.labels))), rows.labels, rows.units, logits[None])
    auc = measure_and_resample(scores, ["auc"], seed)["auc"]
    if not above_chance(auc).item():
        score = f"AUC {auc.array[0]:.2f}"
        return f"the LLM's log-odds do not significantly tell the labels apart ({score})"
    if not above_chance(gap).item():
        return "the labels do not significantly move the LLM's mean log-odds"
    return None


def _odds_of_other(scores: Array, rows: EditedAnswers) -> Array:
    """The log-odds of a row's other answer against its own: [rows, any, answers] -> [rows, any]."""
    numbers = np.arange(len(scores))
    return np.asarray(scores[numbers, :, rows.others] - scores[numbers, :, rows.labels])


def _gaps(rows: EditedAnswers, shares: Array) -> Array:
    """[draws]: how far apart two labels' mean log-odds lie, over the rows' pairs of labels.

    shares: [draws, rows], which add up to 1 in each draw.
    """
    labels = rows.labels
    total = np.zeros(len(shares))
    for own, other in set(zip(labels.tolist(), rows.others.tolist(), strict=True)):
        odds = rows.plain[:, own] - rows.plain[:, other]
        counted = 1.0 if rows.groups is None else pair_weights(labels, rows.groups, own, other)
        means = []
        for label in (own, other):
            weights = counted * (labels == label)
            means.append(ratio(shares @ (odds * weights), shares @ weights))
        weight = shares[:, (labels == own) & (rows.others == other)].sum(1)
        total += np.where(weight > 0, weight * (means[0] - means[1]), 0)
    return total


def _used(effect: Curve, end: int) -> UsedPoint | None:
    """The first layer with enough effect, or with an `end` of -1 the last."""
    own = np.flatnonzero(effect.array >= USED)
    if not len(own):
        return None
    layer = int(own[end])
    in_resamples = (np.flatnonzero(each >= USED) for each in effect.bootstrap.draws)
    layers = [int(each[end]) for each in in_resamples if len(each)]
    return UsedPoint(layer, layer / len(effect), layer_interval([*layers, layer], layer))
