"""Predict: where does the concept turn up in new text? A probe scores each row, and each token."""

import os
from typing import TYPE_CHECKING, Any

from cd_lightning.experiments import Experiment
from cd_lightning.runs.result import Result
from cd_lightning.runs.severity import Severity, WarningKind

if TYPE_CHECKING:
    import torch
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from cd_lightning.runs.plan import DraftPlan


def step(draft: "DraftPlan") -> "DraftPlan":
    if draft.is_labelled:
        return draft
    from cd_lightning.experiments.predict.windows import with_scan  # Slow to import.

    return draft.context.group.on_each(lambda: with_scan(draft))


def predict(
    result: Result,
    texts: Any,
    *,
    layer: int | None = None,
    false_positive_rate: float | None = None,
    negatives: Any = None,
    window: int | None = None,
    page: str | os.PathLike[str] | None = None,
    llm: Any = None,
    tokenizer: Any = None,
    device: "str | torch.device | None" = None,
    progress: bool = True,
    **options: Any,
) -> "DataFrame":
    """Applies one layer's probe to new rows, and gives the table that `predict` writes.

    Args:
        texts: A list of texts; a DataFrame, a Dataset or a dictionary with the columns of the
            run's template; or anything that `--data.dataset` takes.
        layer: By default `predict_layer`.
        false_positive_rate: With two labels, the share of negative rows that may be predicted
            as positive. Its threshold is chosen on `negatives`, or else on the run's own rows.
        negatives: Negative rows like the new ones, in any form that `texts` can have.
        window: Scores every row by its highest so many consecutive tokens. By default only long
            rows are, in windows as long as the median training row's span.
        page: An HTML file to write, in which the highest rows' tokens are shaded by their scores.
        llm: The run's LLM, if it has moved, or was a model in memory that is gone.
        tokenizer: That of a model in memory.
        device: By default a GPU, if there is one.
        progress: Whether to show progress bars.
        **options: Any `--data.*` flag that `predict` takes, such as `text_column`, or
            `positive_label` for the label that is to be flagged.
    """
    from cd_lightning.experiments.predict import in_python  # Slow to import.

    running = {"llm": llm, "tokenizer": tokenizer, "device": device, "progress": progress}
    return in_python.predict(
        result, texts, layer, window, false_positive_rate, negatives, page, running, options
    )


def token_scores(
    result: Result, texts: Any, *, layer: int | None = None, **options: Any
) -> "DataFrame":
    """Every token's score: the logit that a linear probe of two labels gives its state.

    The columns are `row`, `token`, `start`, `end`, `layer` and `score`. A token's `start` and `end`
    count the characters of the row's own text, and are both 0 for a token of the template.

    Args:
        texts: As in `predict`.
        layer: The one layer to score. By default all.
        **options: `llm`, `tokenizer`, `device`, `progress` or a `--data.*` flag, as in `predict`.
    """
    from cd_lightning.experiments.predict.in_python import token_table  # Slow to import.

    return token_table(result, texts, layer, options)


def plot_tokens(result: Result, text: Any, **options: Any) -> "Figure":
    """Draws one row's token scores as a map of layers by tokens.

    `text` is a text, a conversation's list of messages, or a dictionary with the template's fields.
    The `options` are those of `token_scores`.
    """
    from cd_lightning.experiments.predict.token_map import token_map  # Slow to import.

    return token_map(result, text, options)


EXPERIMENT = Experiment(
    step=step,
    methods={"predict": predict, "token_scores": token_scores, "plot_tokens": plot_tokens},
    warnings={
        "too_long": WarningKind(Severity.MAY_BE_WRONG, "far longer than the training rows"),
        "windows": WarningKind(Severity.MAY_BE_WRONG, "long rows are flagged too often"),
    },
)
