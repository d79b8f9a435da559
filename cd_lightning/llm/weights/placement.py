"""Where a model's weights go, and how they are quantized.

A device map says which modules go to which GPU, and which wait on the CPU or the disk. The weights
of a module that waits are *offloaded*: they are fetched for each forward pass.

bitsandbytes cannot offload a quantized layer, and transformers can only leave it unquantized. So
such a layer waits unquantized, and is quantized on its device each time that it is fetched. Its
states then do not depend on the device map.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DeviceMap
from cd_lightning.llm.architecture import has_experts, text_config

Places = dict[str, int | str]
"""A device, or "disk", by the name of a module."""
BYTES_PER_WEIGHT = {"int8": 1, "nf4": 0.5}
GPU_SHARE = 0.8  # The rest is for a batch, and for quantizing a layer that has been fetched.


@dataclass(frozen=True)
class Placement:
    """How weights are held: all on `device`, or by a `device_map` that may offload to `folder`."""

    device: torch.device
    dtype: str
    quantization: str | None = None
    device_map: DeviceMap | None = None
    folder: Path | None = None


def offloads(device_map: object) -> bool:
    """Whether a mapping offloads any weights. A name, such as auto, is not known to."""
    if not isinstance(device_map, dict):
        return False
    places = set(map(str, device_map.values()))
    return "disk" in places or ("cpu" in places and len(places) > 1)


def places_for_model(places: Places, skeleton: Any) -> Places:
    """A user's mapping of named modules, in the names of the model that will be loaded.

    A mapping may name the modules of the model without its head. The head then goes with the
    embeddings, whose weights it may share. One that leaves out any other weights is refused, since
    transformers would silently keep those on the CPU.
    """
    if not _left_out(places, skeleton):
        return places
    body = skeleton.base_model
    if left_out := _left_out(places, body):
        raise InputError(
            f"--data.device_map gives no device to {left_out[0]}. Name the modules of the model "
            f"without its head: {', '.join(name for name, _ in body.named_children())}."
        )
    names = {module: name for name, module in body.named_modules()}
    embeddings = f"{names[body.get_input_embeddings()]}."
    of_embeddings = max((name for name in places if embeddings.startswith(f"{name}.")), key=len)
    prefix = skeleton.base_model_prefix
    whole = {f"{prefix}.{name}": place for name, place in places.items()}
    for weight in _left_out(whole, skeleton, with_shared=True):
        whole[weight.partition(".")[0]] = places[of_embeddings]
    return whole


def _left_out(places: Places, model: Any, with_shared: bool = False) -> list[str]:
    """The names of the model's weights that have no place, or `with_shared` all their names."""
    prefixes = tuple(f"{name}." for name in places)
    weights = (name for name, _ in model.named_parameters(remove_duplicate=not with_shared))
    return [name for name in weights if not f"{name}.".startswith(prefixes)]


def computes_in_int8(llm: Any) -> bool:
    """int8 picks its outliers per batch, so that a prompt's result depends on its neighbours."""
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


def quantization_in_effect(
    asked: str | None, config: Any, skeleton: Callable[[], Any]
) -> tuple[str | None, list[Notice]]:
    """The quantization that is in effect, and notices where that is less than what was asked."""
    saved = saved_quantization(config)
    if asked and saved not in (None, asked):
        message = (
            f"The LLM was saved in {saved}, and runs so. "
            f"--data.quantization {asked} has no effect on it, and is not recorded."
        )
        return None, [Notice("quantization", message)]
    if asked is None or not has_experts(text_config(config)):
        return asked, []
    # bitsandbytes replaces linear layers, and most mixtures stack their experts in one tensor.
    model = skeleton()
    stacked = sum(each.numel() for each in model.parameters() if each.ndim == 3)
    if not stacked:
        return asked, []
    message = (
        f"--data.quantization {asked} leaves the LLM's experts as they are, and they hold "
        f"{stacked / model.num_parameters():.0%} of its weights. To save memory, pass "
        "--data.device_map auto."
    )
    return asked, [Notice("quantization", message)]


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


def filling_the_gpus(skeleton: Any, quantization: str, dtype: torch.dtype) -> Places:
    """A device map with as many quantized layers on the GPUs as fit, and the others offloaded."""
    import accelerate.utils  # Slow to import.

    room = {}
    for device, free in accelerate.utils.get_max_memory().items():
        # The layers are sized as quantized, but those on the CPU are not.
        share = BYTES_PER_WEIGHT[quantization] / dtype.itemsize if device == "cpu" else GPU_SHARE
        room[device] = int(share * free)
    small = torch.int8 if quantization == "int8" else accelerate.utils.CustomDtype.INT4
    places = accelerate.infer_auto_device_map(
        skeleton,
        max_memory=room,
        no_split_module_classes=list(skeleton._no_split_modules or ()),
        dtype=dtype,
        special_dtypes={f"{name}.weight": small for name in _to_quantize(skeleton)},
    )
    return dict(places)


def quantize_when_fetched(model: Any, config: Any) -> None:
    """Makes the layers that transformers has left unquantized compute as the quantized ones do.

    `config` is the model's `BitsAndBytesConfig`.
    """
    for layer in _to_quantize(model).values():
        # accelerate's own `forward` fetches the weights, and then calls `_old_forward`.
        name = "_old_forward" if hasattr(layer, "_old_forward") else "forward"
        setattr(layer, name, partial(_forward, layer, config))
        vars(layer)["computes_in_int8"] = config.load_in_8bit


def _to_quantize(model: Any) -> dict[str, nn.Module]:
    """By name, the unquantized layers that transformers would quantize if none were offloaded."""
    kept = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    return {
        name: module
        for name, module in model.named_modules()
        if (type(module) is nn.Linear or isinstance(module, Conv1D))
        and should_convert_module(name, kept)
    }


def _forward(layer: Any, config: Any, inputs: Tensor) -> Any:
    import bitsandbytes  # Slow to import.

    library: Any = bitsandbytes
    weight = layer.weight.T.contiguous() if isinstance(layer, Conv1D) else layer.weight
    if config.load_in_4bit:
        packed, state = library.functional.quantize_4bit(weight, quant_type="nf4")
        rounded = library.functional.dequantize_4bit(packed, state)
        return nn.functional.linear(inputs, rounded, layer.bias)
    state = library.MatmulLtState()
    state.threshold = config.llm_int8_threshold
    state.has_fp16_weights = False
    state.is_training = False
    state.CB, state.SCB, _ = library.functional.int8_vectorwise_quant(weight.half())
    return library.matmul(inputs, state.CB, bias=layer.bias, state=state)
