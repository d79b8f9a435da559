"""Loads a model's weights onto its devices, and quantizes them if that is asked for."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from cd_lightning.base.devices import release_memory
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DeviceMap, RecordedSettings
from cd_lightning.llm import device_maps, offloaded_quantization
from cd_lightning.llm.quantization import keep_4bit_products_in_dtype, saved_quantization
from cd_lightning.llm.source import Source


@dataclass(frozen=True)
class Placement:
    """Where the weights go: all to `device`, or by a `device_map` that may offload to `folder`."""

    device: torch.device
    device_map: DeviceMap | None = None
    folder: Path | None = None


def load_placed(
    source: Source,
    settings: RecordedSettings,
    placement: Placement,
    model_class: Any,
    config: Any,
    skeleton: Callable[[], Any],
    **options: Any,
) -> tuple[Any, dict[str, Any]]:
    """The model on its devices, and transformers' report on the loading of its weights.

    `skeleton` gives the same model without weights.
    """
    dtype = getattr(torch, settings.dtype)
    quantization = settings.quantization

    def load(device_map: object, offloads_quantized: bool = False) -> Any:
        if quantization is not None:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_8bit=quantization == "int8",
                load_in_4bit=quantization == "nf4",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
                llm_int8_enable_fp32_cpu_offload=offloads_quantized,
            )
        return model_class.from_pretrained(
            source.folder,
            config=copy.deepcopy(config),
            dtype=dtype,
            device_map=device_map,
            offload_folder=placement.folder,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )

    device_map = placement.device_map or {"": str(placement.device)}
    if isinstance(device_map, dict) and "" not in device_map:
        device_map = device_maps.for_model(device_map, skeleton())
    try:
        model, report = load(device_map)
    except ValueError as error:
        if not offloaded_quantization.is_refusal_to_offload(error):
            raise
        if quantization is None or source.adapter or saved_quantization(config):
            raise InputError(
                f"--data.device_map offloads a part of {source.name} to the CPU or the disk. That "
                "is not possible for a model that was saved quantized, or that is quantized "
                "beneath an adapter. Use more GPUs, or the model without quantization."
            ) from error
        if isinstance(device_map, str):
            device_map = offloaded_quantization.filling_the_gpus(skeleton(), quantization, dtype)
        model, report = load(device_map, offloads_quantized=True)
        offloaded_quantization.quantize_when_fetched(model, options["quantization_config"])
    places = getattr(model, "hf_device_map", None)
    if source.adapter and device_maps.offloads(places):
        # The adapter needs the weights at hand. `Adapter.apply_to` then follows the map.
        del model
        release_memory()
        model, report = load({"": "cpu"})
        model.hf_device_map = places
    keep_4bit_products_in_dtype(model)
    return model, report
