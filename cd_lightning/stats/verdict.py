"""A curve's type, and its answer in two sentences that claim only what was measured.

The first sentence says whether and from where the labels can be read, and the second how well.
"""

import math
from dataclasses import dataclass
from typing import Literal

from cd_lightning.config.wording import capitalized
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.depth import concept_depth, first_to_beat, steepest_share
from cd_lightning.stats.metrics import METRICS
from cd_lightning.stats.points import ScorePoint, reaches, success_level
from cd_lightning.stats.significance import above_chance, below_chance, most_gain_over

EARLY = 0.25  # The concept depth below which a curve is early.
# A curve is sudden if it makes so much of its rise within so few of its layers. Both are shares.
SUDDEN_RISE = 0.5
SUDDEN_LAYERS = 0.1
NARROW = 0.05  # A probe that can gain no more than this over a bag of words adds nothing to it.
FAR_BELOW = 0.1  # A bag of words that is so far below chance would flatter the probe.
VerdictType = Literal[
    "early", "sudden", "gradual", "lexical", "hard", "undecided", "inverted", "shifted"
]


@dataclass(frozen=True)
class Verdict:
    """A curve's type and its answer. `early`, `sudden` and `hard` are the paper's three types."""

    type: VerdictType
    sentence: str


def verdict(
    curve: Curve,
    ranking: Curve | None = None,
    is_transfer: bool = False,
    text: Curve | None = None,
    targets: int = 1,
) -> Verdict:
    """Classifies a curve, and puts it into words.

    Args:
        ranking: A metric that ignores the probes' thresholds: AUC, or Spearman's correlation.
        is_transfer: Whether the probes were trained on another dataset.
        text: The bag of words, in the curve's metric.
        targets: How many targets of a regression the curve is the mean of.
    """
    if curve.top is None or curve.level >= 1:
        return Verdict("undecided", "All test rows have the same label, so they show nothing.")
    point = concept_depth(curve)
    inverted = _inversion(ranking) if ranking and is_transfer else None
    kind: VerdictType
    if point and _succeeds(curve):
        kind = _success_type(curve, point, text)
        opening = _reading(curve, point, text)
    else:
        shifted = None
        if ranking and ranking is not curve and not _succeeds(curve):
            shifted = _shift(ranking, is_transfer)
        kind, opening = _failure(curve, point, text, inverted, shifted)
    scores = _scores(curve, None if kind in ("inverted", "shifted") else point, text, targets)
    if inverted and kind != "inverted":
        scores += f", but the probes {inverted[1]}"
    return Verdict(kind, f"{capitalized(opening)}. {capitalized(scores)}.")


def read_from(point: ScorePoint, layers: int) -> str:
    """The concept depth in words that can follow "can be read"."""
    interval = " (95% interval {} to {})".format(*point.interval) if point.interval else ""
    return f"from layer {point.layer} of {layers}{interval}"


def _succeeds(curve: Curve) -> bool:
    return reaches(_top(curve), success_level(curve.level))


def _may_succeed(curve: Curve) -> bool:
    """Whether the upper end of the peak's interval would be a success."""
    ends = curve.interval_at(curve.peak or 0)
    return reaches(ends[1] if ends else _top(curve), success_level(curve.level))


def _success_type(curve: Curve, point: ScorePoint, text: Curve | None) -> VerdictType:
    if text is not None and _words_do_as_well(curve, text):
        return "lexical"
    if point.depth < EARLY:
        return "early"
    layers = math.ceil(SUDDEN_LAYERS * len(curve) - 1e-9)
    return "sudden" if reaches(steepest_share(curve, layers), SUDDEN_RISE) else "gradual"


def _failure(
    curve: Curve,
    point: ScorePoint | None,
    text: Curve | None,
    inverted: tuple[float, str] | None,
    shifted: tuple[float, str] | None,
) -> tuple[VerdictType, str]:
    """The type and the first sentence of a curve that does not succeed."""
    if inverted and not (shifted and shifted[0] > inverted[0]):
        return "inverted", f"the probes do not transfer: they {inverted[1]}"
    if shifted:
        return "shifted", shifted[1]
    kind: VerdictType = "undecided" if _may_succeed(curve) else "hard"
    if point:
        return kind, _reading(curve, point, text)
    if kind == "undecided":
        return kind, "the test rows are too few to tell whether the labels can be read"
    return kind, "the labels cannot be read significantly better than by chance"


def _reading(curve: Curve, point: ScorePoint, text: Curve | None) -> str:
    """The sentence on the concept depth, with whatever forbids quoting it alone."""
    weakly = "" if _may_succeed(curve) else "only weakly, "
    words = f"the labels can be read {weakly}{read_from(point, len(curve))}"
    before = curve.array[: point.layer]
    if text is not None and not first_to_beat(curve, text):
        better = "no better" if _words_do_as_well(curve, text) else "not significantly better"
        return f"{words}, {'and' if weakly else 'but'} {better} than from a bag of words"
    if len(before) and reaches(before.max(), _halfway_score(curve)):
        return f"{words}, after a temporary rise at layer {before.argmax()}"
    return words


def _scores(curve: Curve, point: ScorePoint | None, text: Curve | None, targets: int) -> str:
    """The sentence on the score at the concept depth and at the peak, and what it stands beside."""
    metric = METRICS[curve.name].words
    if targets > 1:
        metric = f"the mean {metric} of the {targets} targets"
    top = f"{_top(curve):z.2f}"
    if point is None:
        return f"{metric} peaks at {top}, at layer {curve.peak}, {_against(curve, text, True)}"
    if f"{point.score:z.2f}" == top:
        words = f"{metric} peaks there, at {top}"
    else:
        words = f"{metric} is {point.score:z.2f} there and peaks at {top}"
    words += f", {_against(curve, text, not _succeeds(curve))}"
    beats = first_to_beat(curve, text) if text else None
    if beats and beats.layer > point.layer:
        words += f", which the probe beats only from layer {beats.layer}"
    if not reaches(curve.array[-1], _halfway_score(curve)):
        words += f"; by the last layer it has fallen to {curve.array[-1]:z.2f}"
    return words


def _against(curve: Curve, text: Curve | None, is_low: bool) -> str:
    """The clause with the bag of words, and with chance where a reader needs that too."""
    levels = []
    if text is None or is_low or text.array[0] < curve.level - FAR_BELOW:
        levels.append(f"{curve.level:z.2f} by chance")
    if text is not None:
        levels.append(f"{text.array[0]:z.2f} for a bag of words")
    return f"against {' and '.join(levels)}"


def _top(curve: Curve) -> float:
    return math.nan if curve.top is None else curve.top


def _halfway_score(curve: Curve) -> float:
    return float(curve.level + _top(curve)) / 2


def _words_do_as_well(curve: Curve, text: Curve) -> bool:
    return not first_to_beat(curve, text) and most_gain_over(curve, text) <= NARROW


def _inversion(ranking: Curve) -> tuple[float, str] | None:
    """How far the rows are ranked the wrong way round, if they are, and words that say so."""
    layers = below_chance(ranking).nonzero()[0].tolist()
    if not layers:
        return None
    layer = min(layers, key=ranking.array.__getitem__)
    score = f"{METRICS[ranking.name].words} {ranking.array[layer]:.2f}"
    words = f"rank these rows the wrong way round at layer {layer} ({score})"
    return ranking.level - ranking.array[layer], words


def _shift(ranking: Curve, is_transfer: bool) -> tuple[float, str] | None:
    """How well the rows are ranked, and a clause on it, if only the threshold or scale is off."""
    metric = METRICS[ranking.name]
    rule = metric.ranking
    if rule is None or (rule.needs_new_data and not is_transfer):
        return None
    layer = ranking.peak or 0
    top = _top(ranking)
    if not above_chance(ranking)[layer] or top < rule.enough:
        return None
    words = (
        f"at layer {layer} the probe ranks the rows well ({metric.words} {top:.2f}), "
        f"but its {rule.ignores} does not suit them"
    )
    return top - ranking.level, words
