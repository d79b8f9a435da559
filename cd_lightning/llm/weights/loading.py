"""Loads an LLM's configuration, tokenizer and weights, and refuses what does not load as saved."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.quantizers.auto import AutoHfQuantizer

from cd_lightning.base.devices import is_out_of_memory, release_memory
from cd_lightning.config.errors import InputError, described
from cd_lightning.config.settings import DeviceMap
from cd_lightning.llm.architecture import is_encoder_decoder_model, text_config, text_tower
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.weights.placement import (
    Placement,
    filling_the_gpus,
    keep_4bit_products_in_dtype,
    offloads,
    places_for_model,
    quantize_when_fetched,
    saved_quantization,
)
from cd_lightning.llm.weights.source import Source, needs_untrusted_code, own_class

_MODEL_ADVICE = "Check that --data.llm is a whole model, of a type that transformers knows"
# Renames a multimodal checkpoint's weights, so that they load into the text tower alone.
_TEXT_TOWER_KEYS = {r"^(model\.)?language_model\.(model\.)?": ""}
MEMORY_ADVICE = (
    "Spread the LLM with --data.device_map auto, or shrink it with --data.dtype bfloat16 or "
    "--data.quantization nf4"
)
# Buffers that old checkpoints hold, and that a model computes for itself.
_DERIVED = (
    *("inv_freq", "position_ids", "token_type_ids", "cos_cached", "sin_cached"),
    *(".masked_bias", "attn.bias", "attention.bias", "causal_mask", "_float_tensor"),
    "_extra_state",
)
# Config entries that count layers for multi-token prediction. Such layers are saved after the
# model's own, and are not loaded.
_SPARE_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def resolve_dtype(dtype: str, device: torch.device, config: Any) -> str:
    """For `auto`, float32 on a CPU, and on a GPU the dtype that the checkpoint was saved in.

    A model that was trained in float16 or float32 can be far off in bfloat16.
    """
    if dtype != "auto":
        return dtype
    saved = getattr(config, "dtype", None) or getattr(text_config(config), "dtype", None)
    name = str(saved).removeprefix("torch.")
    if device.type == "cpu" or name not in ("float16", "bfloat16"):
        return "float32"
    old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "float16" if old_gpu else name


def load_config(source: Source) -> Any:
    with _reading(source, "configuration"):
        config = transformers.AutoConfig.from_pretrained(source.address, **source.options)
        text = text_config(config)
        _check_quantization(source.name, config)
    if not all(hasattr(text, name) for name in ("num_hidden_layers", "vocab_size")):
        raise InputError(f"{source.name} has no layers that read text. Choose another --data.llm.")
    return config


def load_generation_config(source: Source) -> Any:
    """The model's generation_config.json, or None if it has none."""
    options = {name: each for name, each in source.options.items() if name != "trust_remote_code"}
    with _reading(source, "generation settings"), suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(source.address, **options)
    return None


def load_tokenizer(source: Source) -> Any:
    with _reading(source, "tokenizer"):
        address = source.address
        options = source.options
        if source.adapter and (source.adapter.folder / "tokenizer_config.json").is_file():
            address = str(source.adapter.folder)
            options = options | {"revision": None}
        tokenizer = transformers.AutoTokenizer.from_pretrained(address, **options)
    # Without its files, transformers makes up an empty tokenizer that maps all text to one token.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise InputError(
            f"{source.name} has no tokenizer. Save it beside the weights, with "
            "tokenizer.save_pretrained."
        )
    return tokenizer


def own_code(source: Source, config: Any) -> list[Path]:
    """The model's own Python files (remote code). Empty if transformers' code runs instead."""
    with _reading(source, "code"):
        files: set[Path] = set()
        for each in (own_class(source), type(config)):
            if "transformers_modules" in f"{each}":
                file = inspect.getfile(each)
                files.update(map(Path, [file, *get_relative_import_files(file)]))
    # Of two with one name, the folder decides. A set's own order would differ between processes.
    return sorted(files, key=lambda path: (path.name, path))


def load_skeleton(source: Source, config: Any) -> Any:
    """The text tower without weights, in which names can be looked up at once."""
    with _reading(source, "architecture"):
        return text_tower(_skeleton_of(_model_class(source, config), config), config)


def _skeleton_of(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return _untrained(model_class, config)


def random_llm(source: Source, config: Any, placement: Placement, seed: int) -> Any:
    """The text tower with untrained weights. They are drawn on the CPU, the same for any device."""
    with _reading(source, "architecture"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = _untrained(_model_class(source, config), config, getattr(torch, placement.dtype))
        llm = text_tower(model, config)
        return llm.to(placement.device).eval().requires_grad_(False)


def _untrained(model_class: Any, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    config = copy.deepcopy(config)
    if issubclass(model_class, transformers.PreTrainedModel):
        return model_class._from_config(config, dtype=dtype)
    return model_class.from_config(config, dtype=dtype, trust_remote_code=False)


def load_llm(source: Source, placement: Placement, with_head: bool = False) -> LoadedLlm:
    """Loads the frozen text tower, or `with_head` the whole language model.

    Without `with_head`, heads, other towers and a seq2seq's decoder are dropped or never read.
    """
    config = load_config(source)

    def load(
        model_class: Any, config: Any = config, **more: Any
    ) -> tuple[Any, Any, dict[str, Any]]:
        model, report = _load_placed(source, placement, model_class, config, **more)
        llm = model if with_head else text_tower(model, config)
        return model, llm, report

    advice = _MODEL_ADVICE
    if placement.device_map:
        advice += ", and that --data.device_map suits it"
    with _reading(source, "weights", advice):
        model_class = _class_to_load(source, config, with_head)
        try:
            model, llm, report = load(model_class)
        except ImportError:  # Another tower may need a library, as Gemma 3n's images need timm.
            if with_head or source.adapter or text_config(config) is config:
                raise
            model, llm, report = load(
                model_class, text_config(config), key_mapping=_TEXT_TOWER_KEYS
            )
        saved_as = _saved_class(config)
        is_other_class = saved_as not in (None, type(model))
        can_try_saved_class = is_other_class and (not with_head or saved_as.can_generate())
        if can_try_saved_class and _missing_weights(model, llm, report):
            # Some weights have names that only this class knows, such as those of a tied head.
            del model, llm
            model, llm, report = load(saved_as)
        _check_weights(source.name, model, llm, report)
        wrapper = source.adapter and source.adapter.apply_to(model, llm, placement.folder)
    loaded = LoadedLlm(llm.eval().requires_grad_(False), wrapper)
    count = text_config(config).num_hidden_layers
    if len(loaded.layers) != count:
        raise InputError(
            f"{type(llm).__name__} has no list of {count} layers to read. "
            "Choose another --data.llm."
        )
    return loaded


def _load_placed(
    source: Source,
    placement: Placement,
    model_class: Any,
    config: Any,
    **options: Any,
) -> tuple[Any, dict[str, Any]]:
    """The model on its devices, and transformers' report on the loading of its weights."""
    dtype = getattr(torch, placement.dtype)
    quantization = placement.quantization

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
        device_map = places_for_model(device_map, _skeleton_of(model_class, config))
    try:
        model, report = load(device_map)
    except ValueError as error:
        if "llm_int8_enable_fp32_cpu_offload" not in str(error):  # Only offloading is mended.
            raise
        if quantization is None or source.adapter or saved_quantization(config):
            raise InputError(
                f"--data.device_map offloads a part of {source.name} to the CPU or the disk. That "
                "is not possible for a model that was saved quantized, or that is quantized "
                "beneath an adapter. Use more GPUs, or the model without quantization."
            ) from error
        if isinstance(device_map, str):
            device_map = filling_the_gpus(_skeleton_of(model_class, config), quantization, dtype)
        model, report = load(device_map, offloads_quantized=True)
        quantize_when_fetched(model, options["quantization_config"])
    places = getattr(model, "hf_device_map", None)
    if source.adapter and offloads(places):
        # The adapter needs the weights at hand. `Adapter.apply_to` then follows the map.
        del model
        release_memory()
        model, report = load({"": "cpu"})
        model.hf_device_map = places
    keep_4bit_products_in_dtype(model)
    return model, report


def check_device_map(
    source: Source, config: Any, device_map: DeviceMap | None, with_head: bool = False
) -> None:
    """Refuses a mapping that does not suit the model, before its weights are downloaded."""
    if isinstance(device_map, dict) and "" not in device_map:
        with _reading(source, "architecture"):
            skeleton = _skeleton_of(_class_to_load(source, config, with_head), config)
            places_for_model(device_map, skeleton)


def _class_to_load(source: Source, config: Any, with_head: bool) -> Any:
    if with_head:
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM
    model_class = _model_class(source, config)
    if source.adapter:
        return getattr(transformers, source.adapter.model_class, model_class)
    return model_class


def _model_class(source: Source, config: Any) -> Any:
    if own := own_class(source):
        return own
    # T5 and its kin have a class for the encoder alone, which spares reading the decoder.
    has_one_config = is_encoder_decoder_model(config) and text_config(config) is config
    if has_one_config and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    if type(config) not in transformers.MODEL_MAPPING:
        return _saved_class(config) or transformers.AutoModel
    return transformers.AutoModel


def _saved_class(config: Any) -> Any:
    """The class of transformers that saved the model, if there is one for its type."""
    name = config.architectures[0] if config.architectures else ""
    model_class = getattr(transformers, name, None)
    return model_class if getattr(model_class, "config_class", None) is type(config) else None


@contextmanager
def _reading(source: Source, part: str, advice: str = _MODEL_ADVICE) -> Iterator[None]:
    """Turns any failure to load `part` of the model into an `InputError`.

    It also silences transformers, which would report the unused LM head.
    """
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # A damaged file fails in every possible way.
        if is_out_of_memory(error):
            raise InputError(f"{source.name} does not fit in memory. {MEMORY_ADVICE}.") from error
        if isinstance(error, ValueError) and needs_untrusted_code(source, part):
            raise InputError(
                f"The {part} of {source.name} needs Python code of its own. If you have read it "
                "and trust it, pass --data.trust_remote_code true."
            ) from error
        raise InputError(
            f"Cannot load the {part} of {source.name}: {described(error)}. {advice}."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _check_quantization(name: str, config: Any) -> None:
    """Refuses a quantization method that transformers would skip, reading the weights unscaled."""
    for part in (config, text_config(config)):
        saved = getattr(part, "quantization_config", None)
        if isinstance(saved, dict) and not AutoHfQuantizer.supports_quant_method(saved):
            raise InputError(
                f"{name} is quantized with {saved.get('quant_method')}, which transformers cannot "
                "read. Pass the model without quantization, or in a method that transformers knows."
            )


def _missing_weights(model: Any, llm: Any, report: dict[str, Any]) -> list[str]:
    """The names of the weights that did not load, and that transformers filled at random.

    Only those of `llm` count, the part of `model` that is used. `report` is the loading info of
    `from_pretrained`.
    """
    used = {id(each) for each in chain(llm.parameters(), llm.buffers())}
    tensors = model.state_dict(keep_vars=True)
    unusable = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    missing = []
    for name in unusable:
        is_used = name not in tensors or id(tensors[name]) in used
        is_pooler = "pooler" in name.split(".")  # A pooler comes after every site.
        if is_used and not is_pooler:
            missing.append(name)
    return sorted(missing)


def _check_weights(name: str, model: Any, llm: Any, report: dict[str, Any]) -> None:
    """Refuses a model that lacks weights, or that has saved weights which it did not load."""
    if missing := _missing_weights(model, llm, report):
        raise InputError(
            f"The weights of {name} do not fit its config.json: {len(missing)} are missing "
            f"or of another shape, such as {missing[0]}. Download or save the model again."
        )
    if unread := _unread_weights(model, llm, report):
        raise InputError(
            f"The weights of {name} do not fit its config.json: {len(unread)} have no place in "
            f"the model, such as {unread[0]}, so it would not compute what was saved. Save it "
            "again with its own config, and with any adapters merged."
        )


def _unread_weights(model: Any, llm: Any, report: dict[str, Any]) -> list[str]:
    """The saved tensors that lie inside a module of `llm`, and were not loaded."""
    inside = {id(module) for module in llm.modules()} - {id(llm), id(llm.base_model)}
    prefix = f"{model.base_model_prefix}."
    text = text_config(model.config)
    paths = {name.removeprefix(prefix): module for name, module in model.named_modules()}
    has_spare_layers = any(getattr(text, name, 0) for name in _SPARE_LAYERS)

    def matters(key: str) -> bool:
        path = key.removeprefix(prefix)
        while path not in paths:
            path = path.rpartition(".")[0]
        is_spare = has_spare_layers and isinstance(paths[path], nn.ModuleList)
        return id(paths[path]) in inside and not is_spare and not key.endswith(_DERIVED)

    return sorted(filter(matters, report["unexpected_keys"]))
