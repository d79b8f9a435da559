"""States that the user brings, in place of an LLM's."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.records import ExtractionSummary
from cd_lightning.config.errors import InputError
from cd_lightning.llm.in_memory import IN_MEMORY_WEIGHTS, tensor_digest
from cd_lightning.store.coverage import CacheCoverage, Companions, check_disk
from cd_lightning.store.sources import StateSource
from cd_lightning.store.stored_states import States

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
        kind = states.dtype if is_plain else "a sparse, nested or empty kind"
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
    """A NumPy array as a tensor, without a copy if possible: it may be mapped from a large file."""
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        has_negative_stride = min(array.strides, default=0) < 0  # torch does not take those.
        return torch.from_numpy(array.copy() if has_negative_stride else array)


class GivenStates(StateSource[bytes]):
    """A user's tensor of [rows, layers, width], which is read in place.

    A row's key is a hash of its states, so that copies of a row stay on one side of the split.
    """

    weights = f"{IN_MEMORY_WEIGHTS}states"

    def __init__(
        self, states: Tensor, ids: Sequence[int], device: torch.device, cache_dir: Path
    ) -> None:
        dtype = str(states.dtype).removeprefix("torch.")
        self.resolved = {"llm": "your states", "dtype": dtype}
        self.device = device
        self.n_layers = states.shape[1]
        self.keys = {row: _hash_of_row(states, row) for row in ids}
        self._rows = {key: row for row, key in self.keys.items()}
        self._states = states
        self._cache_dir = cache_dir

    @property
    def width(self) -> int:
        return self._states.shape[2]

    def check_room(self, keys: Sequence[bytes], group: ProcessGroup, scratch_bytes: int) -> None:
        check_disk(self._cache_dir, scratch_bytes, group)

    def provide(
        self, keys: Sequence[bytes], group: ProcessGroup, progress: bool, companions: Companions
    ) -> CacheCoverage:
        held = np.ones((group.size, len(keys)), dtype=bool)
        nothing_computed = ExtractionSummary(len(keys), 0, 0, 0, 0.0)
        return CacheCoverage(held, self.width, nothing_computed, [0] * group.size, [])

    def read(self, keys: Sequence[bytes], width: int) -> States:
        return _SomeRows(self._states, np.array([self._rows[key] for key in keys], dtype=np.int64))


class _SomeRows:
    """Some rows of a tensor [rows, layers, width], which are copied only as they are sliced."""

    def __init__(self, states: Tensor, rows: Any) -> None:
        self.shape = (states.shape[1], len(rows), states.shape[2])
        self.dtype = states.dtype
        self._states = states
        self._rows = rows

    def __getitem__(self, layers_and_rows: tuple[slice, Any]) -> Tensor:
        layers, places = layers_and_rows
        rows = torch.from_numpy(self._rows[places]).to(self._states.device)
        return self._states[:, layers][rows].cpu().contiguous().transpose(0, 1)


def _hash_of_row(states: Tensor, row: int) -> bytes:
    own = states[row].cpu().contiguous()
    if not own.isfinite().all():
        raise InputError(f"The states of row {row} are not finite. Leave that row out.")
    return tensor_digest(own)
