"""Loads an LLM's configuration, tokenizer and weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from cd_lightning.base.devices import is_out_of_memory
from cd_lightning.config.errors import InputError, described
from cd_lightning.config.settings import DeviceMap, RecordedSettings
from cd_lightning.llm import remote_code
from cd_lightning.llm.architecture import has_decoder_half, text_config, text_tower
from cd_lightning.llm.integrity import check_quantization, check_whole, lacking_weights
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.source import Source

_WHOLE = "Check that --data.llm is a whole model, of a type that transformers knows"
_TEXT_TOWER = {r"^(model\.)?language_model\.(model\.)?": ""}
SMALLER = (
    "Spread the LLM with --data.device_map auto, or shrink it with --data.dtype bfloat16 or "
    "--data.quantization nf4"
)


@dataclass(frozen=True)
class Placement:
    """Where the weights go: all to `device`, unless there is a map. It may offload to `folder`."""

    device: torch.device
    device_map: DeviceMap | None = None
    folder: Path | None = None


def resolve_dtype(dtype: str, device: torch.device) -> str:
    if dtype != "auto":
        return dtype
    if device.type == "cpu":
        return "float32"
    old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "float16" if old_gpu else "bfloat16"


def load_config(source: Source) -> Any:
    with _reading(source, "configuration"):
        config = transformers.AutoConfig.from_pretrained(source.address, **source.options)
        text = text_config(config)
        check_quantization(source.name, config)
    if not all(hasattr(text, name) for name in ("num_hidden_layers", "vocab_size")):
        raise InputError(f"{source.name} has no layers that read text. Choose another --data.llm.")
    return config


def load_tokenizer(source: Source) -> Any:
    with _reading(source, "tokenizer"):
        address, options = source.address, source.options
        if source.adapter and (source.adapter.folder / "tokenizer_config.json").is_file():
            address, options = str(source.adapter.folder), options | {"revision": None}
        tokenizer = transformers.AutoTokenizer.from_pretrained(address, **options)
    # Without its files, transformers makes up an empty tokenizer that maps all text to one token.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise InputError(
            f"{source.name} has no tokenizer. Save it beside the weights, with "
            "tokenizer.save_pretrained."
        )
    return tokenizer


def own_code(source: Source, config: Any) -> list[Path]:
    """The model's own Python files, if they are what will run."""
    with _reading(source, "code"):
        own = remote_code.own_class(source)
        remote = [each for each in (own, type(config)) if "transformers_modules" in f"{each}"]
        return remote_code.code_files(*remote)


def load_skeleton(source: Source, config: Any) -> Any:
    """The model without weights, in which names can be looked up at once."""
    with _reading(source, "architecture"), torch.device("meta"):
        return _untrained(source, config)


def random_llm(source: Source, settings: RecordedSettings, device: torch.device) -> Any:
    """The text tower as it is before training. It is made on the CPU, and so alike everywhere."""
    config = load_config(source)
    with _reading(source, "architecture"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        llm = text_tower(_untrained(source, config, getattr(torch, settings.dtype)), config)
        return llm.to(device).eval().requires_grad_(False)


def _untrained(source: Source, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    kind, config = _model_class(source, config), copy.deepcopy(config)
    if issubclass(kind, transformers.PreTrainedModel):
        return kind._from_config(config, dtype=dtype)
    return kind.from_config(config, dtype=dtype, trust_remote_code=False)


def load_llm(
    source: Source, settings: RecordedSettings, placement: Placement, with_head: bool = False
) -> LoadedLlm:
    """The frozen text tower. Heads, other towers and a decoder half are dropped, or never read.

    `with_head` gives the whole language model instead.
    """
    options: dict[str, Any] = {}
    dtype = getattr(torch, settings.dtype)
    if (quantization := settings.quantization) is not None:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=quantization == "int8",
            load_in_4bit=quantization == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
        )
    config = load_config(source)

    def load(kind: Any, config: Any = config, **more: Any) -> tuple[Any, Any, dict[str, Any]]:
        model, report = kind.from_pretrained(
            source.folder,
            config=copy.deepcopy(config),
            dtype=dtype,
            device_map=placement.device_map or {"": str(placement.device)},
            offload_folder=placement.folder,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
            **more,
        )
        return model, model if with_head else text_tower(model, config), report

    cure = f"{_WHOLE}, and that --data.device_map suits it" if placement.device_map else _WHOLE
    with _reading(source, "weights", cure):
        kind = _head_class(config) if with_head else _model_class(source, config)
        if source.adapter and not with_head:
            kind = getattr(transformers, source.adapter.model_class, kind)
        try:
            model, llm, report = load(kind)
        except ImportError:  # Another tower may need a library, as Gemma 3n's images need timm.
            if with_head or source.adapter or text_config(config) is config:
                raise
            model, llm, report = load(kind, text_config(config), key_mapping=_TEXT_TOWER)
        saved_as = _saved_class(config)
        is_other = saved_as not in (None, type(model)) and (
            not with_head or saved_as.can_generate()
        )
        if is_other and lacking_weights(model, llm, report):
            # Some weights have names that only this class knows, such as those of a tied head.
            del model, llm
            model, llm, report = load(saved_as)
        check_whole(source.name, model, llm, report)
        wrapper = source.adapter and source.adapter.put_on(model, llm)
    loaded = LoadedLlm(llm.eval().requires_grad_(False), wrapper)
    if len(loaded.layers) != (count := text_config(config).num_hidden_layers):
        raise InputError(
            f"{type(llm).__name__} has no list of {count} layers to read. "
            "Choose another --data.llm."
        )
    return loaded


def check_device_map(
    source: Source, config: Any, device_map: DeviceMap | None, with_head: bool = False
) -> None:
    """Refuses a map that leaves weights out, which transformers would silently keep on the CPU."""
    if not isinstance(device_map, dict) or "" in device_map:
        return
    skeleton = load_skeleton(source, config)
    if with_head:
        with _reading(source, "architecture"), torch.device("meta"):
            skeleton = _head_class(config).from_config(copy.deepcopy(config))
    prefixes = tuple(f"{name}." for name in device_map)
    weights = (name for name, _ in skeleton.named_parameters())
    if left_out := next((name for name in weights if not f"{name}.".startswith(prefixes)), None):
        raise InputError(
            f"--data.device_map gives no device to {left_out}. Name the modules of the model "
            f"{'with' if with_head else 'without'} its head: "
            f"{', '.join(name for name, _ in skeleton.named_children())}."
        )


def _model_class(source: Source, config: Any) -> Any:
    if own := remote_code.own_class(source):
        return own
    # T5 and its kin have a class for the encoder alone, which spares reading the decoder.
    flat = has_decoder_half(config) and text_config(config) is config
    if flat and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    if type(config) not in transformers.MODEL_MAPPING:
        return _saved_class(config) or transformers.AutoModel
    return transformers.AutoModel


def _head_class(config: Any) -> Any:
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _saved_class(config: Any) -> Any:
    """The class of transformers that saved the model, if there is one for its type."""
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    return kind if getattr(kind, "config_class", None) is type(config) else None


@contextmanager
def _reading(source: Source, part: str, cure: str = _WHOLE) -> Iterator[None]:
    """Silences transformers' report on the unused LM head, and words its failures."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # A damaged file fails in every possible way.
        if is_out_of_memory(error):
            raise InputError(f"{source.name} does not fit in memory. {SMALLER}.") from error
        if isinstance(error, ValueError) and remote_code.is_withheld(source, part):
            raise InputError(
                f"The {part} of {source.name} needs Python code of its own. If you have read it "
                "and trust it, pass --data.trust_remote_code true."
            ) from error
        raise InputError(
            f"Cannot load the {part} of {source.name}: {described(error)}. {cure}."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
