"""From the shifts that patches make to their effects: where an LLM takes a concept from."""

from dataclasses import dataclass, field, replace

import numpy as np

from cd_lightning.config.wording import counted
from cd_lightning.stats.arrays import Array, Integers, ratio
from cd_lightning.stats.bootstrap import Resamples, Units, observed, resampled
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.significance import above_chance, outside_joint_band

NOTABLE = 0.1  # The least effect that is named.
MOST_NAMED_HEADS = 8  # Of each sign.
FEW_UNITS = 10  # With fewer, even a clear behaviour may fail its test.


@dataclass(frozen=True)
class Effect:
    """The effect by layer of patching one span or head.

    Attributes:
        notable: For each layer, whether the effect is at least `NOTABLE` in size, and outside the
            95% band that holds for all spans, heads and layers at once.
    """

    curve: Curve
    notable: list[bool]


@dataclass(frozen=True)
class Route:
    """What patching between twins shows.

    Attributes:
        gap: The mean shift of the log-odds when the whole prompt is swapped: a curve of one value.
        lens: By layer, the mean log-odds of a row's own answer against its twin's.
        lack: If the LLM lacks the behaviour, what shows that. There are no effects then.
        heads: By the heads' numbers within a layer.
        together: The effect of all `helping_heads` at once, if there are several.
    """

    gap: Curve
    lens: Curve
    lack: str | None
    spans: list[Effect] = field(default_factory=list)
    heads: list[Effect] = field(default_factory=list)
    together: Curve | None = None

    @property
    def helping_heads(self) -> list[tuple[int, int]]:
        """The layer and number of the heads with a notable positive effect, the largest first."""
        return self._notable_heads(1)

    @property
    def opposing_heads(self) -> list[tuple[int, int]]:
        return self._notable_heads(-1)

    def _notable_heads(self, sign: int) -> list[tuple[int, int]]:
        sizes = {
            (layer, number): sign * value
            for number, head in enumerate(self.heads)
            for layer, value in enumerate(head.curve.array)
            if head.notable[layer] and sign * value > 0
        }
        return sorted(sizes, key=sizes.__getitem__, reverse=True)[:MOST_NAMED_HEADS]


@dataclass(frozen=True)
class TwinRows:
    """The patched rows. `gaps` has each one's shift of the log-odds from swapping its prompt."""

    gaps: Array
    units: Integers
    seed: int

    def route(self, margins: Array) -> Route:
        """All that takes no patches. margins: [rows, layers], those of the lens."""
        gap = self._curves("gap", self.gaps[:, None, None], over_gap=False)[0]
        lens = self._curves("margin", margins[:, None], over_gap=False)[0]
        return Route(gap.stored(), lens.stored(), self._lack(gap))

    def with_effects(self, route: Route, by_span: Array, by_head: Array) -> Route:
        """The route with its effects. The shifts are [rows, spans or heads, layers]."""
        shifts = np.concatenate([by_span, by_head], axis=1)
        curves = self._curves("effect", shifts, over_gap=True)
        outside = outside_joint_band(shifts.reshape(len(shifts), -1), Units(self.units), self.seed)
        effects = []
        for curve, is_outside in zip(curves, outside.reshape(shifts.shape[1:]), strict=True):
            notable = is_outside & (np.abs(curve.array) >= NOTABLE)
            effects.append(Effect(curve.stored(), notable.tolist()))
        spans = by_span.shape[1]
        return replace(route, spans=effects[:spans], heads=effects[spans:])

    def effect(self, name: str, shifts: Array) -> Curve:
        """The mean of some shifts, [rows, any], over the gap."""
        return self._curves(name, shifts[:, None], over_gap=True)[0].stored()

    def _curves(self, name: str, values: Array, over_gap: bool) -> list[Curve]:
        """A curve of the rows' mean for each of values' [rows, curves, layers]."""
        flat = values.reshape(len(values), -1)
        divisors = self.gaps if over_gap else np.ones(len(values))

        def statistic(weights: Array) -> dict[str, Array]:
            means = ratio(weights.T @ flat, (weights.T @ divisors)[:, None])
            return {name: means.reshape(-1, *values.shape[1:])}

        units = Units(self.units)
        means = observed(statistic, units.n_rows)[name]
        draws = resampled(statistic, units, self.seed)[name]
        return [
            Curve.from_resamples(name, own, 0.0, Resamples(draws[:, at], units))
            for at, own in enumerate(means)
        ]

    def _lack(self, gap: Curve) -> str | None:
        if above_chance(gap).item():
            return None
        units = len(gap.bootstrap.units)
        cure = "Try other --data.answers, or a --data.template that leads up to them."
        if units < FEW_UNITS and gap.array[0] > 0:
            cure = (
                f"The test rows are in only {counted(units, 'group')}, which may be too few to "
                "tell. Add rows, or test them all with --data.folds 5."
            )
        return (
            "Swapping a prompt for its twin does not significantly move the LLM's log-odds towards "
            f"the twin's answer (by {gap.array[0]:z.2f}). So no effect is given. {cure}"
        )
