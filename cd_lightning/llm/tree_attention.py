"""Attention along a prefix tree, plugged into transformers' attention interface.

The model's own attention function does the arithmetic, so soft caps, sinks and scales stay its
own. This only chooses the keys that each block of queries is shown.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from cd_lightning.base.devices import sent
from cd_lightning.base.matmul import product_dtype
from cd_lightning.llm.architecture import text_config
from cd_lightning.llm.tree import PrefixTree, sees

_NAME = "cd_lightning_tree"
_EXTRAS = ("softcap", "position_bias", "s_aux")
# Queries per call. Small blocks waste few products on masked keys; a GPU prefers few launches.
CPU_BLOCK = 64
GPU_BLOCK = 1024


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: Tensor
    mask: Tensor


class TreeBatch:
    """The nodes `start` to `stop` of a tree, which go through the LLM as one row.

    `nodes` are the ancestors inherited from the batch before, and then the batch's own.
    """

    def __init__(
        self,
        tree: PrefixTree,
        start: int,
        stop: int,
        before: "TreeBatch | None",
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._device, self._dtype = device, dtype
        own = torch.arange(start, stop)
        self.nodes: Tensor = own if before is None else torch.cat([before._open_nodes, own])
        still_open = (tree.ends[self.nodes] > stop).nonzero()[:, 0]
        self._open_nodes: Tensor = self.nodes[still_open]
        self._open = sent(still_open, device)
        self._inherited: dict[Hashable, Tensor] = {} if before is None else before._bequeathed
        self._bequeathed: dict[Hashable, Tensor] = {}
        self._calls = 0
        size = CPU_BLOCK if device.type == "cpu" else GPU_BLOCK
        self._blocks = [self._block(tree, queries, start) for queries in own.split(size)]

    def _block(self, tree: PrefixTree, queries: Tensor, start: int) -> _Block:
        first, last = int(queries[0]), int(queries[-1])
        keys = ((self.nodes <= last) & (tree.ends[self.nodes] > first)).nonzero()[:, 0]
        # Only the numbers of the nodes travel, and the mask is made where it is used.
        parts = torch.stack([keys, self.nodes[keys], tree.ends[self.nodes[keys]]])
        keys, nodes, ends = sent(parts, self._device)
        seen = sees(torch.arange(first, last + 1, device=self._device), nodes, ends)
        # A boolean mask is silently misread by eager attention.
        mask = torch.zeros_like(seen, dtype=self._dtype)
        mask.masked_fill_(~seen, torch.finfo(self._dtype).min)
        return _Block(slice(first - start, last + 1 - start), keys, mask[None, None])

    def with_ancestors(self, name: Hashable, values: Tensor) -> Tensor:
        """[..., own nodes, width] -> [..., nodes, width]. Keeps what the next batch will need."""
        if len(self.nodes) > values.shape[-2]:
            values = torch.cat([self._inherited.pop(name), values], dim=-2)
        self._bequeathed[name] = values.index_select(-2, self._open.to(values.device))
        return values

    def attend(
        self, attention: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """query, key, value: [1, heads, own nodes, head width] -> [1, own nodes, heads, same]."""
        self._calls += 1
        key = self.with_ancestors(("key", self._calls), key)
        value = self.with_ancestors(("value", self._calls), value)
        outputs = [
            attention(
                query[:, :, block.queries],
                key.index_select(2, block.keys.to(key.device)),
                value.index_select(2, block.keys.to(key.device)),
                block.mask.to(key.device),
            )
            for block in self._blocks
        ]
        return torch.cat(outputs, dim=1)


@contextmanager
def tree_attention(llm: Any, batch: TreeBatch) -> Iterator[dict[str, Any]]:
    """Gives the arguments that make one forward pass attend along the tree."""
    transformers.AttentionInterface.register(_NAME, _attention)
    config = text_config(llm.config)
    own = config._attn_implementation
    config._attn_implementation = _NAME
    try:
        yield {"tree_batch": batch, "own_attention": own}
    finally:
        config._attn_implementation = own


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_batch: TreeBatch,
    own_attention: str,
    **options: Any,
) -> tuple[Tensor, None]:
    if (
        own_attention == "sdpa"
        and query.is_cpu
        and not any(options.get(n) is not None for n in _EXTRAS)
    ):
        wide = (each.to(product_dtype(each)) for each in (query, key, value))
        attend = partial(_grouped_attention, scale=options.get("scaling"))
        return tree_batch.attend(attend, *wide).to(query.dtype), None
    if own_attention == "eager":
        function = sys.modules[type(module).__module__].eager_attention_forward
    else:
        function = transformers.AttentionInterface()[own_attention]

    def attention(*tensors: Tensor) -> Any:
        return function(module, *tensors, **options)[0]

    return tree_batch.attend(attention, query, key, value), None


def _grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """As transformers' own, which under a mask would first copy the keys for each query head."""
    return nn.functional.scaled_dot_product_attention(
        query, key, value, mask.to(query.dtype), scale=scale, enable_gqa=True
    ).transpose(1, 2)
