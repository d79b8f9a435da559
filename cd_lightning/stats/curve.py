"""A curve: a named score for each layer, such as accuracy, R² or the effect of an edit."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from cd_lightning.stats.arrays import Array, as_list
from cd_lightning.stats.bootstrap import Resamples, central

Band = list[list[float] | None]
"""Each layer's 95% interval, as its two ends."""


@dataclass(frozen=True)
class Curve:
    """A named score for each layer. Every point, test and comparison is a function of curves.

    Attributes:
        values: One for each layer, or None where the rows do not define the score.
        chance: The best score of an answer that ignores the prompt, if there is such a level.
        resamples: What the tests need. A run stores its curves without them.
    """

    __pydantic_config__: ClassVar[dict[str, Any]] = {"arbitrary_types_allowed": True}

    name: str
    values: list[float | None]
    chance: float | None = None
    interval: Band | None = None
    resamples: Resamples | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_resamples(cls, name: str, values: Array, chance: float | None, own: Resamples) -> Self:
        """A curve whose interval is the middle 95% of its resamples. values: [layers]."""
        interval = [_interval(*each) for each in zip(values, own.widened(values).T, strict=True)]
        return cls(name, as_list(values), chance, interval, own)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def array(self) -> Array:
        """The values, with NaN for None."""
        return np.array(self.values, dtype=float)

    @property
    def peak(self) -> int | None:
        """The first layer with the highest value, or None if no layer has a value."""
        return None if self.top is None else self.values.index(self.top)

    @property
    def top(self) -> float | None:
        """The highest value."""
        return max((each for each in self.values if each is not None), default=None)

    @property
    def bootstrap(self) -> Resamples:
        """The resamples of a curve that must have them."""
        assert self.resamples is not None, f"{self.name} was not resampled"
        return self.resamples

    @property
    def level(self) -> float:
        """The chance level of a curve that must have one."""
        assert self.chance is not None, f"{self.name} has no chance level"
        return self.chance

    def interval_at(self, layer: int) -> list[float] | None:
        """The two ends of one layer's interval, if it has one."""
        return self.interval[layer] if self.interval else None

    def with_ends(self, layer: int) -> tuple[float | None, ...]:
        """One layer's value, and the two ends of its interval."""
        return (self.values[layer], *(self.interval_at(layer) or (None, None)))

    def stored(self) -> Self:
        return replace(self, resamples=None)


def _interval(value: float, draws: Array) -> list[float] | None:
    if not np.isfinite(value):
        return None
    return central(np.append(draws[np.isfinite(draws)], value), around=value)
