"""Loads an LLM's configuration, tokenizer and weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from cd_lightning.base.devices import is_out_of_memory
from cd_lightning.config.errors import InputError, described
from cd_lightning.config.settings import DeviceMap, RecordedSettings
from cd_lightning.llm import device_maps, remote_code
from cd_lightning.llm.architecture import is_encoder_decoder_model, text_config, text_tower
from cd_lightning.llm.integrity import check_quantization, check_weights, missing_weights
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.placement import Placement, load_placed
from cd_lightning.llm.source import Source

_MODEL_ADVICE = "Check that --data.llm is a whole model, of a type that transformers knows"
# Renames a multimodal checkpoint's weights, so that they load into the text tower alone.
_TEXT_TOWER_KEYS = {r"^(model\.)?language_model\.(model\.)?": ""}
MEMORY_ADVICE = (
    "Spread the LLM with --data.device_map auto, or shrink it with --data.dtype bfloat16 or "
    "--data.quantization nf4"
)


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
        check_quantization(source.name, config)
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
        own = remote_code.own_class(source)
        remote = [each for each in (own, type(config)) if "transformers_modules" in f"{each}"]
        return remote_code.code_files(*remote)


def load_skeleton(source: Source, config: Any) -> Any:
    """The model without weights, in which names can be looked up at once."""
    with _reading(source, "architecture"):
        return _skeleton_of(_model_class(source, config), config)


def _skeleton_of(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return _untrained(model_class, config)


def random_llm(source: Source, settings: RecordedSettings, device: torch.device) -> Any:
    """The text tower with untrained weights. They are drawn on the CPU, the same for any device."""
    config = load_config(source)
    with _reading(source, "architecture"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        model = _untrained(_model_class(source, config), config, getattr(torch, settings.dtype))
        llm = text_tower(model, config)
        return llm.to(device).eval().requires_grad_(False)


def _untrained(model_class: Any, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    config = copy.deepcopy(config)
    if issubclass(model_class, transformers.PreTrainedModel):
        return model_class._from_config(config, dtype=dtype)
    return model_class.from_config(config, dtype=dtype, trust_remote_code=False)


def load_llm(
    source: Source, settings: RecordedSettings, placement: Placement, with_head: bool = False
) -> LoadedLlm:
    """Loads the frozen text tower, or `with_head` the whole language model.

    Without `with_head`, heads, other towers and a seq2seq's decoder are dropped or never read.
    """
    config = load_config(source)

    def load(
        model_class: Any, config: Any = config, **more: Any
    ) -> tuple[Any, Any, dict[str, Any]]:
        skeleton = partial(_skeleton_of, model_class, config)
        model, report = load_placed(
            source, settings, placement, model_class, config, skeleton, **more
        )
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
        if can_try_saved_class and missing_weights(model, llm, report):
            # Some weights have names that only this class knows, such as those of a tied head.
            del model, llm
            model, llm, report = load(saved_as)
        check_weights(source.name, model, llm, report)
        wrapper = source.adapter and source.adapter.apply_to(model, llm, placement.folder)
    loaded = LoadedLlm(llm.eval().requires_grad_(False), wrapper)
    count = text_config(config).num_hidden_layers
    if len(loaded.layers) != count:
        raise InputError(
            f"{type(llm).__name__} has no list of {count} layers to read. "
            "Choose another --data.llm."
        )
    return loaded


def check_device_map(
    source: Source, config: Any, device_map: DeviceMap | None, with_head: bool = False
) -> None:
    """Refuses a mapping that does not suit the model, before its weights are downloaded."""
    if isinstance(device_map, dict) and "" not in device_map:
        with _reading(source, "architecture"):
            skeleton = _skeleton_of(_class_to_load(source, config, with_head), config)
            device_maps.for_model(device_map, skeleton)


def _class_to_load(source: Source, config: Any, with_head: bool) -> Any:
    if with_head:
        return _head_class(config)
    model_class = _model_class(source, config)
    if source.adapter:
        return getattr(transformers, source.adapter.model_class, model_class)
    return model_class


def _model_class(source: Source, config: Any) -> Any:
    if own := remote_code.own_class(source):
        return own
    # T5 and its kin have a class for the encoder alone, which spares reading the decoder.
    has_one_config = is_encoder_decoder_model(config) and text_config(config) is config
    if has_one_config and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    if type(config) not in transformers.MODEL_MAPPING:
        return _saved_class(config) or transformers.AutoModel
    return transformers.AutoModel


def _head_class(config: Any) -> Any:
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return (
        transformers.AutoModelForImageTextToText
        if takes_images
        else transformers.AutoModelForCausalLM
    )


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
        if isinstance(error, ValueError) and remote_code.needs_untrusted_code(source, part):
            raise InputError(
                f"The {part} of {source.name} needs Python code of its own. If you have read it "
                "and trust it, pass --data.trust_remote_code true."
            ) from error
        raise InputError(
            f"Cannot load the {part} of {source.name}: {described(error)}. {advice}."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
