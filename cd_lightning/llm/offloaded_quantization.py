"""Quantizes a model's offloaded layers too, so that its states do not depend on the device map.

bitsandbytes cannot offload a quantized layer, and transformers can only leave it unquantized. So
such a layer waits unquantized, and is quantized on its device each time that it is fetched.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from cd_lightning.llm.device_maps import Places

BYTES_PER_WEIGHT = {"int8": 1, "nf4": 0.5}
GPU_SHARE = 0.8  # The rest is for a batch, and for quantizing a layer that has been fetched.


def is_refusal_to_offload(error: ValueError) -> bool:
    """Whether transformers has found that the quantized model does not fit on the GPUs."""
    return "llm_int8_enable_fp32_cpu_offload" in str(error)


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
