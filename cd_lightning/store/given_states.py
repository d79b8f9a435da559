"""States that the user brings, in place of an LLM's."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import picked
from cd_lightning.config.settings import DataSettings, RecordedSettings
from cd_lightning.data.examples import Example
from cd_lightning.llm.base import Llm
from cd_lightning.llm.in_memory import IN_MEMORY_WEIGHTS
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.prompts import Prompts
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.extraction import Extractor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WHOLE_NUMBERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_LAYOUT = "states must be [rows, layers, width]"


def as_states(given: Any, rows: int | None) -> Tensor:
    """A tensor or an array as a checked tensor. It must have `rows` rows, if those are known."""
    try:
        states = given.detach() if isinstance(given, Tensor) else _from_array(np.asarray(given))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{_LAYOUT}: one tensor or array of numbers. Stack them first, as float32."
        ) from error
    is_whole_number = states.dtype in _WHOLE_NUMBERS
    is_plain = states.layout == torch.strided and not states.is_meta and not states.is_nested
    if not is_plain or not (is_whole_number or states.dtype in _FLOATS):
        kind = str(states.dtype if is_plain else "a sparse, nested or empty kind")
        raise InputError(
            f"states must be a dense tensor or array of real numbers, but are of {kind}. Convert "
            "them to float32 first."
        )
    if states.ndim != 3 or not states.numel():
        cure = (
            "For one layer, pass states[:, None]" if states.ndim == 2 else "Pool any tokens first"
        )
        raise InputError(f"{_LAYOUT}, but have the shape {list(states.shape)}. {cure}.")
    if rows not in (None, len(states)):
        is_swapped = states.shape[1] == rows
        cure = "Swap their first two axes" if is_swapped else "Pass one label for each row"
        raise InputError(f"{_LAYOUT}, but are {list(states.shape)} for {rows:,} labels. {cure}.")
    return states.float() if is_whole_number else states


def _from_array(array: Any) -> Tensor:
    """Without a copy where it can be, since the array may be mapped from a large file."""
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


def plan_given(
    settings: DataSettings, states: Tensor, rows: Sequence[Example], device: torch.device
) -> tuple[Extractor, Prompts]:
    """Puts the rows' states into the cache. A row's prompt is a hash, so copies stay together."""
    llm = _NoLlm(settings, device, states)
    cache = StateCache(settings.cache_dir, StateSpec(llm.fingerprint, llm.n_layers, llm.settings))
    ids = []
    with cache.writing() as add:
        for row in rows:
            if not (own := states[row.id].cpu().contiguous()).isfinite().all():
                raise InputError(f"The states of row {row.id} are not finite. Leave that row out.")
            digest = xxhash.xxh3_128_digest(own.view(torch.uint8).numpy().data)
            ids.append(tuple(np.frombuffer(digest, "<u2").tolist()))
            add(ids[-1:], [own])
    prompts = Prompts([row.texts for row in rows], ids, [False] * len(ids), [], [None] * len(ids))
    return Extractor(llm, cache, states.shape[2]), prompts


class _NoLlm(Llm):
    """Answers what a run asks about its LLM."""

    fingerprint = f"{IN_MEMORY_WEIGHTS}states"

    def __init__(self, settings: DataSettings, device: torch.device, states: Tensor) -> None:
        self.device, self.notices, self.n_layers, self._width = device, [], *states.shape[1:]
        dtype = str(states.dtype).removeprefix("torch.")
        self.settings = picked(RecordedSettings, settings, llm="your states", dtype=dtype)

    def marked(self, ids: TokenIds, read: Sequence[int]) -> str:
        return ""

    def tokenizer_fingerprint(self) -> str:
        return ""

    def site_width(self) -> int:
        return self._width

    def n_parameters(self) -> None:
        return None

    def loaded(self) -> AbstractContextManager[LoadedLlm]:
        raise InputError("The scratch folder of the states was cleared. Call probe again.")
