"""Loads an LLM's configuration, tokenizer and weights."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
import transformers
from torch import nn

from cd_lightning.base.errors import InputError
from cd_lightning.llm.source import Source

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["int8", "nf4"]


def resolve_dtype(dtype: Dtype, device: torch.device) -> str:
    if dtype != "auto":
        return dtype
    if device.type == "cpu":
        return "float32"
    old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "float16" if old_gpu else "bfloat16"


def load_config(source: Source) -> Any:
    """The configuration of the model's text part."""
    with _reading(source, "configuration"):
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise InputError(
            f"{source.name} is an encoder-decoder model. Pass a decoder-only one as --data.llm."
        )
    return config.get_text_config()


def load_tokenizer(source: Source) -> Any:
    with _reading(source, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.name if source.commit else source.folder,
            revision=source.commit,
            local_files_only=source.offline,
            trust_remote_code=False,
        )
    # Without its files, transformers makes up an empty tokenizer that maps all text to one token.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise InputError(
            f"{source.name} has no tokenizer. Save it beside the weights, with "
            "tokenizer.save_pretrained."
        )
    return tokenizer


def load_llm(
    source: Source, dtype: str, quantization: Quantization | None, device: torch.device
) -> nn.Module:
    """The frozen model without its LM head."""
    options: dict[str, Any] = {}
    if quantization is not None:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=quantization == "int8",
            load_in_4bit=quantization == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=getattr(torch, dtype),
        )
    with _reading(source, "weights"):
        llm, report = transformers.AutoModel.from_pretrained(
            source.folder,
            dtype=getattr(torch, dtype),
            device_map={"": device},
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
            **options,
        )
    # transformers fills these with random numbers. A pooler comes after every site.
    unusable = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if random := sorted(name for name in unusable if not name.startswith("pooler.")):
        raise InputError(
            f"The weights of {source.name} do not fit its config.json: {len(random)} are missing "
            f"or of another shape, such as {random[0]}. Download or save the model again."
        )
    frozen: nn.Module = llm.eval().requires_grad_(False)
    return frozen


@contextmanager
def _reading(source: Source, part: str) -> Iterator[None]:
    """Silences transformers' report on the unused LM head, and words its failures."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(
            f"{source.name} does not fit in memory. "
            "Try --data.dtype bfloat16, or --data.quantization nf4."
        ) from error
    except Exception as error:  # A damaged file fails in every possible way.
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 300).rstrip(".")
        raise InputError(
            f"Cannot load the {part} of {source.name}: {cause}. "
            "Check that --data.llm is a whole model, of a type that transformers knows."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
