"""From the answers' scores under edits to the layers at which an LLM uses a concept."""

import numpy as np
from numpy.typing import NDArray

from cd_lightning.analysis.bands import class_curves, resampled
from cd_lightning.analysis.depths import central
from cd_lightning.analysis.significance import ALPHA, Array, Units
from cd_lightning.analysis.within_groups import pair_weights
from cd_lightning.base.records import Causal, Curves, UsedPoint

USED = 0.5  # The effect from which a layer counts as used.
Integers = NDArray[np.int64]


def effects(
    scores: Array,
    labels: Integers,
    others: Integers,
    units: Units,
    seed: int,
    answers: list[str],
    groups: Integers | None = None,
) -> tuple[Causal, str | None]:
    """The effects, and if the LLM lacks the behaviour, what shows that.

    scores: [rows, 1 + 2 × layers, answers], which are log-probabilities but for a constant: without
    an edit, with each layer's towards the row's `others` label, and with each layer's random one.
    With `groups`, the gap is taken within them.
    """
    rows = np.arange(len(labels))
    layers = scores.shape[1] // 2
    odds = scores[rows, :, others] - scores[rows, :, labels]  # Of the other answer.
    shifts = odds[:, 1:] - odds[:, :1]
    answered = scores.argmax(-1)
    is_right = answered[:, 0] == labels

    def of_draws(weights: Array) -> tuple[Array, Array]:
        shares = weights[:, units.of_row] / (weights @ units.sizes)[:, None]
        gaps = _gaps(scores[:, 0], labels, others, shares, groups)
        sizes = np.abs(gaps)[:, None]
        moved = shares @ shifts
        return np.divide(moved, sizes, out=np.full_like(moved, np.nan), where=sizes > 0), gaps

    (effect,), (gap,) = of_draws(units.unit_weights)
    draws, gaps = map(np.concatenate, zip(*map(of_draws, units.resamples(seed)), strict=True))
    draws = draws[np.isfinite(draws).all(1), :layers]
    lack = _lack_of_behaviour(scores[:, 0], labels, units, groups, np.append(gaps, gap), seed)
    flips = answered[is_right, 1 : 1 + layers] == others[is_right, None]
    causal = Causal(
        answers=answers,
        own_accuracy=float(is_right.mean()),
        gap=float(abs(gap)) if np.isfinite(gap) else None,
        effect=_listed(effect[:layers]),
        effect_interval=[
            central([*own, value], value) if np.isfinite(value) else None
            for value, own in zip(effect, draws.T, strict=False)
        ],
        flipped=_listed(flips.mean(0)) if len(flips) else [None] * layers,
        random_effect=_listed(effect[layers:]),
        used_from=None if lack else _used(effect[:layers], draws, 0),
        used_until=None if lack else _used(effect[:layers], draws, -1),
        within_groups=groups is not None,
    )
    return causal, lack


def _lack_of_behaviour(
    plain: Array, labels: Integers, units: Units, groups: Integers | None, gaps: Array, seed: int
) -> str | None:
    """What shows that the LLM's log-odds do not tell the labels apart, if anything does.

    One answer may always be the likelier, since ranks count. plain: [rows, answers]; gaps: [draws].
    """
    odds = (plain - plain.mean(1, keepdims=True)).T
    if groups is not None:
        alike = Units(groups)
        odds -= (alike.sums(odds) / alike.sizes)[:, alike.of_row]
    scored = (
        plain.argmax(1)[None],
        odds[None, 1:] if len(odds) == 2 else odds[None],
        labels,
        units,
    )
    (auc,) = resampled(*scored, units.unit_weights, ["auc"])["auc"].tolist()
    if not class_curves(Curves(auc=auc), *scored, seed)["auc"].above_chance().item():
        return f"the LLM's log-odds do not significantly tell the labels apart (AUC {auc[0]:.2f})"
    gaps = gaps[np.isfinite(gaps)]
    if not len(gaps) or np.quantile(gaps, ALPHA) <= 0:
        return "the labels do not significantly move the LLM's mean log-odds"
    return None


def _gaps(
    plain: Array, labels: Integers, others: Integers, shares: Array, groups: Integers | None
) -> Array:
    """[draws]: how far apart two labels' mean log-odds lie, over the rows' pairs of labels."""
    total = np.zeros(len(shares))
    for own, other in set(zip(labels.tolist(), others.tolist(), strict=True)):
        odds = plain[:, own] - plain[:, other]
        counted = 1.0 if groups is None else pair_weights(labels, groups, own, other)
        means = []
        for label in (own, other):
            row_weights = counted * (labels == label)
            sizes = shares @ row_weights
            means.append(shares @ (odds * row_weights) / np.where(sizes > 0, sizes, np.nan))
        weight = shares[:, (labels == own) & (others == other)].sum(1)
        total += np.where(weight > 0, weight * (means[0] - means[1]), 0)
    return total


def _used(effect: Array, draws: Array, end: int) -> UsedPoint | None:
    """The first layer with enough effect, or with an `end` of -1 the last."""
    layers = [int(found[end]) for each in draws if len(found := np.flatnonzero(each >= USED))]
    if not len(own := np.flatnonzero(effect >= USED)):
        return None
    low, high = central([*layers, layer := int(own[end])], around=layer)
    return UsedPoint(layer, layer / len(effect), [int(low), int(high)])


def _listed(values: Array) -> list[float | None]:
    return [each if np.isfinite(each) else None for each in values.tolist()]
