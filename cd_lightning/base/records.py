"""The records that extraction and training report.

They are kept here so that a result can be loaded without importing the code that made it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExtractionSummary:
    """What extracting a run's hidden states took, on all ranks together.

    Attributes:
        computed: The number of distinct prompts that the cache lacked.
        tokens: The tokens that went through the LLM for those prompts, padding included.
        check_tokens: The further tokens that went through the LLM in the self-check.
        seconds: The whole time, including the loading of the LLM and the self-check.
        tokens_per_second: The rate without loading and self-check. None if nothing was computed.
        prefix_saving: The share of the prompts' tokens that shared prefixes saved.
    """

    prompts: int
    computed: int
    tokens: int
    check_tokens: int
    seconds: float
    tokens_per_second: float | None = None
    prefix_saving: float | None = None

    def speed(self) -> str:
        """A phrase on the speed of extraction. Empty if all came from the cache."""
        if self.tokens_per_second is None:
            return ""
        saved = f"shared prefixes saved {self.prefix_saving:.0%} of the tokens"
        return f"{self.tokens_per_second:,.0f} tokens a second, and {saved}"


@dataclass(frozen=True)
class TrainingSummary:
    """How training ended. Each list has a value per layer.

    Attributes:
        gap: An upper bound on (objective - optimum) / objective, or None if none is known.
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
