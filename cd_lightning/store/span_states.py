"""The states of several spans of each prompt, as the layers of one stack of probes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.store.cache import StateCache
from cd_lightning.store.coverage import CacheCoverage, Companions, fill_cache
from cd_lightning.store.extraction import Extractor
from cd_lightning.store.keys import Key
from cd_lightning.store.sources import CachedSource
from cd_lightning.store.stored_states import States

SpanKeys = tuple[Key | None, ...]
"""A row's key for each span. None, for a span with no token to read, gives states of 0."""


class SpanStates(CachedSource[SpanKeys]):
    """Gives each row [spans × layers, width]: all layers of one span, and then of the next."""

    def __init__(self, extractor: Extractor, spans: int) -> None:
        super().__init__(extractor)
        self._spans = spans
        self.n_layers *= spans

    def cache_keys(self, keys: Sequence[SpanKeys]) -> list[Key]:
        return list(dict.fromkeys(key for row in keys for key in row if key is not None))

    def provide(
        self, keys: Sequence[SpanKeys], group: ProcessGroup, progress: bool, companions: Companions
    ) -> CacheCoverage:
        coverage = super().provide(keys, group, progress, companions)
        held = np.stack(group.gather(lambda: self._holds(keys)))
        # Machines with caches of their own may each have some spans of a row from earlier runs.
        scattered = self.cache_keys([keys[at] for at in np.flatnonzero(~held.any(0)).tolist()])
        if scattered:
            alone = ProcessGroup()
            group.gather(lambda: group.rank or bool(fill_cache(self.extractor, scattered, alone)))
            held = np.stack(group.gather(lambda: self._holds(keys)))
        return replace(coverage, held=held)

    def read(self, keys: Sequence[SpanKeys], width: int) -> States:
        return _SpansAsLayers(self.extractor.cache, keys, self._spans, width)

    def order(self, key: SpanKeys) -> Any:
        return key[-1]  # The last span's, which begins with the prompt.

    def _holds(self, keys: Sequence[SpanKeys]) -> Any:
        distinct = self.cache_keys(keys)
        is_held: dict[Key | None, bool] = {None: True}
        is_held |= zip(distinct, self.extractor.cache.holds(distinct), strict=True)
        return np.array([all(is_held[key] for key in row) for row in keys])


class _SpansAsLayers:
    """Stands for a tensor [spans × layers, rows, width], which is read only as it is sliced."""

    def __init__(self, cache: StateCache, keys: Sequence[SpanKeys], spans: int, width: int) -> None:
        self._layers = cache.spec.layers
        self.shape = (spans * self._layers, len(keys), width)
        self.dtype = cache.spec.dtype
        self._is_absent = np.array([[key is None for key in row] for row in keys], dtype=bool)
        self._is_absent = self._is_absent.reshape(len(keys), spans)
        self._by_span = [
            cache.read([row[span] or row[-1] or () for row in keys], width) for span in range(spans)
        ]

    def __getitem__(self, layers_and_rows: tuple[slice, Any]) -> Tensor:
        layers, rows = layers_and_rows
        wanted = range(self.shape[0])[layers]
        parts = []
        for span, stored in enumerate(self._by_span):
            first = span * self._layers
            own = slice(max(0, wanted.start - first), min(self._layers, wanted.stop - first))
            if own.start < own.stop:
                states = stored[own, rows]
                states[:, torch.from_numpy(self._is_absent[rows, span])] = 0
                parts.append(states)
        return torch.cat(parts)
