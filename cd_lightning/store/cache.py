"""The cache of hidden states: a store whose keys are prompts."""

from dataclasses import dataclass
from pathlib import Path

import torch

from cd_lightning.llm.settings import LlmSettings
from cd_lightning.store import shards
from cd_lightning.store.keyed_store import KeyedStore
from cd_lightning.store.keys import Key, key_digest


@dataclass(frozen=True)
class StateSpec:
    """Everything that changes a prompt's states, beside its token ids.

    Attributes:
        weights: The fingerprint of the LLM's weights.
        layers: How many layers are stored, counted from the first.
        restores_soft_cap: Whether earlier releases ran the LLM without its attention's soft cap.
    """

    weights: str
    layers: int
    settings: LlmSettings
    restores_soft_cap: bool = False

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.settings.dtype)
        return dtype

    def facts(self) -> dict[str, object]:
        """The values that name this cache's folder.

        All else that changes a state is in its key or in the weights' fingerprint. A new value must
        be left out where it is at its default, or every user's cache is orphaned.
        """
        return {
            "weights": self.weights,
            "layers": self.layers,
            "dtype": self.settings.dtype,
            "quantization": self.settings.quantization,
            "site": self.settings.site,
            "pooling": self.settings.pooling,
            **({"soft_cap": True} if self.restores_soft_cap else {}),
        }

    def bytes_per_prompt(self, width: int) -> int:
        return self.layers * width * self.dtype.itemsize + shards.KEY_BYTES


class StateCache(KeyedStore[Key]):
    """Each prompt's states, [layers, width], in the dtype that the LLM ran in."""

    def __init__(self, root: Path, spec: StateSpec) -> None:
        super().__init__(root, spec.facts(), spec.layers, spec.dtype, key_digest)
        self.spec = spec
