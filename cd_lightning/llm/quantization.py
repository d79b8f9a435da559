"""What --data.quantization really does to a model, and notices where that is less than asked."""

from collections.abc import Callable
from typing import Any

from cd_lightning.config.errors import Notice
from cd_lightning.llm.architecture import has_experts, text_config


def in_effect(asked: str | None, config: Any) -> str | None:
    """The quantization that was asked for, or None if the model was saved in another one."""
    return asked if saved_quantization(config) in (None, asked) else None


def computes_in_int8(llm: Any) -> bool:
    return any(
        type(each).__name__ == "Linear8bitLt" or vars(each).get("computes_in_int8")
        for each in llm.modules()
    )


def keep_4bit_products_in_dtype(model: Any) -> None:
    """Makes a model's 4-bit layers multiply in its dtype, on every CPU.

    Where a CPU has bfloat16, bitsandbytes would take a kernel that rounds to it whatever the dtype,
    and that fails unless a layer's width is a multiple of 64.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def notices(asked: str | None, config: Any, skeleton: Callable[[], Any]) -> list[Notice]:
    """Warns where the flag has no effect, or leaves a mixture's experts unquantized."""
    if in_effect(asked, config) != asked:
        message = (
            f"The LLM was saved in {saved_quantization(config)}, and runs so. "
            f"--data.quantization {asked} has no effect on it, and is not recorded."
        )
        return [Notice("quantization", message)]
    if asked is None or not has_experts(text_config(config)):
        return []
    # bitsandbytes replaces linear layers, and most mixtures stack their experts in one tensor.
    model = skeleton()
    stacked = sum(each.numel() for each in model.parameters() if each.ndim == 3)
    if not stacked:
        return []
    message = (
        f"--data.quantization {asked} leaves the LLM's experts as they are, and they hold "
        f"{stacked / model.num_parameters():.0%} of its weights. To save memory, pass "
        "--data.device_map auto."
    )
    return [Notice("quantization", message)]


def saved_quantization(config: Any) -> str | None:
    """The name of the quantization that the model was saved in, if any."""
    saved = getattr(config, "quantization_config", None)
    if not saved:
        saved = getattr(text_config(config), "quantization_config", None)
    if not saved:
        return None
    if saved.get("load_in_8bit"):
        return "int8"
    if saved.get("load_in_4bit"):
        return str(saved.get("bnb_4bit_quant_type", "fp4"))
    return str(saved.get("quant_method"))
