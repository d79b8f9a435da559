"""What the LightningModule hands to the callbacks."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from cd_lightning.base.records import Curves
from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.scores import Scores


@dataclass(frozen=True)
class ScoredProbes:
    """What the LightningModule hands on, once it has scored the test rows.

    Attributes:
        weights: The probes for raw states, by their names in probes.safetensors.
        settings: Those of this run, which may ask for other statistics than `fit` did.
        repeats: The scores of any further splits.
    """

    info: CheckpointInfo
    scores: Scores
    curves: Curves
    weights: dict[str, Tensor]
    settings: ProbeSettings
    notices: list[Notice]
    repeats: Sequence[Scores] = ()
