"""A curve in one sentence, which quotes only what was measured."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from cd_lightning.analysis.points import COMPREHENSION, ScorePoint, reaches, understood
from cd_lightning.base.records import METRIC_WORDS, Causal

if TYPE_CHECKING:  # A result loads without numpy.
    from cd_lightning.analysis.curve import MetricCurve

EARLY = 0.25  # The depth before which a concept counts as understood early.
MOST_OF_RISE, SUDDEN = 0.6, 0.1  # So much of the rise, within this share of the layers.
_SHORT = f"{COMPREHENSION:.0%} of the way from chance to a perfect score"


@dataclass(frozen=True)
class Verdict:
    """A curve's type and its sentence. `early`, `sudden` and `hard` are the paper's three types."""

    type: Literal["early", "sudden", "gradual", "hard", "undecided", "inverted", "shifted"]
    sentence: str


def verdict(
    curve: "MetricCurve", ceiling: float, ranking: "MetricCurve | None", is_transfer: bool = False
) -> Verdict:
    """Classifies a curve. `ceiling` is the upper end of the peak's interval.

    `ranking` is a metric that ignores the probes' thresholds: AUC, or Spearman's correlation.
    """
    point, word, top = curve.concept_depth(), METRIC_WORDS[curve.name], curve.values[curve.peak]
    if math.isnan(top) or curve.chance >= 1:
        return Verdict("undecided", "Undecided: all test rows have the same label.")
    level = understood(curve.chance)
    peaks = f"{word} peaks at {top:.2f} at layer {curve.peak} (chance is {curve.chance:.2f})"
    inverted = _inversion(ranking) if ranking and is_transfer else None
    if point is None or not reaches(top, level):
        shifted = _shift(ranking, is_transfer) if ranking and ranking is not curve else None
        shifted = None if reaches(top, level) else shifted
        readable = f" What there is can be read from {where(point, curve)}." if point else ""
        if inverted and not (shifted and shifted[0] > inverted[0]):
            return Verdict("inverted", f"Inverted: {inverted[1]}, and {peaks}.{readable}")
        if shifted:
            also = f" But {inverted[1]}." if inverted else ""
            return Verdict("shifted", f"Shifted: {shifted[1]}, so {peaks}.{readable}{also}")
        if reaches(ceiling, level):
            doubt = f"truly gets {_SHORT}" if point else "is above chance"
            return Verdict(
                "undecided",
                f"Undecided: {peaks}, and the test rows cannot tell whether it {doubt}.{readable}",
            )
        how = f"less than {_SHORT}" if point else "not significantly above chance"
        return Verdict("hard", f"Hard: {peaks}, which is {how}.{readable}")
    rest = f"It can be read from {where(point, curve)}, where {word} is {point.score:.2f}"
    rest += (
        f", and that peaks at {top:.2f} at layer {curve.peak}." * (curve.peak != point.layer) or "."
    )
    rest += f" But {inverted[1]}." if inverted else ""
    if point.depth < EARLY:
        return Verdict("early", f"Understood early. {rest}")
    layers = rise_layers(curve)
    takes = f"most of the rise takes {layers} layer{'s' * (layers > 1)}"
    if layers <= math.ceil(SUDDEN * len(curve.values) - 1e-9):
        return Verdict("sudden", f"Understood suddenly: {takes}. {rest}")
    return Verdict("gradual", f"Understood gradually: {takes}. {rest}")


def use_in_words(causal: Causal, behaves: bool) -> str:
    """Where the LLM uses the concept. It `behaves` if its own answers are above chance."""
    first, last = causal.used_from, causal.used_until
    if not behaves:
        return "The LLM's own answers are not above chance, so there is no use to explain."
    if first is None or last is None:
        return "It is used at no layer of these tokens: no edit moves the answers halfway."
    until = " until layer {} ({} to {})".format(last.layer, *last.interval)
    until = "" if last.layer == len(causal.effect) - 1 else until
    return "It is used from layer {} ({} to {}){}.".format(first.layer, *first.interval, until)


def where(point: ScorePoint, curve: "MetricCurve") -> str:
    low, high = point.interval or (point.layer, point.layer)
    return f"layer {point.layer} of {len(curve.values)} (95% interval {low} to {high})"


def rise_layers(curve: "MetricCurve") -> int:
    """The fewest layers in which the curve gains most of its rise.

    So that noise makes no steps, it is taken on the nearest curve that never falls, and the rise
    goes from the median of the low layers to that of the high ones.
    """
    import numpy as np
    from scipy.optimize import isotonic_regression

    scores = np.nan_to_num(curve.values, nan=curve.chance)
    is_high = reaches(scores, (curve.chance + scores.max()) / 2)  # type: ignore[arg-type]
    low = np.median(scores[: max(1, np.argmax(is_high))])
    steady = isotonic_regression(scores[: curve.peak + 1]).x.clip(low, np.median(scores[is_high]))
    wanted = MOST_OF_RISE * (steady[-1] - steady[0])
    spans = range(1, len(steady))
    return next((n for n in spans if reaches((steady[n:] - steady[:-n]).max(), wanted)), 1)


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
