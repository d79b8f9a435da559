"""A curve in one sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cd_lightning.analysis.points import COMPREHENSION, Points, reaches

EARLY = 0.25  # The depth before which a concept counts as understood early.


@dataclass(frozen=True)
class Verdict:
    """A curve's type and its sentence. `early`, `sudden` and `hard` are the paper's three types."""

    type: Literal["early", "sudden", "gradual", "hard", "undecided"]
    sentence: str


def verdict(accuracy: Sequence[float], points: Points, chance: float, ceiling: float) -> Verdict:
    """Classifies a curve. `ceiling` is the upper end of the peak's interval."""
    peak, onset, jump = points.peak, points.onset, points.significant_jump
    assert peak is not None and points.saturation is not None  # noqa: PT018
    level, layers = chance + COMPREHENSION * (1 - chance), len(accuracy)
    top = f"{peak.accuracy:.2f} at layer {peak.layer} of {layers}"
    if onset is None or not reaches(peak.accuracy, level):
        if reaches(ceiling, level):
            return Verdict(
                "undecided",
                f"Undecided: accuracy peaks at {top}, and these test rows cannot tell whether it "
                f"truly reaches {level:.2f}.",
            )
        how = "never significantly above chance" if onset is None else f"short of {level:.2f}"
        return Verdict("hard", f"Hard: accuracy peaks at {top}, and is {how}.")
    first = next(layer for layer in range(onset.layer, layers) if reaches(accuracy[layer], level))
    if first / layers < EARLY:
        return Verdict(
            "early",
            f"Understood early: accuracy is {accuracy[first]:.2f} at layer {first} already, and "
            f"peaks at {top}.",
        )
    if jump is not None and jump.layer <= points.saturation.layer:
        return Verdict(
            "sudden",
            f"Understood suddenly: accuracy jumps from {accuracy[jump.layer - 1]:.2f} to "
            f"{jump.accuracy:.2f} at layer {jump.layer}, and peaks at {top}.",
        )
    return Verdict(
        "gradual",
        f"Understood gradually: accuracy is above chance from layer {onset.layer}, reaches "
        f"{level:.2f} at layer {first} with no significant jump, and peaks at {top}.",
    )
