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

REFERENCE = "reference"  # A made-up prompt's states, for runs that share no row with the cache.
EXACT, ROUNDED = 2e-3, 0.1  # Devices differ by less: in 32 bits, and in fewer.


def check_no_drift(
    cache: StateCache,
    cached: Sequence[Key],
    own_reference: tuple[TokenIds, Tensor],
    states_of: Callable[[Key], Tensor],
) -> None:
    """Compares the reference, a prompt and its states, and two of the `cached` prompts."""
    by_length = sorted(cached, key=lambda key: len(ids_of(key)))
    file = cache.folder / REFERENCE
    prompts = list(dict.fromkeys(by_length[:1] + by_length[len(by_length) // 2 :][:1]))
    pairs = [(states_of(ids), cache.states([ids])[:, :][:, 0]) for ids in prompts]
    (made_up, reference), stored = own_reference, None
    if not cache.is_empty():
        with suppress(OSError, safetensors.SafetensorError):
            stored = safetensors.torch.load(file.read_bytes()).get(str(list(made_up)))
    for now, then in pairs + ([] if stored is None else [(reference, stored)]):
        if (error := _distance(now, then, cache)) is not None:
            raise InputError(
                f"The LLM now gives other states than those in its cache, by {error:.1%}, most "
                "likely since transformers or torch has changed. They must not be mixed. Remove "
                f"the old ones with `cd-lightning cache remove {cache.folder.name[:8]}`, or pass "
                "another --data.cache_dir."
            )
    if stored is None:
        write_whole(file, safetensors.torch.save({str(list(made_up)): reference.contiguous()}))


def _distance(now: Tensor, then: Tensor, cache: StateCache) -> float | None:
    """Their relative distance, if it is more than rounding. Both are [layers, width]."""
    if now.shape != then.shape:
        return 1.0
    errors = (now.float() - then.float()).norm(dim=-1) / then.float().norm(dim=-1).clamp(min=1e-30)
    is_exact = cache.spec.dtype.itemsize >= 4 and cache.spec.settings.quantization is None
    # In fewer bits, a router's near tie can move some layers far.
    error = float(errors.max() if is_exact else errors.median())
    return error if error > (EXACT if is_exact else ROUNDED) else None
