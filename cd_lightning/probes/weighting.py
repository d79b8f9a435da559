"""How much each class's rows count in the loss."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from cd_lightning.base.errors import InputError
from cd_lightning.base.words import listed
from cd_lightning.data.spellings import correspond

ClassWeight = Literal["balanced"] | dict[str, float]


def checked_weight(given: object) -> ClassWeight | None:
    if given is None:
        return None
    if isinstance(given, str) and given == "balanced":
        return "balanced"
    if isinstance(given, Mapping) and all(
        isinstance(each, int | float) and 0 < each < math.inf for each in given.values()
    ):
        return {str(label): float(weight) for label, weight in given.items()}
    raise InputError(
        f"--model.class_weight is {given!r}. Pass balanced, or positive weights by label, such as "
        "{spam: 5}."
    )


def class_weights(given: ClassWeight | None, names: Sequence[str], counts: Tensor) -> Tensor:
    """As scikit-learn's `class_weight`. counts: [..., classes], of training rows -> the same."""
    weights = torch.ones_like(counts, dtype=torch.float64)
    if given == "balanced":
        return weights * counts.sum(-1, keepdim=True) / (len(names) * counts.clamp(min=1))
    if isinstance(given, dict):
        places = correspond(given, names)
        if unknown := [label for label in given if label not in places]:
            raise InputError(
                f"--model.class_weight names {listed(unknown)}, but the labels are {listed(names)}."
            )
        for label, place in places.items():
            weights[..., place] = given[label]
    return weights
