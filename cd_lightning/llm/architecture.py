"""All that depends on the architecture: its text tower, layers and sites, and its length limits."""

import math
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from cd_lightning.config.errors import InputError

HEAD = "(the input of the LM head)"
USUAL_SITES = ("mlp_input", "residual")

# The norm before this block has no one name, and `post_attention_layernorm` is another norm in
# Gemma 2 and OLMo 2. So the site is the block's input, whatever made it.
_FEED_FORWARD = (
    *("mlp", "feed_forward", "block_sparse_moe", "ffn", "shared_mlp", "mlp_block"),
    *("intermediate", "DenseReluDense", "fc1"),
)
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# These number their positions from the pad token's id on, and so lose the first few.
_LATE_POSITIONS = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text")


def text_config(config: Any) -> Any:
    """The configuration of the part that is probed: a text tower, or of two halves the encoder."""
    encoder = getattr(config, "encoder", None)
    if isinstance(encoder, transformers.PreTrainedConfig):
        config = encoder
    return config.get_text_config()


def has_decoder_half(config: Any) -> bool:
    """Whether it is an encoder-decoder. Its type counts too: T5's lone encoder denies it."""
    text = text_config(config)
    return bool(
        config.is_encoder_decoder or text.is_encoder_decoder or type(text).is_encoder_decoder
    )


def is_encoder(config: Any) -> bool:
    """Whether a token sees those after it."""
    text = text_config(config)
    masked = text.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return (
        has_decoder_half(config)
        or (masked and not getattr(text, "is_decoder", False))
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or getattr(text, "is_causal", None) is False
    )


def text_tower(model: Any, config: Any) -> Any:
    """The part of `model` that takes token ids through the layers, without any head."""
    wanted = type(text_config(config))
    parts = (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel))
    tower: Any = next((each for each in parts if type(each.config) is wanted), model).base_model
    if has_decoder_half(config):
        tower = getattr(tower, "encoder", tower)
    if getattr(tower, "main_input_name", None) != "input_ids":
        raise InputError(f"{type(tower).__name__} does not read text. Choose another --data.llm.")
    return tower


def input_device(llm: nn.Module) -> torch.device:
    """The device for token ids. Weights that a device map has offloaded are on `meta`."""
    devices = (each.device for each in llm.parameters() if not each.is_meta)
    return next(devices, torch.device("cpu"))


def layer_list(llm: Any) -> list[nn.Module]:
    """The layers: the list of modules with most weights, which may have been cut in memory."""
    text = type(text_config(llm.config))
    towers = (each for each in llm.modules() if isinstance(each, transformers.PreTrainedModel))
    others = (each for each in towers if type(each.config) not in (text, type(llm.config)))
    apart = {module for each in others for module in each.modules()}  # Of images or sound.
    lists = [each for each in llm.modules() if isinstance(each, nn.ModuleList) and len(each)]
    lists = [each for each in lists if each not in apart] or lists
    if not lists:
        raise InputError(
            f"{type(llm).__name__} has no list of layers to read. Choose another --data.llm."
        )
    largest = max(lists, key=lambda layers: sum(each.numel() for each in layers.parameters()))
    return list(largest)[: text_config(llm.config).num_hidden_layers]


def site_modules(llm: Any, site: str) -> list[nn.Module]:
    """For each layer, the module whose input (`mlp_input`) or else output is a site, by name.

    `HEAD` is a site with a single module. `Layout` checks them against a pass of the model.
    """
    if site == HEAD:
        return [llm.get_output_embeddings()]
    if site == "mlp_input" and isinstance(getattr(llm, "ffns", None), nn.ModuleList):
        return list(llm.ffns)  # XLM has a list for each part of a layer.
    return [_site_in(layer, number, site) for number, layer in enumerate(layer_list(llm))]


def is_read_at_input(site: str) -> bool:
    return site in ("mlp_input", HEAD)


def may_pad(config: Any) -> bool:
    """Whether the model pads its input to a multiple of a window, as Longformer does."""
    return hasattr(text_config(config), "attention_window")


def was_misread(config: Any, site: str) -> bool:
    """Whether caches and probes of format 1 hold other states of this site than today's."""
    text = text_config(config)
    has_convolution = text.model_type == "deberta-v2" and getattr(text, "conv_kernel_size", 0) > 0
    return site == "residual" and (text.model_type in ("xlm", "flaubert") or has_convolution)


def active_stream(config: Any) -> int | None:
    """Of several residual streams (Gemma 3n), the one that attention and the MLP work on."""
    return getattr(text_config(config), "altup_active_idx", None)


def site_width(tower: Any, site: str) -> int:
    """The width that a site's states are expected to have. A wrong name is refused."""
    module, usual = site_modules(tower, site)[0], hidden_width(tower.config)
    if site in USUAL_SITES:
        return usual
    return int(getattr(module, "out_features", getattr(module, "nf", usual)))


def hidden_width(config: Any) -> int:
    return int(getattr(text_config(config), "hidden_size", 1))


def _site_in(layer: nn.Module, number: int, site: str) -> nn.Module:
    if site == "residual":
        return layer
    inside: dict[str, nn.Module] = {name: module for name, module in layer.named_modules() if name}
    usual = sorted(_FEED_FORWARD, key=lambda name: name not in inside)  # The outermost first.
    for name in usual if site == "mlp_input" else (site,):
        found = [name] if name in inside else [path for path in inside if path.endswith(f".{name}")]
        if len(found) == 1:
            return inside[found[0]]
        if found and site != "mlp_input":
            raise InputError(f'The site "{site}" is ambiguous. Pass one of: {", ".join(found)}.')
    lacking = "feed-forward block, whose input is the default site" if site == "mlp_input" else None
    raise InputError(
        f"Layer {number}, a {type(layer).__name__}, has no {lacking or f'site {site!r}'}. "
        f"Pass --data.site residual, or one of: {', '.join(inside)}."
    )


def narrowest_window(text: Any) -> float:
    """The longest prompt of which no sliding window or chunk hides a token."""
    by_layer = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
    return _least([getattr(each, name, None) for each in by_layer for name in _WINDOWS]) or math.inf


def has_experts(text: Any) -> bool:
    """Whether it is a mixture of experts, where a router picks each token's feed-forward blocks."""
    return any(value and re.search("expert|moe", name) for name, value in text.to_dict().items())


def longest_batchable(text: Any) -> float:
    """The longest prompt whose RoPE is not rescaled by the longest prompt of its batch."""
    limits = []
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") in ("dynamic", "longrope"):
            limits += [each.get("original_max_position_embeddings"), _positions(text)]
    return _least(limits) or math.inf


def context_length(text: Any, tokenizer: Any) -> int | None:
    """The length that the model was trained for. T5 states it only in its tokenizer."""
    return _positions(text) or _least([tokenizer.model_max_length])


def runs_past_context(text: Any) -> bool:
    """Whether the model runs at all past its context. A table of positions does not."""
    return bool(getattr(text, "rope_parameters", None)) or _positions(text) is None


def _positions(text: Any) -> int | None:
    count = _least(
        [getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len")]
    )
    if count and any(name in text.model_type for name in _LATE_POSITIONS):
        return count - int(text.pad_token_id) - 1
    return count


def _least(limits: list[Any]) -> int | None:
    """Of those that are set. "No limit" is also written as -1, or as a huge number."""
    return min(
        (each for each in limits if isinstance(each, int) and 0 < each < 10**9), default=None
    )
