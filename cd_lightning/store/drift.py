"""Checks that a loaded LLM still gives the states in its cache, before any are added.

The cache's key covers the weights, but not the libraries, whose versions can compute otherwise.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import safetensors.torch
from torch import Tensor

from cd_lightning.base.files import write_whole
from cd_lightning.config.errors import InputError
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.store.cache import StateCache
from cd_lightning.store.keys import Key, ids_of

# The file with a made-up prompt's states, which checks runs that share no row with the cache.
REFERENCE = "reference"
# The relative distances that are more than devices differ by: in 32 bits, and in fewer.
FULL_PRECISION_TOLERANCE = 2e-3
LOW_PRECISION_TOLERANCE = 0.1


def check_no_drift(
    cache: StateCache,
    cached: Sequence[Key],
    own_reference: tuple[TokenIds, Tensor],
    states_of: Callable[[Key], Tensor],
) -> None:
    """Refuses a cache whose states differ from those that the LLM gives.

    It compares the shortest and the median of the `cached` prompts, and `own_reference`: a made-up
    prompt with its fresh states, [layers, width]. A cache without that reference is given it.
    """
    by_length = sorted(cached, key=lambda key: len(ids_of(key)))
    file = cache.folder / REFERENCE
    middle = len(by_length) // 2
    prompts = list(dict.fromkeys(by_length[:1] + by_length[middle : middle + 1]))
    pairs = [(states_of(key), cache.read([key])[:, :][:, 0]) for key in prompts]
    made_up, reference = own_reference
    reference_name = str(list(made_up))
    stored = None
    if not cache.is_empty():
        with suppress(OSError, safetensors.SafetensorError):
            stored = safetensors.torch.load(file.read_bytes()).get(reference_name)
    if stored is not None:
        pairs.append((reference, stored))
    for fresh, old in pairs:
        error = _drift(fresh, old, cache)
        if error is not None:
            raise InputError(
                f"The LLM now gives other states than those in its cache, by {error:.1%}, most "
                "likely since transformers or torch has changed. They must not be mixed. Remove "
                f"the old ones with `cd-lightning cache remove {cache.folder.name[:8]}`, or pass "
                "another --data.cache_dir."
            )
    if stored is None:
        write_whole(file, safetensors.torch.save({reference_name: reference.contiguous()}))


def _drift(fresh: Tensor, old: Tensor, cache: StateCache) -> float | None:
    """The relative distance of two states, [layers, width], or None if it is only rounding."""
    if fresh.shape != old.shape:
        return 1.0
    distances = (fresh.float() - old.float()).norm(dim=-1)
    errors = distances / old.float().norm(dim=-1).clamp(min=1e-30)
    if cache.spec.dtype.itemsize >= 4 and cache.spec.settings.quantization is None:
        error = float(errors.max())
        tolerance = FULL_PRECISION_TOLERANCE
    else:
        # In fewer bits, a near tie in a mixture of experts' router can move some layers far.
        error = float(errors.median())
        tolerance = LOW_PRECISION_TOLERANCE
    return error if error > tolerance else None
