"""From the answers' scores under edits to the layers at which an LLM uses a concept."""

import numpy as np
from numpy.typing import NDArray

from cd_lightning.analysis.depths import central
from cd_lightning.analysis.significance import Array, Units, exceeds
from cd_lightning.base.records import Causal, UsedPoint

USED = 0.5  # The effect from which a layer counts as used.
Integers = NDArray[np.int64]


def effects(
    scores: Array, labels: Integers, others: Integers, units: Units, seed: int, answers: list[str]
) -> tuple[Causal, bool]:
    """The effects, and whether the LLM's own answers are significantly above chance.

    scores: [rows, 1 + 2 × layers, answers], which are log-probabilities but for a constant: without
    an edit, with each layer's towards the row's `others` label, and with each layer's random one.
    """
    rows, layers = np.arange(len(labels)), scores.shape[1] // 2
    odds = scores[rows, :, others] - scores[rows, :, labels]  # Of the other answer.
    shifts, answered = odds[:, 1:] - odds[:, :1], scores.argmax(-1)
    is_right = answered[:, 0] == labels

    def of_draws(weights: Array) -> tuple[Array, Array]:
        shares = weights[:, units.of_row] / (weights @ units.sizes)[:, None]
        gaps = _gaps(scores[:, 0], labels, others, shares)
        sizes = np.abs(gaps)[:, None]
        moved = shares @ shifts
        return np.divide(moved, sizes, out=np.full_like(moved, np.nan), where=sizes > 0), gaps

    ((effect,), (gap,)), chance = (
        of_draws(units.unit_weights),
        np.bincount(labels).max() / len(rows),
    )
    draws = np.concatenate([of_draws(each)[0][:, :layers] for each in units.resamples(seed)])
    draws = draws[np.isfinite(draws).all(1)]
    behaves = (
        gap > 0 and exceeds(units.sums(is_right[None]), units, chance, units.unit_weights).item()
    )
    used_from, used_until = (
        _used(effect[:layers], draws, end) if behaves else None for end in (0, -1)
    )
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
        used_from=used_from,
        used_until=used_until,
    )
    return causal, bool(behaves)


def _gaps(plain: Array, labels: Integers, others: Integers, shares: Array) -> Array:
    """[draws]: how far apart two labels' mean log-odds lie, over the rows' pairs of labels."""
    total = np.zeros(len(shares))
    for own, other in set(zip(labels.tolist(), others.tolist(), strict=True)):
        odds, means = plain[:, own] - plain[:, other], []
        for label in (own, other):
            sizes = shares[:, labels == label].sum(1)
            means.append(shares @ (odds * (labels == label)) / np.where(sizes > 0, sizes, np.nan))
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
