"""Predict: where does the concept turn up in new text? One layer's probe answers for each row."""

from typing import TYPE_CHECKING, Any

from cd_lightning.experiments import Experiment
from cd_lightning.runs.result import Result
from cd_lightning.runs.severity import Severity

if TYPE_CHECKING:
    import torch
    from pandas import DataFrame


def predict(
    result: Result,
    texts: Any,
    *,
    layer: int | None = None,
    false_positive_rate: float | None = None,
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
            as positive. The threshold for it is chosen on the run's own rows, out of fold.
        llm: The run's LLM, if it has moved, or was a model in memory that is gone.
        tokenizer: That of a model in memory.
        device: By default a GPU, if there is one.
        progress: Whether to show progress bars.
        **options: Any `--data.*` flag that `predict` takes, such as `text_column`, or
            `positive_label` for the label that is to be flagged.
    """
    from pandas import DataFrame

    from cd_lightning.experiments.predict.in_python import KeptProbes  # Slow to import.

    result.kept_probes = result.kept_probes or KeptProbes.from_folder(result)
    found = result.kept_probes.predict(
        texts,
        result.rows_in_memory,
        layer,
        false_positive_rate,
        llm,
        tokenizer,
        device,
        progress,
        options,
    )
    return DataFrame(found.columns)


EXPERIMENT = Experiment(methods={"predict": predict}, warnings={"too_long": Severity.MAY_BE_WRONG})
