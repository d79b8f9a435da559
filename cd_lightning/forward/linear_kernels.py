"""Faster matrix products on a CPU, which are nearly all of a forward pass."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

FEWEST_WEIGHTS = 2**15  # Smaller products spend their time in setting up.


@cache
def has_onednn() -> bool:
    """Whether oneDNN's product can be called. Its operators are private to torch, so it is tried.

    torch sends float32 to MKL. oneDNN is level with that on large batches, and faster on the small
    ones that large models get.
    """
    with suppress(AttributeError, RuntimeError, TypeError):
        one = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        return platform.machine() in ("x86_64", "AMD64") and bool(
            onednn_linear(one, 2 * one, one[0]) == 3
        )
    return False


def product_dtype(values: Tensor) -> torch.dtype:
    """The dtype to multiply in. A CPU without 16-bit instructions is far faster in float32."""
    return torch.float32 if values.is_cpu and _lacks_instructions(values.dtype) else values.dtype


def speedable(llm: nn.Module) -> list[nn.Module]:
    """Plain linear layers on a CPU. Subclasses, quantized and offloaded ones are left alone.

    So is GPT-2's Conv1D, since transposing its weights costs more than is gained.
    """
    return [
        module
        for module in llm.modules()
        if type(module) is nn.Linear
        and "forward" not in vars(module)
        and type(module.weight) is nn.Parameter
        and module.weight.device.type == "cpu"
        and module.weight.numel() >= FEWEST_WEIGHTS
        and has_onednn()
        and product_dtype(module.weight) == torch.float32
    ]


@contextmanager
def fast_products(layers: list[nn.Module]) -> Iterator[None]:
    """Sends these layers through oneDNN. Hooks still run, and the model is left as it was found."""
    try:
        for layer in layers:
            layer.forward = partial(_forward, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _forward(layer: Any, input: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.float()
    product = onednn_linear if input.numel() else nn.functional.linear
    return product(input.float(), layer.weight.float(), bias).to(input.dtype)


def onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return product


@cache
def _lacks_instructions(dtype: torch.dtype) -> bool:
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return is_supported is not None and has_onednn() and not is_supported()
