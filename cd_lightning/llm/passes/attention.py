"""Attention along a prefix tree, plugged into transformers' attention and mask interfaces.

The model's own attention function does the arithmetic, so soft caps, sinks and scales stay its
own, and its own mask function says what a sliding window hides. This only chooses the keys.

Queries go in blocks, each with only the keys that it may see. Blocks with about the same number of
keys are stacked into one call of attention. So there are few calls and few distinct shapes, which a
GPU needs. Every block has an even number of queries and of keys: see `is_misread_length`.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad

from cd_lightning.base.devices import to_device
from cd_lightning.base.products import product_dtype
from cd_lightning.llm.architecture import text_config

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


_NAME = "cd_lightning_tree"
_WINDOWED_NAME = "cd_lightning_tree_with_windows"
# Arguments of attention that `_grouped_attention` would ignore.
_EXTRA_ARGUMENTS = ("softcap", "position_bias", "s_aux")


class AttendingBatch(Protocol):
    """A batch of tokens, which attend to each other and to some that were computed earlier."""

    blocks: Blocks

    def with_earlier(self, name: Hashable, values: Tensor) -> Tensor:
        """Prepends the earlier tokens' keys or values. All are [tokens, heads, head width].

        `name` identifies the call of attention, and whether these are its keys or its values.
        """


@dataclass(frozen=True)
class _TreeCall:
    """The state of one forward pass, which transformers hands on to every call of attention.

    Attributes:
        own_attention: The name of the model's own implementation, such as "sdpa".
        calls_by_module: How often each module has attended, since some do so more than once.
    """

    batch: AttendingBatch
    own_attention: str
    is_windowed: bool
    calls_by_module: Counter[nn.Module] = field(default_factory=Counter)


@contextmanager
def tree_attention(
    llm: Any, batch: AttendingBatch, depths: Tensor, is_windowed: bool
) -> Iterator[dict[str, Any]]:
    """Switches the model to tree attention, and yields the keyword arguments for its passes.

    depths: [1, tokens]. A pass `is_windowed` if a prompt is longer than a window of the model.
    """
    name = _WINDOWED_NAME if is_windowed else _NAME
    transformers.AttentionInterface.register(name, _attention)
    transformers.AttentionMaskInterface.register(_WINDOWED_NAME, _window)
    config = text_config(llm.config)
    own_attention = config._attn_implementation
    call = _TreeCall(batch, own_attention, is_windowed)
    arguments = {"position_ids": depths, "tree_call": call}
    if is_windowed:
        # Without a mask, transformers takes a fall in the positions for the start of a new prompt.
        arguments["attention_mask"] = torch.ones_like(depths)
    config._attn_implementation = name
    try:
        with llm.register_forward_pre_hook(lambda *_: call.calls_by_module.clear()):
            yield arguments
    finally:
        config._attn_implementation = own_attention


def _window(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Window:
    """Replaces transformers' mask builder, so that each layer gets a `Window` as its mask."""
    return Window(mask_function, local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    tree_call: _TreeCall,
    **options: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [1, heads, tokens, head width] -> [1, tokens, heads, head width]."""
    window = attention_mask if isinstance(attention_mask, Window) else None
    if tree_call.is_windowed and window is None:
        raise NotImplementedError("The model makes its own masks, so its windows are unknown.")
    tree_call.calls_by_module[module] += 1
    call = (module, tree_call.calls_by_module[module])
    batch = tree_call.batch
    dtype = query.dtype
    attention = _models_attention(module, tree_call.own_attention, options)
    has_extras = any(options.get(name) is not None for name in _EXTRA_ARGUMENTS)
    if tree_call.own_attention == "sdpa" and query.is_cpu and not has_extras:
        attention = partial(_grouped_attention, scale=options.get("scaling"))
        query, key, value = (each.to(product_dtype(each)) for each in (query, key, value))
    # Each becomes [tokens, heads, head width]. Unpacking fails unless there is exactly one row.
    (query,) = query.transpose(1, 2)
    (key,) = key.transpose(1, 2)
    (value,) = value.transpose(1, 2)
    key = batch.with_earlier((call, "key"), key)
    value = batch.with_earlier((call, "value"), value)
    output = batch.blocks.attend(attention, window, query, key, value)
    return output[None].to(dtype), None


def _models_attention(module: nn.Module, name: str, options: dict[str, Any]) -> Attention:
    if name == "eager":
        function = sys.modules[type(module).__module__].eager_attention_forward
    else:
        function = transformers.AttentionInterface()[name]
    return lambda *tensors: function(module, *tensors, **options)[0]


def _grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """Grouped-query attention, with the shapes of `Attention`.

    transformers' own gives the same, but under a mask it first copies the keys for each query head.
    """
    return nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=True
    ).transpose(1, 2)
