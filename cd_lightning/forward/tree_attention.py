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
    """Switches the model to tree attention, and yields the keyword arguments for one pass.

    depths: [1, tokens]. A pass `is_windowed` if a prompt is longer than a window of the model.
    """
    name = _WINDOWED_NAME if is_windowed else _NAME
    transformers.AttentionInterface.register(name, _attention)
    transformers.AttentionMaskInterface.register(_WINDOWED_NAME, _window)
    config = text_config(llm.config)
    own_attention = config._attn_implementation
    arguments = {"position_ids": depths, "tree_call": _TreeCall(batch, own_attention, is_windowed)}
    if is_windowed:
        # Without a mask, transformers takes a fall in the positions for the start of a new prompt.
        arguments["attention_mask"] = torch.ones_like(depths)
    config._attn_implementation = name
    try:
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
