"""The doubts that a curve's reader must be told of."""

from collections.abc import Sequence
from itertools import groupby

from cd_lightning.base.errors import Notice
from cd_lightning.base.words import listed

IMBALANCE = 1.5  # The commonest label's rows over the rarest's: 60:40.


def curve_notices(converged: Sequence[bool], blind_layers: Sequence[int]) -> list[Notice]:
    notices = []
    if short := [layer for layer, done in enumerate(converged) if not done]:
        notices.append(
            Notice(
                "not_converged",
                f"Training stopped short of the optimum at {named_layers(short)}, so the curve "
                "there partly measures the optimizer. Raise --trainer.max_epochs or --model.l2, or "
                "leave out --model.optimizer if you set one.",
            )
        )
    if blind_layers:
        notices.append(
            Notice(
                "constant_layer",
                f"Every prompt has the same state at {named_layers(blind_layers)}, so a rise from "
                "there is not counted as a jump. Try --data.site residual.",
            )
        )
    return notices


def label_notices(
    names: Sequence[str], counts: Sequence[int], tested: Sequence[int], majority: float
) -> list[Notice]:
    """Each class has `counts` rows, of which `tested` are scored. `majority` is that baseline."""
    notices = []
    if absent := [name for name, count in zip(names, tested, strict=True) if not count]:
        message = f"No test row has the label {listed(absent)}, so the scores say little of it."
        notices.append(Notice("label_untested", message))
    if max(counts) >= IMBALANCE * min(filter(None, counts)):
        message = (
            f"The labels are imbalanced: always answering the commonest scores {majority:.3f}. "
            "The points use plain accuracy, so read the balanced accuracy too. "
            "--model.class_weight balanced trains for that."
        )
        notices.append(Notice("imbalanced", message))
    return notices


def named_layers(layers: Sequence[int]) -> str:
    """[0, 1, 2, 5] -> "layers 0-2, 5"."""
    runs = [
        [layer for _, layer in run]
        for _, run in groupby(enumerate(layers), key=lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"layer{'s' if len(layers) > 1 else ''} {', '.join(spans)}"
