"""Matrix products by the fastest kernel that torch has for them."""

import platform
from contextlib import suppress
from functools import cache
from math import prod

import torch
from torch import Tensor

# Below these sizes memory or setting up takes the time, and torch's own batched product is faster.
NARROWEST, FEWEST_TERMS = 16, 2**22
MANY_ROWS = 128  # From here on, MKL is up to a tenth ahead on Intel's processors.


@cache
def has_onednn() -> bool:
    """Whether oneDNN's product can be called. It is private to torch, so it is tried."""
    with suppress(AttributeError, RuntimeError, TypeError):
        one = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        return platform.machine() in ("x86_64", "AMD64") and bool(
            onednn_linear(one, 2 * one, one[0]) == 3
        )
    return False


def onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return product


def fastest_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` in float32, on a CPU that `has_onednn`.

    torch sends float32 to MKL. oneDNN is faster on few rows, and on AMD's processors it is level
    with AVX2, and over twice as fast at best with AVX-512.
    """
    rows = prod(left.shape[:-1])
    is_intel = "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
    if not left.numel() or (is_intel and rows >= MANY_ROWS):
        return torch.nn.functional.linear(left, right, bias)
    return onednn_linear(left, right, bias)


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Of each row with each row: [stack, m, k] and [stack, n, k] -> [stack, m, n]."""
    sizes = *left.shape[1:], right.shape[1]
    is_large = min(sizes) >= NARROWEST and prod(sizes) >= FEWEST_TERMS
    if not (is_large and left.is_cpu and left.dtype == torch.float32 and has_onednn()):
        return left @ right.mT
    found = [fastest_linear(*pair) for pair in zip(left, right, strict=True)]
    return found[0][None] if len(found) == 1 else torch.stack(found)


def product_dtype(values: Tensor) -> torch.dtype:
    """The dtype to multiply in. A CPU without 16-bit instructions is far faster in float32."""
    return torch.float32 if values.is_cpu and _lacks_instructions(values.dtype) else values.dtype


def _lacks_instructions(dtype: torch.dtype) -> bool:
    """The CPU is asked, since oneDNN also claims bfloat16 where it only emulates it."""
    name = {torch.bfloat16: "avx512_bf16", torch.float16: "avx512_fp16"}.get(dtype)
    return name is not None and has_onednn() and not torch.cpu.get_capabilities().get(name)
