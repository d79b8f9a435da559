"""Masked attention in blocks of queries, where each block gets only the keys that it may see.

Blocks with about the same number of keys are stacked into one call of attention. So there are few
calls and few distinct shapes, which a GPU needs. Every block has an even number of queries and of
keys: see `is_misread_length`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from cd_lightning.base.devices import to_device

# Queries per block. Small blocks waste few products on masked keys, and large ones copy few keys.
CPU_BLOCK = 32
GPU_BLOCK = 128
# Blocks are twice as large if the mean query lies more than this many blocks into its prompt.
LONG_PROMPT_BLOCKS = 4
# The most keys in one call of attention, unless a single block has more.
CPU_KEYS = 2**12
GPU_KEYS = 2**16

Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Takes query, key and value, each [blocks, heads, tokens, head width], and an additive mask.

It returns [blocks, queries, heads, head width].
"""


@dataclass(frozen=True, eq=False)
class Window:
    """A layer's sliding window or chunk, as the model itself defines it.

    Attributes:
        allows: transformers' mask function of (row, head, query position, key position).
        reach: How many positions back a query can see, if that is limited.
    """

    allows: Callable[..., Tensor]
    reach: int | None


@dataclass(frozen=True)
class Keys:
    """Which queries of a batch may see each key. All tensors are [keys].

    Key `k` is at position `depths[k]` of its prompt, and is seen by the queries in
    `range(firsts[k], stops[k])`.
    """

    firsts: Tensor
    stops: Tensor
    depths: Tensor


@dataclass(frozen=True)
class _Stack:
    """Blocks with the same number of keys, which share one call of attention.

    Attributes:
        blocks: [blocks], their indices among the batch's blocks.
        queries: [blocks, queries], indices into the batch's queries.
        keys: [blocks, keys], indices into the batch's keys.
        mask: [blocks, 1, queries, keys], additive.
    """

    blocks: Tensor
    queries: Tensor
    keys: Tensor
    mask: Tensor


class Blocks:
    """The attention of one batch. depths: [queries], each query's position in its prompt."""

    def __init__(self, keys: Keys, depths: Tensor) -> None:
        self._keys = keys
        self._depths = depths
        self._stacks: dict[object, list[_Stack]] = {}

    def attend(
        self, attention: Attention, window: Window | None, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Runs `attention` block by block. All tensors are [tokens, heads, head width]."""
        layer_kind = (window, query.device, query.dtype)
        if layer_kind not in self._stacks:
            self._stacks[layer_kind] = list(self._build_stacks(*layer_kind))
        stacks = self._stacks[layer_kind]
        n_blocks = sum(len(stack.blocks) for stack in stacks)
        block_size = stacks[0].queries.shape[1]
        outputs = query.new_empty(n_blocks, block_size, query.shape[1], value.shape[2])
        for stack in stacks:
            output = attention(
                _gather(query, stack.queries),
                _gather(key, stack.keys),
                _gather(value, stack.keys),
                stack.mask,
            )
            outputs.index_copy_(0, stack.blocks, output)
        return outputs.flatten(0, 1)[: len(query)]

    def _build_stacks(
        self, window: Window | None, device: torch.device, dtype: torch.dtype
    ) -> Iterator[_Stack]:
        queries = self._queries_by_block(device)
        key_order, key_counts = self._keys_by_block(queries, window)
        max_keys = CPU_KEYS if device.type == "cpu" else GPU_KEYS
        for count in key_counts.unique().tolist():
            same_count = (key_counts == count).nonzero()[:, 0]
            for blocks in same_count.split(max(1, max_keys // count)):
                keys = key_order[blocks, :count]
                yield self._stack(blocks, queries[blocks], keys, window, device, dtype)

    def _queries_by_block(self, device: torch.device) -> Tensor:
        """The queries' indices, [blocks, block size]. The last is repeated to fill its block."""
        count = len(self._depths)
        size = CPU_BLOCK if device.type == "cpu" else GPU_BLOCK
        if self._depths.float().mean() > LONG_PROMPT_BLOCKS * size:
            size *= 2
        size = min(size, count + count % 2)
        padded_count = count + -count % size
        return torch.arange(padded_count).clamp(max=count - 1).view(-1, size)

    def _keys_by_block(self, queries: Tensor, window: Window | None) -> tuple[Tensor, Tensor]:
        """Orders the keys for each block of `queries`, [blocks, block size], visible ones first.

        Returns the keys' indices, [blocks, keys + 1], and how many of them each block takes,
        [blocks]. That number is rounded up with keys that the block does not see.
        """
        keys = self._keys
        visible = (keys.firsts <= queries[:, -1:]) & (queries[:, :1] < keys.stops)
        if window and window.reach:
            visible &= keys.depths > self._depths[queries].amin(1, keepdim=True) - window.reach
        counts = visible.sum(1)
        half_block = queries.shape[1] // 2
        counts += -counts % half_block
        counts.clamp_(max=len(keys.depths))
        counts += counts % 2
        order = (~visible).argsort(dim=1, stable=True)
        # A block that takes all of an odd number of keys needs one more, as a filler.
        return pad(order, (0, 1)), counts

    def _stack(
        self,
        blocks: Tensor,
        queries: Tensor,
        keys: Tensor,
        window: Window | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> _Stack:
        """Moves some blocks' indices to the device, and builds their far larger mask there.

        blocks: [blocks]; queries: [blocks, queries]; keys: [blocks, keys].
        """
        stops = self._keys.stops[keys]
        stops[:, len(self._keys.depths) :] = 0  # So that no query sees the filler key.
        per_query = torch.stack([queries, self._depths[queries]])
        per_key = torch.stack([keys, self._keys.firsts[keys], stops, self._keys.depths[keys]])
        queries, query_depths = to_device(per_query, device)[..., None]  # [blocks, queries, 1]
        keys, firsts, stops, key_depths = to_device(per_key, device)[
            :, :, None
        ]  # [blocks, 1, keys]
        sees = (firsts <= queries) & (queries < stops)
        if window:
            zero = queries.new_zeros(1)  # The index of the row, and of the head.
            sees &= window.allows(zero, zero, query_depths, key_depths)
        mask = _additive_mask(sees, dtype)[:, None]
        return _Stack(to_device(blocks, device), queries[..., 0], keys[:, 0], mask)


def is_misread_length(tokens: int) -> bool:
    """Whether attention under a mask of this length can go wrong on CUDA, without an error.

    The memory-efficient kernel does so for a model with one key-value head, such as Gemma 2B
    (pytorch#191937).
    """
    return tokens % 32 == 1


def _gather(values: Tensor, indices: Tensor) -> Tensor:
    """values: [tokens, heads, width]; indices: [blocks, n] -> [blocks, heads, n, width]."""
    rows = values.index_select(0, indices.flatten())
    return rows.view(*indices.shape, *values.shape[1:]).transpose(1, 2)


def _additive_mask(sees: Tensor, dtype: torch.dtype) -> Tensor:
    # A boolean mask is silently misread by eager attention.
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)
