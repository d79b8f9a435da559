"""A curve in a few sentences, which claim only what was measured."""

import math
from dataclasses import dataclass
from typing import Literal

from cd_lightning.stats.curve import Curve
from cd_lightning.stats.depth import concept_depth, rise, significant_rise
from cd_lightning.stats.metrics import METRICS
from cd_lightning.stats.points import COMPREHENSION, Rise, ScorePoint, reaches, success_level
from cd_lightning.stats.significance import above_chance, above_layer, below_chance, most_gain_over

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
    curve: Curve,
    ranking: Curve | None = None,
    is_transfer: bool = False,
    text: Curve | None = None,
) -> Verdict:
    """Classifies a curve.

    Args:
        ranking: A metric that ignores the probes' thresholds: AUC, or Spearman's correlation.
        is_transfer: Whether the probes were trained on another dataset.
        text: The words alone, in the curve's metric.
    """
    top = _top(curve)
    if math.isnan(top) or curve.level >= 1:
        return Verdict("undecided", "Undecided: all test rows have the same label.")
    point = concept_depth(curve)
    if point is None or not reaches(top, success_level(curve.level)):
        kind, opening = _failure(curve, point is not None, ranking, is_transfer)
        sentences = [opening]
        if point is not None:
            sentences.append(f"What there is can be read from {_where(point, curve)}.")
            if text is not None:
                sentences.append(_against_words(curve, text))
    else:
        kind = _success_type(curve, point, text)
        sentences = [_reading(curve, point), _shape(curve)]
        if text is not None:
            sentences.insert(0 if kind == "lexical" else 2, _against_words(curve, text))
    if kind != "inverted" and ranking and is_transfer:
        inverted = _inversion(ranking)
        if inverted:
            sentences.append(f"But {inverted[1]}.")
    return Verdict(kind, " ".join(sentences))


def _success_type(curve: Curve, point: ScorePoint, text: Curve | None) -> VerdictType:
    if text is not None and _words_do_as_well(curve, text):
        return "lexical"
    if point.depth < EARLY:
        return "early"
    found = significant_rise(curve) or rise(curve)
    assert found is not None
    return "sudden" if _is_sudden(found, curve) else "gradual"


def _failure(
    curve: Curve,
    is_above_chance: bool,
    ranking: Curve | None,
    is_transfer: bool,
) -> tuple[VerdictType, str]:
    """The type and the first sentence of a curve that does not succeed."""
    top = _top(curve)
    level = success_level(curve.level)
    peaks = (
        f"{METRICS[curve.name].words} peaks at {top:.2f} at layer {curve.peak} "
        f"(chance is {curve.level:.2f})"
    )
    inverted = _inversion(ranking) if ranking and is_transfer else None
    shifted = None
    if ranking and ranking is not curve and not reaches(top, level):
        shifted = _shift(ranking, is_transfer)
    if inverted and not (shifted and shifted[0] > inverted[0]):
        return "inverted", f"Inverted: {inverted[1]}, and {peaks}."
    if shifted:
        return "shifted", f"Shifted: {shifted[1]}, so {peaks}."
    if reaches(_ceiling(curve), level):
        doubt = f"truly gets {_SHORT}" if is_above_chance else "is above chance"
        words = f"Undecided: {peaks}, and the test rows cannot tell whether it {doubt}."
        return "undecided", words
    how = f"less than {_SHORT}" if is_above_chance else "not significantly above chance"
    return "hard", f"Hard: {peaks}, which is {how}."


def _where(point: ScorePoint, curve: Curve) -> str:
    low, high = point.interval or (point.layer, point.layer)
    return f"layer {point.layer} of {len(curve)} (95% interval {low} to {high})"


def _reading(curve: Curve, point: ScorePoint) -> str:
    """The sentence on the concept depth."""
    score = f"{METRICS[curve.name].words} is {point.score:.2f}"
    sentence = f"The labels can be read from {_where(point, curve)}, where {score}"
    before = curve.array[: point.layer]
    if len(before) and reaches(before.max(), _halfway_score(curve)):
        sentence += f"; a bump at layer {before.argmax()} does not last"
    return f"{sentence}."


def _shape(curve: Curve) -> str:
    """The sentence on the rise, the peak, and any fall after it."""
    whole = rise(curve)
    assert whole is not None
    peak = f"{_top(curve):.2f}"
    if curve.peak == 0:
        sentence = "The curve has no rise: that is its peak"
    else:
        sentence = f"{_rise_in_words(curve, whole)}. The peak is {peak}, at layer {curve.peak}"
    if not reaches(curve.array[-1], _halfway_score(curve)):
        sentence += f", and by the last layer the curve has fallen to {curve.array[-1]:z.2f}"
    return f"{sentence}."


def _rise_in_words(curve: Curve, whole: Rise) -> str:
    significant = significant_rise(curve)
    if significant is None:
        return f"What rise there is ends at layer {whole.end} and is not significant"
    if whole.layers == 1:
        return f"The rise is one step, at layer {whole.end}"
    words = f"The rise starts at layer {whole.start} and ends at layer {whole.end}"
    if _is_sudden(significant, curve) and not _is_sudden(whole, curve):
        if significant.layers == 1:
            return f"{words}, though most of it is at layer {significant.end}"
        return f"{words}, though most of it is at layers {significant.start} to {significant.end}"
    if whole.end - significant.end <= max(1, SUDDEN * len(curve)):
        return words
    return f"{words}, though what it gains after layer {significant.end} may be noise"


def _is_sudden(found: Rise, curve: Curve) -> bool:
    return found.layers <= math.ceil(SUDDEN * len(curve) - 1e-9)


def _top(curve: Curve) -> float:
    return math.nan if curve.top is None else curve.top


def _ceiling(curve: Curve) -> float:
    """The upper end of the peak's interval."""
    ends = curve.interval_at(curve.peak or 0)
    return ends[1] if ends else _top(curve)


def _halfway_score(curve: Curve) -> float:
    return float(curve.level + _top(curve)) / 2


def _words_do_as_well(curve: Curve, text: Curve) -> bool:
    return not above_layer(curve, text).any() and most_gain_over(curve, text) <= NARROW


def _against_words(curve: Curve, text: Curve) -> str:
    """The sentence on whether, and from which layer, the probe beats the words alone."""
    words = f"the words alone ({text.array[0]:z.2f})"
    if _words_do_as_well(curve, text):
        return f"The probe does no better than {words}, so it may be reading only them."
    if not above_layer(curve, text).any():
        return f"These rows cannot tell whether the probe beats {words}."
    return _beats(curve, text, words)


def _beats(curve: Curve, baseline: Curve, words: str) -> str:
    beats = above_layer(curve, baseline)
    first = int(beats.argmax())
    if beats[first : max(first, curve.peak or 0) + 1].all():
        return f"The probe beats {words} from layer {first}."
    return f"The probe beats {words} from layer {first}, though not at every layer after it."


def against_baseline(curve: Curve, baseline: Curve, name: str) -> str:
    """The sentence on whether, and from which layer, the probe beats a baseline so named."""
    words = f"{name} ({METRICS[curve.name].words} {baseline.array[0]:z.2f})"
    if above_layer(curve, baseline).any():
        return _beats(curve, baseline, words)
    gain = most_gain_over(curve, baseline)
    doubt = f", though these rows cannot rule out a lead of {gain:.2f}" if gain > NARROW else ""
    return f"The probe does not significantly beat {words} at any layer{doubt}."


def _inversion(ranking: Curve) -> tuple[float, str] | None:
    """How far the rows are ranked the wrong way round, if they are, and a clause that says so."""
    layers = below_chance(ranking).nonzero()[0].tolist()
    if not layers:
        return None
    layer = min(layers, key=ranking.array.__getitem__)
    score = f"{METRICS[ranking.name].words} {ranking.array[layer]:.2f}"
    words = f"at layer {layer} the probe ranks these rows the wrong way round ({score})"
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
