"""Attention along a prefix tree, plugged into transformers' attention and mask interfaces.

The model's own attention function does the arithmetic, so soft caps, sinks and scales stay its
own, and its own mask function says what a sliding window hides. This only chooses the keys.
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

from cd_lightning.base.products import product_dtype
from cd_lightning.forward.blocks import Attention, Blocks, Window
from cd_lightning.llm.architecture import text_config

_NAME, _WINDOWED = "cd_lightning_tree", "cd_lightning_tree_with_windows"
_EXTRAS = ("softcap", "position_bias", "s_aux")


class Attending(Protocol):
    """A batch of tokens, which attend to each other and to some that were computed earlier."""

    blocks: Blocks

    def with_earlier(self, name: Hashable, values: Tensor) -> Tensor:
        """One call's keys or values, [tokens, heads, head width], after those earlier ones."""


@dataclass(frozen=True)
class _Call:
    """One forward pass. `turns` counts each module's calls, since some attend more than once."""

    batch: Attending
    own_attention: str
    is_windowed: bool
    turns: Counter[nn.Module] = field(default_factory=Counter)


@contextmanager
def tree_attention(
    llm: Any, batch: Attending, depths: Tensor, is_windowed: bool
) -> Iterator[dict[str, Any]]:
    """Gives the arguments that make one forward pass attend along the tree.

    depths: [1, tokens]. A pass `is_windowed` if a prompt is longer than a window of the model.
    """
    name, config = _WINDOWED if is_windowed else _NAME, text_config(llm.config)
    transformers.AttentionInterface.register(name, _attention)
    transformers.AttentionMaskInterface.register(_WINDOWED, _window)
    own, config._attn_implementation = config._attn_implementation, name
    # Without a mask, transformers takes a fall in the positions for the start of a new prompt.
    mask = {"attention_mask": torch.ones_like(depths)} if is_windowed else {}
    try:
        yield {"position_ids": depths, "tree_call": _Call(batch, own, is_windowed), **mask}
    finally:
        config._attn_implementation = own


def _window(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Window:
    """Stands in for a mask, which the model hands to each layer of its kind."""
    return Window(mask_function, local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    tree_call: _Call,
    **options: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [1, heads, tokens, head width] -> [1, tokens, heads, head width]."""
    window = attention_mask if isinstance(attention_mask, Window) else None
    if tree_call.is_windowed and window is None:
        raise NotImplementedError("The model makes its own masks, so its windows are unknown.")
    tree_call.turns[module] += 1
    batch, turn, dtype = tree_call.batch, (module, tree_call.turns[module]), query.dtype
    attention = _own_function(module, tree_call.own_attention, options)
    has_extras = any(options.get(name) is not None for name in _EXTRAS)
    if tree_call.own_attention == "sdpa" and query.is_cpu and not has_extras:
        attention = partial(_grouped_attention, scale=options.get("scaling"))
        query, key, value = (each.to(product_dtype(each)) for each in (query, key, value))
    (query,), (key,), (value,) = (each.transpose(1, 2) for each in (query, key, value))
    key, value = batch.with_earlier((turn, "key"), key), batch.with_earlier((turn, "value"), value)
    return batch.blocks.attend(attention, window, query, key, value)[None].to(dtype), None


def _own_function(module: nn.Module, name: str, options: dict[str, Any]) -> Attention:
    if name == "eager":
        function = sys.modules[type(module).__module__].eager_attention_forward
    else:
        function = transformers.AttentionInterface()[name]
    return lambda *tensors: function(module, *tensors, **options)[0]


def _grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """As transformers' own, which under a mask would first copy the keys for each query head."""
    return nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=True
    ).transpose(1, 2)
