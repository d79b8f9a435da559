"""The kinds of probe, by the names that --model.probe takes.

This module imports no torch, so that settings and reports can read the table.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class ProbeKind:
    """All that the rest of the package knows of a kind of probe.

    Attributes:
        path: Where its subclass of `ProbeStack` is, which builds, fits and exports it.
        description: Its words in a sentence on the method.
        label: Its words in a legend, or None for the usual probe.
        standardizes: Whether it standardizes the states by default.
        has_loss: Whether it takes a penalty, class weights and an optimizer.
        is_linear: Whether each output has one weight vector, which is a direction in the states.
        is_convex: Whether training proves that it has reached the optimum.
    """

    path: str
    description: str
    label: str | None
    standardizes: bool = False
    has_loss: bool = True
    is_linear: bool = False
    is_convex: bool = False

    @property
    def stack(self) -> Any:
        return resolve_name(self.path)


PROBES = {
    "logistic": ProbeKind(
        "cd_lightning.probes.stack:ProbeStack",
        "a logistic regression",
        label=None,
        standardizes=True,
        is_linear=True,
        is_convex=True,
    ),
    "mlp": ProbeKind("cd_lightning.probes.mlp:MlpStack", "an MLP with one hidden layer", "MLP"),
    "mean_difference": ProbeKind(
        "cd_lightning.probes.mean_difference:MeanDifferenceStack",
        "a nearest-class-mean classifier",
        "difference of means",
        has_loss=False,
        is_linear=True,
    ),
}
