"""The flags that choose the probes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from cd_lightning.base.errors import InputError, check_choice, check_truth

Kind = Literal["logistic", "mlp", "mean_difference"]


@dataclass(frozen=True)
class ProbeSettings:
    """As `LayerProbes` describes them. `optimizer` is its class's name."""

    probe: Kind
    l2: float | list[float]
    standardize: bool
    class_weight: Literal["balanced"] | dict[str, float] | None
    choose_layer: bool
    statistics: bool
    optimizer: str

    def __post_init__(self) -> None:
        check_choice("--model.probe", self.probe, Kind)
        for name in ("standardize", "choose_layer", "statistics"):
            check_truth(f"--model.{name}", getattr(self, name))
        if self.probe == "mean_difference" and (self.l2 != 1 or self.class_weight is not None):
            raise InputError(
                "The difference of the class means has no loss and no penalty. Leave out "
                "--model.l2 and --model.class_weight."
            )

    @property
    def penalties(self) -> list[float]:
        return self.l2 if isinstance(self.l2, list) else [self.l2]


def checked_l2(given: float | Iterable[float]) -> float | list[float]:
    """Several come sorted, so that their order does not matter."""
    values = sorted(set(map(float, given))) if isinstance(given, Iterable) else [float(given)]
    if not values or not all(0 < each < math.inf for each in values):
        raise InputError(
            f"--model.l2 is {given}. Pass a positive number (the paper's is 1), or a list of them: "
            "without a penalty, rows that can be separated have no optimum."
        )
    return values if len(values) > 1 else values[0]
