"""Faster matrix products on a CPU, which are nearly all of a forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cd_lightning.base.products import fastest_linear, has_onednn, product_dtype

MIN_WEIGHTS = 2**15  # Smaller products spend their time in setting up.


def layers_to_speed_up(llm: nn.Module) -> list[nn.Module]:
    """The linear layers that can use the faster kernel: ordinary `nn.Linear` layers on a CPU.

    Subclasses, quantized layers and offloaded layers are left alone. So is GPT-2's Conv1D, since
    transposing its weights costs more than is gained.
    """
    return [
        module
        for module in llm.modules()
        if type(module) is nn.Linear
        and "forward" not in vars(module)
        and type(module.weight) is nn.Parameter
        and module.weight.device.type == "cpu"
        and module.weight.numel() >= MIN_WEIGHTS
        and has_onednn()
        and product_dtype(module.weight) == torch.float32
    ]


@contextmanager
def fast_products(layers: list[nn.Module]) -> Iterator[None]:
    """Gives these layers the faster kernel. Hooks still run, and the model is left as it was."""
    try:
        for layer in layers:
            layer.forward = partial(_forward, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _forward(layer: Any, input: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.float()
    return fastest_linear(input.float(), layer.weight.float(), bias).to(input.dtype)
