"""Which of torch's kernels multiplies fastest on this processor."""

import platform

import torch
from torch import Tensor

# torch sends float32 to MKL. The oneDNN that it ships too is level with that on large batches, and
# faster on the small ones that large models get.
HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
_WIDENED = {
    dtype
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    if HAS_ONEDNN and not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
}


def product_dtype(values: Tensor) -> torch.dtype:
    """A CPU without 16-bit instructions gives the same products far sooner in float32."""
    return torch.float32 if values.is_cpu and values.dtype in _WIDENED else values.dtype


def linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias, without a gradient."""
    if HAS_ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel():
        product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
        return product
    return torch.nn.functional.linear(left, right, bias)
