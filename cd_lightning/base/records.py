"""What extraction, training and scoring report. A result loads without their code."""

from dataclasses import dataclass

Band = list[list[float] | None]
"""Each layer's 95% interval, as its two ends."""


@dataclass(frozen=True)
class Extraction:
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
class Outcome:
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


@dataclass(frozen=True)
class Curves:
    """One value per layer. `None` is a metric that the rows do not define.

    With more than two classes, F1 and the one-against-the-rest AUC are means over the classes.
    """

    accuracy: list[float]
    balanced_accuracy: list[float]
    f1: list[float | None]
    auc: list[float | None]
