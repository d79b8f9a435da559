"""Matrix products by the fastest kernel that torch has for them."""

import platform
from contextlib import suppress
from functools import cache
from math import prod

import torch
from torch import Tensor

# A smaller product is bound by memory or by setup, and torch's own batched product is faster.
MIN_DIMENSION = 16
MIN_MULTIPLICATIONS = 2**22
STRIPES = 12  # A triangle of products is computed in this many stripes of columns.
NARROWEST_STRIPE = 96  # Narrower products are slow.
MANY_ROWS = 128  # With this many rows or more, MKL is up to a tenth faster on Intel's processors.


@cache
def has_onednn() -> bool:
    """Whether oneDNN's product works here. It is private to torch, so a tiny one is tried."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    with suppress(AttributeError, RuntimeError, TypeError):
        one = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        return bool(onednn_linear(one, 2 * one, one[0]) == 3)
    return False


def onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return product


def fastest_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `linear` in float32 by the faster of MKL and oneDNN, on a CPU that `has_onednn`."""
    if left.numel() and _has_no_gaps(right) and prefers_onednn(rows=prod(left.shape[:-1])):
        return onednn_linear(left, right, bias)
    return torch.nn.functional.linear(left, right, bias)


def prefers_onednn(rows: int) -> bool:
    """Whether oneDNN multiplies so many rows faster than MKL, to which torch sends float32.

    On Intel's processors it does so for few rows. On AMD's, it is up to twice as fast as MKL with
    AVX-512, and a tenth slower without. The choice rests on no timing, so that one machine always
    gives the same digits.
    """
    cpu = torch.cpu.get_capabilities()
    if "Intel" in str(cpu.get("cpu_name")):
        return rows < MANY_ROWS
    return bool(cpu.get("avx512_f"))


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """The inner products of all pairs of rows: [stack, m, k] and [stack, n, k] -> [stack, m, n]."""
    sizes = (*left.shape[1:], right.shape[1])
    is_large = min(sizes) >= MIN_DIMENSION and prod(sizes) >= MIN_MULTIPLICATIONS
    if not (is_large and left.is_cpu and left.dtype == torch.float32 and has_onednn()):
        return left @ right.mT
    products = [fastest_linear(*pair) for pair in zip(left, right, strict=True)]
    return products[0][None] if len(products) == 1 else torch.stack(products)


def add_gram(total: Tensor, vectors: Tensor) -> Tensor:
    """Adds the inner products of `vectors`, [n, k], to the lower triangle of `total`, [n, n].

    That is half the work of the whole square, and all that `cholesky` and `eigh` read.
    """
    stripe = max(NARROWEST_STRIPE, len(total) // STRIPES)
    for start in range(0, len(total), stripe):
        part = slice(start, start + stripe)
        total[start:, part] += inner_products(vectors[None, start:], vectors[None, part])[0]
    return total


def product_dtype(values: Tensor) -> torch.dtype:
    """The dtype to multiply in. A CPU without 16-bit instructions is far faster in float32."""
    return torch.float32 if values.is_cpu and _lacks_instructions(values.dtype) else values.dtype


def _has_no_gaps(matrix: Tensor) -> bool:
    """Whether a matrix fills its memory. oneDNN is a thousand times slower on any other weights."""
    return matrix.is_contiguous() or matrix.T.is_contiguous()


def _lacks_instructions(dtype: torch.dtype) -> bool:
    """Whether the CPU has no native instructions for a 16-bit dtype.

    The CPU is asked, since oneDNN also claims bfloat16 where it only emulates it.
    """
    name = {torch.bfloat16: "avx512_bf16", torch.float16: "avx512_fp16"}.get(dtype)
    return name is not None and has_onednn() and not torch.cpu.get_capabilities().get(name)
