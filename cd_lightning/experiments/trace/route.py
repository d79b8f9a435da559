"""From the shifts that patches make to their effects: where an LLM takes a concept from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from cd_lightning.config.wording import counted
from cd_lightning.stats.arrays import Array, Flags, Integers, ratio
from cd_lightning.stats.bootstrap import Resamples, Units, observed, resampled
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.significance import above_chance, outside_joint_band

NOTABLE = 0.1  # The least effect that is named.
USED = 0.5  # The effect from which the LLM counts as taking the concept from a span.
MOST_NAMED_HEADS = 8  # Of each sign.
FEW_UNITS = 10  # With fewer, even a clear behaviour may fail its test.

Head = tuple[int, int]
"""A layer, and the number of one of its attention heads."""


@dataclass(frozen=True)
class Effect:
    """The effect by layer of patching one span, part or head.

    Attributes:
        notable: For each layer, whether the effect is at least `NOTABLE` in size, and outside the
            95% band that holds for all spans, parts, heads and layers at once. A span's is also
            notable where it is `used`.
    """

    curve: Curve
    notable: list[bool]

    @property
    def used(self) -> Flags:
        """For each layer, whether the effect is at least `USED`, and surely above `NOTABLE`."""
        lows = np.array([ends[0] if ends else 0 for ends in self.curve.interval or ()])
        return (self.curve.array >= USED) & (lows > NOTABLE)


@dataclass(frozen=True)
class Knockout:
    """The share of the mean margin that is `left` when some heads give only their mean output."""

    heads: list[Head]
    left: float
    left_interval: list[float] | None


@dataclass(frozen=True)
class Route:
    """What patching between twins shows.

    Attributes:
        gap: The mean shift of the log-odds when the whole prompt is swapped: a curve of one value.
        lens: By layer, the mean log-odds of a row's own answer against its twin's.
        lack: If the LLM lacks the behaviour, what shows that. There are no effects then.
        heads: By the heads' numbers within a layer.
        together: The effect of all `helping_heads` at once, if there are several.
        parts: For `attention` and for `mlp`, the effect at each span.
        top_answer_share: Of the rows, those whose answer begins with the LLM's likeliest token.
    """

    gap: Curve
    lens: Curve
    lack: str | None
    spans: list[Effect] = field(default_factory=list)
    heads: list[Effect] = field(default_factory=list)
    together: Curve | None = None
    parts: dict[str, list[Effect]] = field(default_factory=dict)
    knockout: Knockout | None = None
    top_answer_share: float | None = None

    @property
    def at_spans(self) -> dict[str, list[Effect]]:
        """Each span's effects: of the whole `residual` stream, and of each part. Or none at all."""
        return {"residual": self.spans, **self.parts} if self.spans else {}

    @property
    def helping_heads(self) -> list[Head]:
        """The layer and number of the heads with a notable positive effect, the largest first."""
        return self._notable_heads(1)

    @property
    def opposing_heads(self) -> list[Head]:
        return self._notable_heads(-1)

    def _notable_heads(self, sign: int) -> list[Head]:
        sizes = {
            (layer, number): sign * value
            for number, head in enumerate(self.heads)
            for layer, value in enumerate(head.curve.array)
            if head.notable[layer] and sign * value > 0
        }
        return sorted(sizes, key=sizes.__getitem__, reverse=True)[:MOST_NAMED_HEADS]


@dataclass(frozen=True)
class TwinRows:
    """The patched rows. `gaps` has each one's shift of the log-odds from swapping its prompt.

    Attributes:
        twin_units: If twins lie in other `units` than their rows, the numbers of those.
    """

    gaps: Array
    units: Integers
    seed: int
    twin_units: Integers | None = None

    def route(self, margins: Array) -> Route:
        """Computes the gap and the logit lens, which need no patching. margins: [rows, layers]."""
        ones = np.ones(len(margins))
        (gap,) = self._curves("gap", self.gaps[:, None, None], ones)
        (lens,) = self._curves("margin", margins[:, None], ones)
        return Route(gap.stored(), lens.stored(), self._lack(gap))

    def with_effects(
        self, route: Route, by_span: Array, by_head: Array, by_part: Mapping[str, Array] = {}
    ) -> Route:
        """The route with its effects. The shifts are [rows, spans or heads, layers]."""
        shifts = np.concatenate([by_span, *by_part.values(), by_head], axis=1)
        outside = outside_joint_band(*self._independent(shifts.reshape(len(shifts), -1)), self.seed)
        curves = self._curves("effect", shifts, self.gaps)
        count = by_span.shape[1]
        effects: list[Effect] = []
        for curve, is_outside in zip(curves, outside.reshape(shifts.shape[1:]), strict=True):
            notable = is_outside & (np.abs(curve.array) >= NOTABLE)
            if len(effects) < count:
                notable |= Effect(curve, []).used
            effects.append(Effect(curve.stored(), notable.tolist()))
        parts = {name: effects[at * count :][:count] for at, name in enumerate(by_part, 1)}
        heads = effects[(1 + len(parts)) * count :]
        return replace(route, spans=effects[:count], parts=parts, heads=heads)

    def with_joint_effects(self, route: Route, shifts: Array, left: Array, margins: Array) -> Route:
        """The route with what all its helping heads do at once. All arrays are [rows].

        `shifts` are from patching them, and `left` is what their knockout leaves of the `margins`.
        """
        heads = route.helping_heads
        if len(heads) > 1:
            route = replace(route, together=self.effect("together", shifts[:, None]))
        if margins.mean() <= 0:
            return route
        (share,) = self._curves("left", left[:, None, None], margins)
        return replace(route, knockout=Knockout(heads, share.array.item(), share.interval_at(0)))

    def effect(self, name: str, shifts: Array) -> Curve:
        """The mean of some shifts, [rows, any], over the gap."""
        return self._curves(name, shifts[:, None], self.gaps)[0].stored()

    def _curves(self, name: str, values: Array, divisors: Array) -> list[Curve]:
        """Curves of the values' mean over the divisors'. values: [rows, curves, layers]."""
        both, units = self._independent(
            np.column_stack([divisors, values.reshape(len(values), -1)])
        )

        def statistic(weights: Array) -> dict[str, Array]:
            sums = weights.T @ both
            return {name: ratio(sums[:, 1:], sums[:, :1]).reshape(-1, *values.shape[1:])}

        means = observed(statistic, units.n_rows)[name]
        draws = resampled(statistic, units, self.seed)[name]
        return [
            Curve.from_resamples(name, own, 0.0, Resamples(draws[:, at], units))
            for at, own in enumerate(means)
        ]

    def _independent(self, values: Array) -> tuple[Array, Units]:
        """Rows with the same mean as `values`, [rows, any], in units that count as independent.

        Where pairs join two units, each unit gets one row: the jackknife's pseudo-value, which is
        its influence on the mean through all of its pairs. Such units are often few, so the rows'
        spread is widened as Student's t asks.
        """
        if self.twin_units is None:
            return values, Units(self.units)
        from scipy.special import stdtrit  # Slow to import.

        numbers = np.union1d(self.units, self.twin_units)[:, None]
        count = len(numbers)
        mean = values.mean(axis=0)
        sums = ((self.units == numbers) | (self.twin_units == numbers)) @ (values - mean)
        influence = (sums - sums.mean(axis=0)) * count / len(values) * (count - 1) / (count - 2)
        widening = stdtrit(count - 1, 0.975) / 1.96 * (count / (count - 1)) ** 0.5
        return mean + widening * influence, Units(np.arange(count))

    def _lack(self, gap: Curve) -> str | None:
        if above_chance(gap).item():
            return None
        units = len(gap.bootstrap.units)
        cure = "Try other --data.answers, or a --data.template that leads up to them."
        if units < FEW_UNITS and gap.array[0] > 0:
            cure = (
                f"The patched rows are in only {counted(units, 'independent set')}, which may be "
                "too few to tell. Add pairs with new prompts."
            )
        return (
            "Swapping a prompt for its twin does not significantly move the logit difference "
            f"towards the twin's answer (by {gap.array[0]:z.2f}). So no effect is given. {cure}"
        )
