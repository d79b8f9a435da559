"""What the probes along a span show, as a part of a run's record."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cd_lightning.config.settings import WHOLE_PROMPT
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.writers import Cell
from cd_lightning.runs.parts import Part, SectionText
from cd_lightning.runs.record import RunRecord
from cd_lightning.stats.curve import Band

if TYPE_CHECKING:
    from cd_lightning.base.style import Picture
    from cd_lightning.runs.assessment import Evidence

TABLE = "positions.csv"
_COLUMNS = ("position", "layer", "score", "score_low", "score_high", "baseline")


@dataclass(frozen=True)
class Position:
    """The probes of one place along the span.

    Attributes:
        median_token: Which of the span's tokens this place is in the median row, counted from 1.
        score: The run's metric at each layer.
        baseline: The same metric for a model of the words up to this place, and of their number.
        layers_above_baseline: Those that are significantly above it and above chance.
    """

    median_token: int
    score: list[float | None]
    score_interval: Band
    baseline: float | None
    layers_above_baseline: list[int]


@dataclass(frozen=True)
class AlongSpan(Part):
    """A run's probes at evenly spaced places along its span, from the first to the last."""

    key = "along_span"
    files = (TABLE,)
    picture_name = "positions"
    table = (
        "first-positions",
        "Probes along a span: the first position at which a layer is significantly above a "
        "baseline (bag of words and length so far), with the first such layer and both scores.",
    )

    positions: list[Position]

    @classmethod
    def added_to(cls, run: RunRecord, evidence: "Evidence") -> RunRecord:
        if cls.key not in evidence.further_states:
            return run
        from cd_lightning.experiments.positions.probing import with_positions  # Slow to import.

        return with_positions(run, evidence.further_states[cls.key])

    def columns(self) -> dict[str, list[Cell]]:
        """The columns of positions.csv."""
        rows = []
        for number, position in enumerate(self.positions, 1):
            for layer, score in enumerate(position.score):
                ends = position.score_interval[layer] or (None, None)
                rows.append((number, layer, score, *ends, position.baseline))
        return dict(zip(_COLUMNS, map(list, zip(*rows, strict=True)), strict=True))

    @property
    def first(self) -> tuple[int, Position] | None:
        """The first position at which a layer beats the baseline, with its number from 1."""
        numbered = enumerate(self.positions, 1)
        return next((pair for pair in numbered if pair[1].layers_above_baseline), None)

    def sentence(self, run: RunRecord) -> str:
        baseline = "a baseline (bag of words and length so far)"
        count = len(self.positions)
        if self.first is None:
            return (
                f"At none of {counted(count, 'position')} along {span_in_words(run)} does a layer "
                f"significantly beat {baseline}."
            )
        number, position = self.first
        layer = position.layers_above_baseline[0]
        return (
            f"Along {span_in_words(run)}, the probes first beat {baseline} at position {number} of "
            f"{count} (about token {position.median_token}), from layer {layer} "
            f"({run.metric_words} {position.score[layer]:z.2f} against {position.baseline:z.2f})."
        )

    def lines(self, run: RunRecord) -> list[str]:
        usual = self.positions[-1].median_token
        if usual >= len(self.positions):
            return []
        return [
            f"In the median row, {span_in_words(run)} has only {counted(usual, 'token')}, so "
            "neighbouring positions are often the same token."
        ]

    def methods(self, run: RunRecord) -> str:
        count = len(self.positions)
        return (
            f"We also probed single tokens at {counted(count, 'position')} along "
            f"{span_in_words(run)}, where position k of a span of n tokens is token ⌈k · n / "
            f"{count}⌉. Each position's baseline sees only a bag of the words up to that token, "
            "and how many tokens that is: it is the best, on the test rows, of linear models of "
            "the prompt's words with the lengths, the span's words with them, and the lengths "
            "alone. A layer beats it if it is above it and above chance in a "
            "one-sided paired bootstrap test at 2.5%, with Bonferroni's correction for all "
            f"{count * run.n_layers:,} pairs of position and layer."
        )

    def picture(self, run: RunRecord, name: str, title: str) -> "Picture":
        from cd_lightning.experiments.positions.figure import positions_picture  # Slow to import.

        return positions_picture(self, run, name, title)

    def section(self, run: RunRecord) -> SectionText:
        return SectionText(
            name="positions",
            kind="Positions",
            introduction="How early in a text can the labels be read? Probes are trained on single "
            "tokens at evenly spaced positions. Each position's baseline sees the bag of words "
            "and the length of the text up to that token.",
            sentence=self.sentence(run),
            remarks=self.lines(run),
        )

    def table_row(self, run: RunRecord) -> dict[str, Cell]:
        row: dict[str, Cell] = {"span": run.settings.span, "positions": len(self.positions)}
        row |= dict.fromkeys(["first position", "layer", "score", "baseline"])
        if self.first:
            number, position = self.first
            layer = position.layers_above_baseline[0]
            row["first position"] = number
            row |= {"layer": layer, "score": position.score[layer], "baseline": position.baseline}
        return row


def span_in_words(run: RunRecord) -> str:
    span = run.settings.span
    is_plain = span == WHOLE_PROMPT or run.settings.reads_response
    return f"the {span}" if is_plain else f'the span "{shown(span)}"'
