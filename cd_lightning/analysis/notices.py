"""The doubts that a curve's reader must be told of."""

from collections.abc import Sequence
from itertools import groupby

from cd_lightning.base.errors import Notice


def curve_notices(converged: Sequence[bool], blind_layers: Sequence[int]) -> list[Notice]:
    notices = []
    if short := [layer for layer, done in enumerate(converged) if not done]:
        notices.append(
            Notice(
                "not_converged",
                f"Training stopped short of the optimum at {_named(short)}, so the curve there "
                "partly measures the optimizer. Raise --trainer.max_epochs or --model.l2, or leave "
                "out --model.optimizer if you set one.",
            )
        )
    if blind_layers:
        notices.append(
            Notice(
                "constant_layer",
                f"Every prompt has the same state at {_named(blind_layers)}, so a rise from there "
                "is not counted as a jump. Try --data.site residual.",
            )
        )
    return notices


def _named(layers: Sequence[int]) -> str:
    """[0, 1, 2, 5] -> "layers 0-2, 5"."""
    runs = [
        [layer for _, layer in run]
        for _, run in groupby(enumerate(layers), key=lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"layer{'s' if len(layers) > 1 else ''} {', '.join(spans)}"
