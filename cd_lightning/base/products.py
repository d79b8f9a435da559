"""Matrix products by the fastest kernel that torch has for them."""

import platform
from contextlib import suppress
from functools import cache
from math import prod

import torch
from torch import Tensor

# Below these sizes memory or setting up takes the time, and torch's own batched product is faster.
NARROWEST, FEWEST_TERMS = 16, 2**22


@cache
def has_onednn() -> bool:
    """Whether oneDNN's product can be called. Its operators are private to torch, so it is tried.

    torch sends float32 to MKL. oneDNN is level with that on AVX2, faster on small batches, and
    about three times as fast on AMD's processors with AVX-512.
    """
    with suppress(AttributeError, RuntimeError, TypeError):
        one = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        return platform.machine() in ("x86_64", "AMD64") and bool(
            onednn_linear(one, 2 * one, one[0]) == 3
        )
    return False


def onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return product


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Of each row with each row: [stack, m, k] and [stack, n, k] -> [stack, m, n]."""
    sizes = *left.shape[1:], right.shape[1]
    is_large = min(sizes) >= NARROWEST and prod(sizes) >= FEWEST_TERMS
    if not (is_large and left.is_cpu and left.dtype == torch.float32 and has_onednn()):
        return left @ right.mT
    found = [onednn_linear(*pair) for pair in zip(left, right, strict=True)]
    return found[0][None] if len(found) == 1 else torch.stack(found)


def product_dtype(values: Tensor) -> torch.dtype:
    """The dtype to multiply in. A CPU without 16-bit instructions is far faster in float32."""
    return torch.float32 if values.is_cpu and _lacks_instructions(values.dtype) else values.dtype


@cache
def _lacks_instructions(dtype: torch.dtype) -> bool:
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return is_supported is not None and has_onednn() and not is_supported()
