"""What --data.quantization does to a model, which is not always what it says."""

from collections.abc import Callable
from typing import Any

from cd_lightning.config.errors import Notice
from cd_lightning.llm.architecture import has_experts, text_config


def in_effect(asked: str | None, config: Any) -> str | None:
    """The flag, or None if the model was saved in another quantization, which it then keeps."""
    return asked if _saved(config) in (None, asked) else None


def notices(asked: str | None, config: Any, skeleton: Callable[[], Any]) -> list[Notice]:
    if in_effect(asked, config) != asked:
        message = (
            f"The LLM was saved in {_saved(config)}, and runs so. --data.quantization {asked} has "
            "no effect on it, and is not recorded."
        )
        return [Notice("quantization", message)]
    if asked is None or not has_experts(text_config(config)):
        return []
    # bitsandbytes replaces linear layers, and most mixtures stack their experts in one tensor.
    model = skeleton()
    if not (stacked := sum(each.numel() for each in model.parameters() if each.ndim == 3)):
        return []
    message = (
        f"--data.quantization {asked} leaves the LLM's experts as they are, and they hold "
        f"{stacked / model.num_parameters():.0%} of its weights. To save memory, pass "
        "--data.device_map auto."
    )
    return [Notice("quantization", message)]


def _saved(config: Any) -> str | None:
    parts = (getattr(part, "quantization_config", None) for part in (config, text_config(config)))
    if (saved := next(filter(None, parts), None)) is None:
        return None
    if saved.get("load_in_8bit"):
        return "int8"
    is_4bit = saved.get("load_in_4bit")
    return str(saved.get("bnb_4bit_quant_type", "fp4") if is_4bit else saved.get("quant_method"))
