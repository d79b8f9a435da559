"""Cuts a batch's queries into blocks, and shows each block only the keys that it may see.

Blocks with about as many keys are stacked into one call of attention. So there are few calls, and
few shapes, which a GPU needs. Every block has an even number of queries and of keys: see
`is_misread_length`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from cd_lightning.base.devices import to_device

# Queries to a block. Small blocks waste few products on masked keys, and large ones copy few keys.
CPU_BLOCK = 32
GPU_BLOCK = 128
DEEP = 4  # Blocks are twice as large where the mean query is that many blocks into its prompt.
CPU_KEYS, GPU_KEYS = 2**12, 2**16  # In one call, unless a single block has more.

Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Of query, key and value, [blocks, heads, tokens, width], and a mask. It gives tokens first."""


@dataclass(frozen=True, eq=False)
class Window:
    """A model's own rule for which earlier positions a layer sees, and how far back it reaches."""

    allows: Callable[..., Tensor]
    reach: int | None


@dataclass(frozen=True)
class Keys:
    """For each key, its depth in its prompt, and the queries that see it: `firsts` to `stops`."""

    firsts: Tensor
    stops: Tensor
    depths: Tensor


@dataclass(frozen=True)
class _Stack:
    """blocks: [blocks]; queries and keys: [blocks, tokens]; mask: [blocks, 1, queries, keys]."""

    blocks: Tensor
    queries: Tensor
    keys: Tensor
    mask: Tensor


class Blocks:
    """The attention of one batch, whose queries lie at these `depths` in their prompts."""

    def __init__(self, keys: Keys, depths: Tensor) -> None:
        self._keys, self._depths = keys, depths
        self._stacks: dict[object, list[_Stack]] = {}

    def attend(
        self, attention: Attention, window: Window | None, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """query, key, value, and the result: [tokens, heads, head width]."""
        if (name := (window, query.device, query.dtype)) not in self._stacks:
            self._stacks[name] = list(self._stacked(*name))
        stacks = self._stacks[name]
        shape = sum(len(each.blocks) for each in stacks), stacks[0].queries.shape[1]
        outputs = query.new_empty(*shape, query.shape[1], value.shape[2])
        for each in stacks:
            parts = _taken(query, each.queries), _taken(key, each.keys), _taken(value, each.keys)
            outputs.index_copy_(0, each.blocks, attention(*parts, each.mask))
        return outputs.flatten(0, 1)[: len(query)]

    def _stacked(
        self, window: Window | None, device: torch.device, dtype: torch.dtype
    ) -> Iterator[_Stack]:
        keys = self._keys
        depths = self._depths
        count = len(self._depths)
        least, most = (CPU_BLOCK, CPU_KEYS) if device.type == "cpu" else (GPU_BLOCK, GPU_KEYS)
        size = min(count + count % 2, least * (2 if depths.float().mean() > DEEP * least else 1))
        # The last block is filled up with its last query, and a block's keys with unseen ones.
        queries = torch.arange(count + -count % size).clamp(max=count - 1).view(-1, size)
        shown = (keys.firsts <= queries[:, -1:]) & (queries[:, :1] < keys.stops)
        if window and window.reach:
            shown &= keys.depths > depths[queries].amin(1, keepdim=True) - window.reach
        lengths = shown.sum(1)
        shown_first = (~shown).argsort(dim=1, stable=True)
        lengths += -lengths % (size // 2)
        known = len(keys.depths)
        lengths.clamp_(max=known)
        lengths += lengths % 2
        shown_first = pad(shown_first, (0, 1))  # A filler, for a block that takes every key.
        for length in lengths.unique().tolist():
            for blocks in (lengths == length).nonzero()[:, 0].split(max(1, most // length)):
                # Only numbers travel, and the mask is made where it is used.
                own, seen = queries[blocks], shown_first[blocks, :length]
                of_keys = [seen, keys.firsts[seen], keys.stops[seen], keys.depths[seen]]
                of_keys[2][:, known:] = 0  # No query comes before the filler's stop.
                own, own_depths = to_device(torch.stack([own, depths[own]]), device)[..., None]
                seen, firsts, stops, at = to_device(torch.stack(of_keys), device)[:, :, None]
                sees = (firsts <= own) & (own < stops)
                if window:
                    first = own.new_zeros(1)  # Of the batch's rows, and of the heads.
                    sees &= window.allows(first, first, own_depths, at)
                mask = _additive(sees, dtype)[:, None]
                yield _Stack(to_device(blocks, device), own[..., 0], seen[:, 0], mask)


def is_misread_length(tokens: int) -> bool:
    """Whether attention under a mask of this length can go wrong on CUDA, without an error.

    The memory-efficient kernel does so for a model with one key-value head, such as Gemma 2B
    (pytorch#191937).
    """
    return tokens % 32 == 1


def _taken(values: Tensor, places: Tensor) -> Tensor:
    """[tokens, heads, width] at places, [blocks, some] -> [blocks, heads, some, width]."""
    rows = values.index_select(0, places.flatten())
    return rows.view(*places.shape, *values.shape[1:]).transpose(1, 2)


def _additive(sees: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask is silently misread by eager attention."""
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)
