"""What the edits show, as a part of a run's record, in words that claim no more than that."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from cd_lightning.config.settings import WHOLE_PROMPT
from cd_lightning.data.writers import Cell
from cd_lightning.runs.parts import Part, SectionText
from cd_lightning.runs.record import RunRecord
from cd_lightning.stats.points import Place

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from cd_lightning.runs.assessment import Evidence

USED = 0.5  # The effect from which a layer counts as used.
MEANS = "means.safetensors"


@dataclass(frozen=True)
class UsedPoint(Place):
    """A layer, its depth, and the layers that hold it in 95% of the resamples."""

    interval: list[int]

    @property
    def words(self) -> str:
        low, high = self.interval
        return f"layer {self.layer} (95% interval {low} to {high})"


@dataclass(frozen=True)
class Use(Part):
    """What edits show of an LLM's use of a concept, beside their curves.

    Attributes:
        answers: One for each class.
        own_accuracy: Without edits, the share of the edited rows whose own answer is the likeliest.
        gap: Without edits, the distance between the labels' mean log-odds.
        used_from: The first layer whose edit moves the answer halfway. `used_until` is the last.
        within_groups: Whether the direction and `gap` are differences within groups, as of twins.
        has_behaviour: Whether the LLM's answers follow the labels. If not, the effects are ratios
            of noise.
        n_edited: The test rows that were edited. None in a stored run that edited all of them.
    """

    key = "causal"
    curves: ClassVar = {"effect": "effect", "flipped": "", "random_effect": "random"}
    files = (MEANS,)
    table = (
        "causal",
        "The layer from which the concept can be read, and the first and the last layer at which "
        "an edit moves the model's answer at least halfway to the other label's, with 95% "
        "intervals. Own accuracy is the model's without edits, and gap the distance between the "
        "labels' mean log-odds. Without twins (pairs of prompts that differ only in the label), an "
        "edit also swaps all else that differs between the labels.",
    )

    answers: list[str]
    own_accuracy: float
    gap: float | None
    used_from: UsedPoint | None
    used_until: UsedPoint | None
    within_groups: bool = False
    has_behaviour: bool = True
    n_edited: int | None = None

    @classmethod
    def added_to(cls, run: RunRecord, evidence: "Evidence") -> RunRecord:
        from cd_lightning.experiments.edits.editing import DirectionEdits  # Slow to import.

        edits = next(each for each in evidence.callbacks if isinstance(each, DirectionEdits))
        return edits.added_to(run)

    @property
    def shows_curves(self) -> bool:
        return self.has_behaviour

    def points(self) -> dict[str, UsedPoint | None]:
        points = {"used_from": self.used_from, "used_until": self.used_until}
        return points if self.has_behaviour else {}

    def sentence(self, run: RunRecord) -> str:
        """Where edits change the LLM's answer."""
        if not self.has_behaviour:
            return "The model's answers do not follow the labels, so edits show nothing."
        settings = run.settings
        tokens = settings.tokens_in_words
        first = self.used_from
        last = self.used_until
        if first is None or last is None:
            return (
                f"No edit at {tokens} moves the answer halfway; the model may hold the concept at "
                "other tokens, or in another form."
            )
        where = f"from {first.words}"
        if last.layer < run.n_layers - 1:
            where += f" until {last.words}"
        if self.within_groups:
            sentence = f"The concept is used {where} at {tokens}"
            elsewhere = "may use it at other tokens"
        else:  # The direction then carries all else that goes along with the labels.
            sentence = (
                f"Swapping the labels' mean difference at {tokens} changes the answer {where}"
            )
            elsewhere = "may do so at other tokens"
        if settings.span == WHOLE_PROMPT and settings.pools_all_tokens:
            return f"{sentence}."
        return f"{sentence}; {'earlier' if first.layer else 'later'} layers {elsewhere}."

    def lines(self, run: RunRecord) -> list[str]:
        if not self.has_behaviour or self.gap is None:
            return []
        return [
            f"Without edits, the model prefers the right answer on {self.own_accuracy:.1%} of "
            f"{self._rows(run)}. The labels' mean logit differences are {self.gap:.2f} apart."
        ]

    def methods(self, run: RunRecord) -> str:
        if not self.has_behaviour:
            return ""
        return (
            f"To test for use, we moved the states of {self._rows(run)}, one layer at a time, "
            f"along the labels' mean difference{self._within} until they were level with another "
            "label's mean. A layer counts as used if that shifts the answers' log-odds by at least "
            f"{USED:.0%} of the gap between the labels."
        )

    def draw(self, axes: "Axes", run: RunRecord) -> None:
        from cd_lightning.experiments.edits.figure import draw_effects  # Slow to import.

        draw_effects(axes, run, self)

    def caption(self, run: RunRecord) -> str:
        return f"the effect of an edit at {run.settings.tokens_in_words}, and of its control"

    def section(self, run: RunRecord) -> SectionText:
        return SectionText(
            name="edits",
            kind="Edits",
            introduction="A probe shows that a concept can be read, and an edit tests whether the "
            "model uses it. At one layer, the residual stream is moved along the difference "
            "between the labels' mean states, to the other label's side. An effect of 1 changes "
            "the model's answer as much as a prompt of the other label does. The concept counts "
            f"as used where the effect is at least {USED}. The control is a move of the same "
            "length in a random direction.",
            sentence=" ".join([self.sentence(run), *self._effect_and_control(run)]),
            remarks=self.lines(run),
        )

    def _effect_and_control(self, run: RunRecord) -> list[str]:
        effect = run.curves["effect"]
        if not self.has_behaviour or effect.peak is None:
            return []
        layer = self.used_from.layer if self.used_from else effect.peak
        value, low, high = effect.with_ends(layer)
        control = run.curves["random_effect"].array
        subject = "effect" if self.used_from else "largest effect"
        return [
            f"The {subject} is {value:z.2f} at layer {layer} (95% interval {low:z.2f} to "
            f"{high:z.2f}). That of the control is {control[layer]:z.2f} there, and at most "
            f"{abs(control).max():.2f} in size at any layer."
        ]

    def remark(self, run: RunRecord) -> str:
        if not self.has_behaviour or self.used_from is None:
            return ""
        claim = "used" if self.within_groups else "a swap changes the answer"
        return f"{claim} from layer {self.used_from.layer} at {run.settings.tokens_in_words}"

    def table_row(self, run: RunRecord) -> dict[str, Cell]:
        row: dict[str, Cell] = {
            "edited at": run.settings.tokens_in_words,
            "twins": "yes" if self.within_groups else "no",
            "own accuracy": self.own_accuracy,
            "gap": self.gap if self.has_behaviour else None,
            "read from": run.concept_depth.layer if run.concept_depth else None,
        }
        for name, point in (("used from", self.used_from), ("used until", self.used_until)):
            row[name] = point.layer if point else None
            row[f"{name} low"], row[f"{name} high"] = point.interval if point else (None, None)
        return row

    def _rows(self, run: RunRecord) -> str:
        if self.n_edited in (None, run.n_test):
            return "the test rows"
        return f"a sample of {self.n_edited} test rows"

    @property
    def _within(self) -> str:
        return " within groups" if self.within_groups else ""
