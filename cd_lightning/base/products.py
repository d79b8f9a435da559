"""Matrix products by the fastest kernel that torch has for them."""

import platform
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor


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


def product_dtype(values: Tensor) -> torch.dtype:
    """The dtype to multiply in. A CPU without 16-bit instructions is far faster in float32."""
    return torch.float32 if values.is_cpu and _lacks_instructions(values.dtype) else values.dtype


@cache
def _lacks_instructions(dtype: torch.dtype) -> bool:
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return is_supported is not None and has_onednn() and not is_supported()
