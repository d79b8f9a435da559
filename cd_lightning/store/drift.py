"""Checks that a loaded LLM still gives the states in its cache, before any are added.

The cache's key covers the weights, but not the libraries, whose versions can compute otherwise.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import safetensors.torch
from torch import Tensor

from cd_lightning.base.files import write_whole
from cd_lightning.config.errors import InputError
from cd_lightning.forward.tolerance import is_rounding, relative_errors
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.store.cache import StateCache
from cd_lightning.store.keys import Key, ids_of

# The file with a made-up prompt's states, which checks runs that share no row with the cache.
REFERENCE = "reference"
# The relative distances that are more than devices differ by: in 32 bits, and in fewer.
FULL_PRECISION_TOLERANCE = 2e-3
LOW_PRECISION_TOLERANCE = 0.1


def check_no_drift(
    llm: LoadedLlm,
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
    compared = [(key, states_of(key), cache.read([key])[:, :][:, 0]) for key in prompts]
    made_up, reference = own_reference
    reference_name = str(list(made_up))
    stored = None
    if not cache.is_empty():
        with suppress(OSError, safetensors.SafetensorError):
            stored = safetensors.torch.load(file.read_bytes()).get(reference_name)
    if stored is not None:
        compared.append((made_up, reference, stored))
    for key, fresh, old in compared:
        error = _drift(llm, cache, fresh, old, partial(states_of, key))
        if error is not None:
            raise InputError(
                f"The LLM now gives other states than those in its cache, by {error:.1%}, most "
                "likely since transformers or torch has changed. They must not be mixed. Remove "
                f"the old ones with `cd-lightning cache remove {cache.folder.name[:8]}`, or pass "
                "another --data.cache_dir."
            )
    if stored is None:
        write_whole(file, safetensors.torch.save({reference_name: reference.contiguous()}))


def _drift(
    llm: LoadedLlm, cache: StateCache, fresh: Tensor, old: Tensor, again: Callable[[], Tensor]
) -> float | None:
    """The relative distance of two states, [layers, width], or None if it is only rounding.

    `again` computes the `fresh` states once more.
    """
    if fresh.shape != old.shape:
        return 1.0
    is_precise = cache.spec.dtype.itemsize >= 4 and cache.spec.settings.quantization is None

    def distance(states: Tensor) -> Tensor:
        errors = relative_errors(states, fresh)
        # In fewer bits, a near tie in a mixture of experts' router can move some layers far.
        return (errors.max() if is_precise else errors.median())[None]

    error = distance(old)
    tolerance = FULL_PRECISION_TOLERANCE if is_precise else LOW_PRECISION_TOLERANCE
    return None if is_rounding(llm, error, tolerance, lambda: distance(again())) else float(error)
