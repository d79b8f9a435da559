"""A line of the benchmark's table."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    """One comparison. Its target is theirs / ours >= `at_least`, or ours / theirs <= `at_most`."""

    work: str
    against: str
    theirs: float
    ours: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "s"

    def __post_init__(self) -> None:
        note(*self.cells())  # The whole run is long, and may be stopped.

    def cells(self) -> list[str]:
        if self.theirs == float("inf"):
            return [self.work, self.against, "given up", "", "", "", ""]
        ratio, target, is_met = self.theirs / self.ours, "", True
        if self.at_least is not None:
            target, is_met = f">= {self.at_least:.3g}", ratio >= self.at_least
        if self.at_most is not None:
            ratio = 1 / ratio
            target, is_met = f"<= {self.at_most:.3g}", ratio <= self.at_most
        values = (
            f"{each:.{2 if each < 10 else 1}f} {self.unit}" for each in (self.theirs, self.ours)
        )
        return [
            self.work,
            self.against,
            *values,
            f"{ratio:.2f}",
            target,
            "" if is_met else "missed",
        ]


def note(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)
