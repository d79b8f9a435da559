"""Where a run's hidden states come from: an LLM with its cache, or a tensor of the user's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.store.coverage import CacheCoverage, Companions, check_room, fill_cache
from cd_lightning.store.extraction import Extractor
from cd_lightning.store.keys import Key
from cd_lightning.store.stored_states import States

RowKey = TypeVar("RowKey")


class StateSource(ABC, Generic[RowKey]):
    """Gives rows' states by their keys. All ranks must call a method with a `group` together.

    Attributes:
        resolved: By name, the values that it has given to open settings, such as the dtype.
        device: Where the run computes.
        weights: The fingerprint of what made the states.
    """

    resolved: Mapping[str, Any]
    device: torch.device
    n_layers: int
    weights: str

    @property
    @abstractmethod
    def width(self) -> int:
        """The states' width. For some sites it is only a guess until the first state is there."""

    def n_parameters(self) -> int | None:
        return None

    def order(self, key: RowKey) -> Any:
        """What rows are sorted by, so that they are read in the order in which they are stored."""
        return key

    @abstractmethod
    def check_room(self, keys: Sequence[RowKey], group: ProcessGroup, scratch_bytes: int) -> None:
        """Refuses a disk that is too small for the states still to come, and for scratch files."""

    @abstractmethod
    def provide(
        self, keys: Sequence[RowKey], group: ProcessGroup, progress: bool, companions: Companions
    ) -> CacheCoverage:
        """Makes sure that some rank can read each key's states."""

    @abstractmethod
    def read(self, keys: Sequence[RowKey], width: int) -> States:
        """The keys' states, [layers, keys, width], which `provide` must have given this rank."""


class CachedSource(StateSource[RowKey]):
    """A source whose states an LLM computes, and a cache keeps."""

    def __init__(self, extractor: Extractor) -> None:
        self.extractor = extractor
        self.resolved = vars(extractor.llm.settings)
        self.device = extractor.llm.device
        self.n_layers = extractor.cache.spec.layers
        self.weights = extractor.cache.spec.weights

    @property
    def width(self) -> int:
        return self.extractor.cache.width or self.extractor.width

    def n_parameters(self) -> int | None:
        return self.extractor.llm.n_parameters()

    @abstractmethod
    def cache_keys(self, keys: Sequence[RowKey]) -> Sequence[Key]:
        """The keys in the cache of all states that these rows have."""

    def check_room(self, keys: Sequence[RowKey], group: ProcessGroup, scratch_bytes: int) -> None:
        check_room(self.extractor, self.cache_keys(keys), group, scratch_bytes)

    def provide(
        self, keys: Sequence[RowKey], group: ProcessGroup, progress: bool, companions: Companions
    ) -> CacheCoverage:
        return fill_cache(self.extractor, self.cache_keys(keys), group, progress, companions)


class LlmStates(CachedSource[Key]):
    """The states of one span of each prompt."""

    def cache_keys(self, keys: Sequence[Key]) -> Sequence[Key]:
        return keys

    def read(self, keys: Sequence[Key], width: int) -> States:
        return self.extractor.cache.read(keys, width)
