"""Attention along a prefix tree, plugged into transformers' attention interface.

The model's own attention function does the arithmetic, so soft caps, sinks and scales stay its
own. This only chooses the keys that each block of queries is shown.
"""

import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor, nn

from cd_lightning.base.devices import to_device
from cd_lightning.forward.linear_kernels import product_dtype
from cd_lightning.forward.tree import PrefixTree, is_ancestor
from cd_lightning.llm.architecture import text_config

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

    `nodes` are the ancestors inherited from the batch before, and then the batch's own. At the
    `pooled` sites, reads may reach back to those ancestors.
    """

    def __init__(
        self,
        tree: PrefixTree,
        start: int,
        stop: int,
        before: "TreeBatch | None",
        device: torch.device,
        dtype: torch.dtype,
        pooled: Collection[str] = (),
    ) -> None:
        self._device, self._dtype, self._pooled, self._start = device, dtype, pooled, start
        own = torch.arange(start, stop)
        self.nodes: Tensor = own if before is None else torch.cat([before._open_nodes, own])
        self._ends = tree.ends[self.nodes]
        still_open = (self._ends > stop).nonzero()[:, 0]
        self._open_nodes: Tensor = self.nodes[still_open]
        self._open = to_device(still_open, device)
        self._inherited: dict[Hashable, Tensor] = {} if before is None else before._for_next_batch
        self._for_next_batch: dict[Hashable, Tensor] = {}
        self._calls = 0
        self._blocks = [
            self._block(tree, queries, start) for queries in own.split(block_size(device))
        ]

    def _block(self, tree: PrefixTree, queries: Tensor, start: int) -> _Block:
        first, last = int(queries[0]), int(queries[-1])
        keys = ((self.nodes <= last) & (tree.ends[self.nodes] > first)).nonzero()[:, 0]
        # Only the numbers of the nodes travel, and the mask is made where it is used.
        parts = torch.stack([keys, self.nodes[keys], tree.ends[self.nodes[keys]]])
        keys, nodes, ends = to_device(parts, self._device)
        seen = is_ancestor(torch.arange(first, last + 1, device=self._device), nodes, ends)
        return _Block(
            slice(first - start, last + 1 - start), keys, additive_mask(seen, self._dtype)
        )

    def places(self, last_node: int, site: str, positions: Sequence[int]) -> Sequence[int]:
        """Where some positions of the prompt that ends in `last_node` lie in `readable`."""
        if site not in self._pooled:
            return [last_node - self._start]
        path = ((self.nodes <= last_node) & (last_node < self._ends)).nonzero()[:, 0].tolist()
        return [path[at] for at in positions]

    def readable(self, site: str, layer: int, values: Tensor) -> Tensor:
        """The values of the batch's own nodes, at a pooled site after its ancestors'."""
        return self.with_ancestors((site, layer), values) if site in self._pooled else values

    def with_ancestors(self, name: Hashable, values: Tensor) -> Tensor:
        """[..., own nodes, width] -> [..., nodes, width]. Keeps what the next batch will need."""
        if len(self.nodes) > values.shape[-2]:
            values = torch.cat([self._inherited.pop(name), values], dim=-2)
        self._for_next_batch[name] = values.index_select(-2, self._open.to(values.device))
        return values

    def attend(
        self,
        attention: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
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


class Attending(Protocol):
    """Chooses the keys that a batch's queries see."""

    def attend(
        self,
        attention: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor: ...


def block_size(device: torch.device) -> int:
    return CPU_BLOCK if device.type == "cpu" else GPU_BLOCK


def additive_mask(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """[queries, keys] -> [1, 1, those]. A boolean mask is silently misread by eager attention."""
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)[
        None, None
    ]


@contextmanager
def tree_attention(llm: Any, batch: Attending) -> Iterator[dict[str, Any]]:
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
    tree_batch: Attending,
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
        return tree_batch.attend(attend, module, *wide).to(query.dtype), None
    if own_attention == "eager":
        function = sys.modules[type(module).__module__].eager_attention_forward
    else:
        function = transformers.AttentionInterface()[own_attention]

    def attention(*tensors: Tensor) -> Any:
        return function(module, *tensors, **options)[0]

    return tree_batch.attend(attention, module, query, key, value), None


def _grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """As transformers' own, which under a mask would first copy the keys for each query head."""
    return nn.functional.scaled_dot_product_attention(
        query, key, value, mask.to(query.dtype), scale=scale, enable_gqa=True
    ).transpose(1, 2)
