"""What extraction, training and scoring report. A result loads without their code."""

from dataclasses import dataclass
from typing import Annotated, Any

CURVES = ("accuracy", "balanced_accuracy", "f1", "auc")
REGRESSION_CURVES = ("r2", "spearman", "mae")
"""The names of the scores that a run has for every layer: with classes, and with numbers."""
METRIC_WORDS = {
    **{"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "f1": "F1", "auc": "AUC"},
    **{"r2": "R²", "spearman": "Spearman correlation", "mae": "mean absolute error"},
}
Band = list[list[float] | None]
"""Each layer's 95% interval, as its two ends."""


@dataclass(frozen=True)
class ExtractionSummary:
    """What a run had to compute, on all ranks together.

    Attributes:
        computed: The distinct prompts that the cache lacked.
        tokens: Those that went through the LLM for them, padding included.
        check_tokens: Those that went through it besides, in the self-check.
        seconds: All that it took, with the loading of the LLM and the self-check.
        tokens_per_second: Without those two. None if nothing was computed.
        prefix_saving: The share of the prompts' tokens that was spared, since they were shared.
    """

    prompts: int
    computed: int
    tokens: int
    check_tokens: int
    seconds: float
    tokens_per_second: float | None = None
    prefix_saving: float | None = None

    def speed(self) -> str:
        """Those last two in words, or nothing."""
        if self.tokens_per_second is None:
            return ""
        saved = f"shared prefixes saved {self.prefix_saving:.0%} of the tokens"
        return f"{self.tokens_per_second:,.0f} tokens a second, and {saved}"


@dataclass(frozen=True)
class TrainingSummary:
    """How training ended. Each list has a value per layer.

    Attributes:
        l2: The λ that each layer took. In a regression of several targets, the first target's.
        best_layer: The layer that cross-validation on the training rows chose, if there was any.
        l2_by_target: In a regression of several targets, each one's λ: [layers][targets].
    """

    converged: list[bool]
    objective: list[float]
    gap: list[float | None]
    l2: list[float]
    best_layer: int | None
    iterations: int
    seconds: float
    l2_by_target: list[list[float]] | None = None


@dataclass(frozen=True)
class ClassScores:
    """Scores by class, which are all None in regression.

    Attributes:
        precision: Like `recall`, [layers][classes], and None where there is nothing to divide by.
        confusion_matrix: [true class][predicted class], at `confusion_layer`.
        recall_at_1_percent_fpr: Per layer, for two classes, at 1% false positives.
        threshold_at_1_percent_fpr: Per layer, the logit above which rows count as positive there.
    """

    precision: list[list[float | None]] | None = None
    recall: list[list[float | None]] | None = None
    confusion_matrix: list[list[int]] | None = None
    confusion_layer: int | None = None
    recall_at_1_percent_fpr: list[float | None] | None = None
    threshold_at_1_percent_fpr: list[float | None] | None = None


@dataclass(frozen=True)
class UsedPoint:
    """A layer, its depth, and the layers that hold it in 95% of the resamples."""

    layer: int
    depth: float
    interval: list[int]


@dataclass(frozen=True)
class Causal:
    """What edits of each layer do to the LLM's answers. Each list of numbers has one per layer.

    Attributes:
        answers: One for each class.
        own_accuracy: Without edits, the share of test rows whose own answer is the likeliest.
        gap: Without edits, the distance between the labels' mean log-odds.
        effect: The mean shift of the log-odds towards the other answer, over `gap`.
        flipped: The share of rightly answered rows that get the other answer.
        random_effect: The effect of a shift as long, in a random direction.
        within_groups: Whether the direction and `gap` are differences within groups, as of twins.
    """

    answers: list[str]
    own_accuracy: float
    gap: float | None
    effect: list[float | None]
    effect_interval: Band
    flipped: list[float | None]
    random_effect: list[float | None]
    used_from: UsedPoint | None
    used_until: UsedPoint | None
    within_groups: bool = False


class Curves(dict[str, list[Any]]):
    """Named scores, each with a value per layer, or None where the rows do not define it.

    A name is an attribute too: `curves.accuracy`.
    """

    def __getattr__(self, name: str) -> list[Any]:
        if name not in self:
            raise AttributeError(f"There is no curve {name}. There are: {', '.join(self)}.")
        return self[name]

    @classmethod
    def __get_pydantic_core_schema__(cls, _: object, handler: Any) -> Any:
        from pydantic import AfterValidator

        return handler(Annotated[dict[str, list[float | None]], AfterValidator(cls)])
