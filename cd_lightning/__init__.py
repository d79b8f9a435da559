"""At which layer does a language model grasp a concept? Concept Depth on PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING

from cd_lightning.config import VERSION

if TYPE_CHECKING:
    from cd_lightning.api import hidden_states, probe, trace
    from cd_lightning.callbacks.concept_depth import ConceptDepth
    from cd_lightning.config.errors import InputError
    from cd_lightning.datamodule import HiddenStateDataModule
    from cd_lightning.experiments.own_answers.grading import grade
    from cd_lightning.experiments.trace.record import Trace
    from cd_lightning.experiments.transfer.matrix import transfer
    from cd_lightning.module import LayerProbes
    from cd_lightning.runs.comparison import compare
    from cd_lightning.runs.result import Result, load

__version__ = VERSION
__all__ = [
    "ConceptDepth",
    "HiddenStateDataModule",
    "InputError",
    "LayerProbes",
    "Result",
    "Trace",
    "compare",
    "grade",
    "hidden_states",
    "load",
    "probe",
    "trace",
    "transfer",
]

# Lightning takes seconds to import, so each name is loaded when it is first used.
_HOMES = {
    "ConceptDepth": "callbacks.concept_depth",
    "HiddenStateDataModule": "datamodule",
    "InputError": "config.errors",
    "LayerProbes": "module",
    "Result": "runs.result",
    "Trace": "experiments.trace.record",
    "compare": "runs.comparison",
    "grade": "experiments.own_answers.grading",
    "hidden_states": "api",
    "load": "runs.result",
    "probe": "api",
    "trace": "api",
    "transfer": "experiments.transfer.matrix",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
