"""A curve in a few sentences, which claim only what was measured."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from cd_lightning.analysis.points import COMPREHENSION, Rise, ScorePoint, reaches, success_level
from cd_lightning.base.records import METRIC_WORDS

if TYPE_CHECKING:  # A result loads without numpy.
    from cd_lightning.analysis.curve import MetricCurve

EARLY = 0.25  # The concept depth below which a curve is early.
SUDDEN = 0.1  # The share of the layers within which a sudden rise is over.
NARROW = 0.05  # A probe that can gain no more than this over the words alone adds nothing to them.
_SHORT = f"{COMPREHENSION:.0%} of the way from chance to a perfect score"
VerdictType = Literal[
    "early", "sudden", "gradual", "lexical", "hard", "undecided", "inverted", "shifted"
]


@dataclass(frozen=True)
class Verdict:
    """A curve's type and its sentence. `early`, `sudden` and `hard` are the paper's three types."""

    type: VerdictType
    sentence: str


def verdict(
    curve: "MetricCurve",
    ceiling: float,
    ranking: "MetricCurve | None",
    is_transfer: bool = False,
    text: "MetricCurve | None" = None,
) -> Verdict:
    """Classifies a curve.

    Args:
        ceiling: The upper end of the peak's interval.
        ranking: A metric that ignores the probes' thresholds: AUC, or Spearman's correlation.
        text: The words alone, in the curve's metric.
    """
    top = curve.values[curve.peak]
    if math.isnan(top) or curve.chance >= 1:
        return Verdict("undecided", "Undecided: all test rows have the same label.")
    point = curve.concept_depth()
    if point is None or not reaches(top, success_level(curve.chance)):
        kind, opening = _failure(curve, point is not None, ceiling, ranking, is_transfer)
        sentences = [opening]
        if point is not None:
            sentences.append(f"What there is can be read from {_where(point, curve)}.")
            sentences += [_against_words(curve, text)] if text else []
    else:
        kind = _success_type(curve, point, text)
        sentences = [_reading(curve, point), _shape(curve)]
        if text is not None:
            sentences.insert(0 if kind == "lexical" else 2, _against_words(curve, text))
    if kind != "inverted" and ranking and is_transfer and (inverted := _inversion(ranking)):
        sentences.append(f"But {inverted[1]}.")
    return Verdict(kind, " ".join(sentences))


def _success_type(
    curve: "MetricCurve", point: ScorePoint, text: "MetricCurve | None"
) -> VerdictType:
    if text is not None and _words_do_as_well(curve, text):
        return "lexical"
    if point.depth < EARLY:
        return "early"
    rise = curve.significant_rise() or curve.rise()
    assert rise is not None
    return "sudden" if _is_sudden(rise, curve) else "gradual"


def _failure(
    curve: "MetricCurve",
    is_above_chance: bool,
    ceiling: float,
    ranking: "MetricCurve | None",
    is_transfer: bool,
) -> tuple[VerdictType, str]:
    """The type and the first sentence of a curve that does not succeed."""
    top = curve.values[curve.peak]
    level = success_level(curve.chance)
    peaks = (
        f"{METRIC_WORDS[curve.name]} peaks at {top:.2f} at layer {curve.peak} "
        f"(chance is {curve.chance:.2f})"
    )
    inverted = _inversion(ranking) if ranking and is_transfer else None
    shifted = None
    if ranking and ranking is not curve and not reaches(top, level):
        shifted = _shift(ranking, is_transfer)
    if inverted and not (shifted and shifted[0] > inverted[0]):
        return "inverted", f"Inverted: {inverted[1]}, and {peaks}."
    if shifted:
        return "shifted", f"Shifted: {shifted[1]}, so {peaks}."
    if reaches(ceiling, level):
        doubt = f"truly gets {_SHORT}" if is_above_chance else "is above chance"
        words = f"Undecided: {peaks}, and the test rows cannot tell whether it {doubt}."
        return "undecided", words
    how = f"less than {_SHORT}" if is_above_chance else "not significantly above chance"
    return "hard", f"Hard: {peaks}, which is {how}."


def _where(point: ScorePoint, curve: "MetricCurve") -> str:
    low, high = point.interval or (point.layer, point.layer)
    return f"layer {point.layer} of {len(curve.values)} (95% interval {low} to {high})"


def _reading(curve: "MetricCurve", point: ScorePoint) -> str:
    """The sentence on the concept depth."""
    score = f"{METRIC_WORDS[curve.name]} is {point.score:.2f}"
    sentence = f"The labels can be read from {_where(point, curve)}, where {score}"
    before = curve.values[: point.layer]
    if len(before) and reaches(before.max(), _halfway_score(curve)):
        sentence += f"; a bump at layer {before.argmax()} does not last"
    return f"{sentence}."


def _shape(curve: "MetricCurve") -> str:
    """The sentence on the rise, the peak, and any fall after it."""
    rise = curve.rise()
    assert rise is not None
    peak = f"{curve.values[curve.peak]:.2f}"
    if curve.peak == 0:
        sentence = "The curve has no rise: that is its peak"
    else:
        sentence = f"{_rise_in_words(curve, rise)}. The peak is {peak}, at layer {curve.peak}"
    if not reaches(curve.values[-1], _halfway_score(curve)):
        sentence += f", and by the last layer the curve has fallen to {curve.values[-1]:z.2f}"
    return f"{sentence}."


def _rise_in_words(curve: "MetricCurve", rise: Rise) -> str:
    significant = curve.significant_rise()
    if significant is None:
        return f"What rise there is ends at layer {rise.end} and is not significant"
    if rise.layers == 1:
        return f"The rise is one step, at layer {rise.end}"
    words = f"The rise starts at layer {rise.start} and ends at layer {rise.end}"
    if _is_sudden(significant, curve) and not _is_sudden(rise, curve):
        if significant.layers == 1:
            return f"{words}, though most of it is at layer {significant.end}"
        return f"{words}, though most of it is at layers {significant.start} to {significant.end}"
    if rise.end - significant.end <= max(1, SUDDEN * len(curve.values)):
        return words
    return f"{words}, though what it gains after layer {significant.end} may be noise"


def _is_sudden(rise: Rise, curve: "MetricCurve") -> bool:
    return rise.layers <= math.ceil(SUDDEN * len(curve.values) - 1e-9)


def _halfway_score(curve: "MetricCurve") -> float:
    return float(curve.chance + curve.values[curve.peak]) / 2


def _words_do_as_well(curve: "MetricCurve", text: "MetricCurve") -> bool:
    return not curve.beats(text).any() and curve.most_gain_over(text) <= NARROW


def _against_words(curve: "MetricCurve", text: "MetricCurve") -> str:
    """The sentence on whether, and from which layer, the probe beats the words alone."""
    words = f"the words alone ({text.values[0]:z.2f})"
    if _words_do_as_well(curve, text):
        return f"The probe does no better than {words}, so it may be reading only them."
    beats = curve.beats(text)
    if not beats.any():
        return f"These rows cannot tell whether the probe beats {words}."
    first = int(beats.argmax())
    if beats[first : max(first, curve.peak) + 1].all():
        return f"The probe beats {words} from layer {first}."
    return f"The probe beats {words} from layer {first}, though not at every layer after it."


def _inversion(ranking: "MetricCurve") -> tuple[float, str] | None:
    """How far the rows are ranked the wrong way round, if they are, and that in words."""
    if not (layers := ranking.below_chance().nonzero()[0].tolist()):
        return None
    layer = min(layers, key=ranking.values.__getitem__)
    score = f"{METRIC_WORDS[ranking.name]} {ranking.values[layer]:.2f}"
    words = f"at layer {layer} the probe ranks these rows the wrong way round ({score})"
    return ranking.chance - ranking.values[layer], words


def _shift(ranking: "MetricCurve", is_transfer: bool) -> tuple[float, str] | None:
    """The same, if the rows are ranked well, and only the probe's threshold or scale is off."""
    layer, is_auc = ranking.peak, ranking.name == "auc"
    top = ranking.values[layer]
    # An AUC is always further from chance than its accuracy: 0.7 goes with about 0.77.
    enough = 0.8 if is_auc else 0.7
    if not (is_auc or is_transfer) or not ranking.above_chance()[layer] or top < enough:
        return None
    words = (
        f"at layer {layer} the probe ranks the rows well ({METRIC_WORDS[ranking.name]} {top:.2f}), "
        f"but its {'threshold' if is_auc else 'scale or level'} does not suit them"
    )
    return top - ranking.chance, words
