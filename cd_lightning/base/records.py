"""What extraction, training and scoring report. A result loads without their code."""

from dataclasses import dataclass
from typing import Annotated, Any

CURVES = ("accuracy", "balanced_accuracy", "f1", "auc")
"""The names of the scores that a run has for every layer."""
Band = list[list[float] | None]
"""Each layer's 95% interval, as its two ends."""


@dataclass(frozen=True)
class ExtractionSummary:
    """What a run had to compute, on all ranks together.

    Attributes:
        computed: The distinct prompts that the cache lacked.
        tokens: Those that went through the LLM for them, padding included.
        check_tokens: Those that went through it besides, in the self-check.
    """

    prompts: int
    computed: int
    tokens: int
    check_tokens: int
    seconds: float


@dataclass(frozen=True)
class TrainingSummary:
    """How training ended. Each list has a value per layer.

    `best_layer` is the one that cross-validation on the training rows chose, if there was any.
    """

    converged: list[bool]
    objective: list[float]
    gap: list[float | None]
    l2: list[float]
    best_layer: int | None
    iterations: int
    seconds: float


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
