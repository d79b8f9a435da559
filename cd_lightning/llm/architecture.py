"""All that depends on a model's architecture: its text tower, layers, sites and length limits.

The text tower is the part that takes token ids through the layers. A site is a place in each layer
where states are read. An argument named `text` is the tower's configuration, from `text_config`.
"""

import math
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from cd_lightning.config.errors import InputError

HEAD = "(the input of the LM head)"
ATTENTION_HEADS = "(the input of the attention's output projection)"
USUAL_SITES = ("mlp_input", "residual")

# Names of the feed-forward block. The site `mlp_input` is this block's input, and not the output of
# the norm before it: that norm has no one name, and `post_attention_layernorm` is a different norm
# in Gemma 2 and OLMo 2.
_FEED_FORWARD = (
    *("mlp", "feed_forward", "block_sparse_moe", "ffn", "shared_mlp", "mlp_block"),
    *("intermediate", "DenseReluDense", "fc1"),
)
_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "wo", "Wo")  # Of the attention.
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# These number their positions from the pad token's id on, and so lose the first few.
_LATE_POSITIONS = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text")


def text_config(config: Any) -> Any:
    """The configuration of the part that is probed: the text tower, or a seq2seq's encoder."""
    encoder = getattr(config, "encoder", None)
    if isinstance(encoder, transformers.PreTrainedConfig):
        config = encoder
    return config.get_text_config()


def is_encoder_decoder_model(config: Any) -> bool:
    """Whether the model is an encoder-decoder, or the encoder of one."""
    text = text_config(config)
    # The class's default counts too, since T5's encoder, saved alone, sets the flag to False.
    return bool(
        config.is_encoder_decoder or text.is_encoder_decoder or type(text).is_encoder_decoder
    )


def is_encoder(config: Any) -> bool:
    """Whether attention is bidirectional, so that a token sees the tokens after it."""
    text = text_config(config)
    masked = text.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return (
        is_encoder_decoder_model(config)
        or (masked and not getattr(text, "is_decoder", False))
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or getattr(text, "is_causal", None) is False
    )


def text_tower(model: Any, config: Any) -> Any:
    """The part of `model` that takes token ids through the layers, without any head."""
    wanted = type(text_config(config))
    parts = (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel))
    text_model = next((each for each in parts if type(each.config) is wanted), model)
    tower: Any = text_model.base_model
    if is_encoder_decoder_model(config):
        tower = getattr(tower, "encoder", tower)
    if getattr(tower, "main_input_name", None) != "input_ids":
        raise InputError(f"{type(tower).__name__} does not read text. Choose another --data.llm.")
    return tower


def input_device(llm: nn.Module) -> torch.device:
    """The device for token ids. Weights that a device map has offloaded are on `meta`."""
    devices = (each.device for each in llm.parameters() if not each.is_meta)
    return next(devices, torch.device("cpu"))


def layer_list(llm: Any) -> list[nn.Module]:
    """The model's layers, found as the `ModuleList` with the most weights.

    There may be fewer than the configuration says, if the user has cut some off in memory.
    """
    text = text_config(llm.config)
    in_other_towers = set()  # Such as a tower for images or sound.
    for module in llm.modules():
        is_model = isinstance(module, transformers.PreTrainedModel)
        if is_model and type(module.config) not in (type(text), type(llm.config)):
            in_other_towers.update(module.modules())
    lists = [each for each in llm.modules() if isinstance(each, nn.ModuleList) and len(each)]
    lists = [each for each in lists if each not in in_other_towers] or lists
    if not lists:
        raise InputError(
            f"{type(llm).__name__} has no list of layers to read. Choose another --data.llm."
        )
    largest = max(lists, key=lambda layers: sum(each.numel() for each in layers.parameters()))
    return list(largest)[: text.num_hidden_layers]


def site_modules(llm: Any, site: str) -> list[nn.Module]:
    """Each layer's module for a site, found by name. `HEAD` has a single module.

    The site is the module's input if `is_read_at_input`, and otherwise its output. A name can
    mislead, so `LoadedLlm.modules` checks these against a pass of the model.
    """
    if site == HEAD:
        return [llm.get_output_embeddings()]
    if site == ATTENTION_HEADS:
        return list(map(_output_projection, layer_list(llm)))
    if site == "mlp_input" and isinstance(getattr(llm, "ffns", None), nn.ModuleList):
        return list(llm.ffns)  # XLM has a list for each part of a layer.
    return [_site_in_layer(layer, number, site) for number, layer in enumerate(layer_list(llm))]


def is_read_at_input(site: str) -> bool:
    return site in ("mlp_input", HEAD, ATTENTION_HEADS)


def head_count(text: Any) -> int:
    """The attention heads of each layer. 0 if the model has none, or its layers differ in them."""
    by_layer = _layer_configs(text)
    first, *others = (getattr(layer, "num_attention_heads", 0) for layer in by_layer)
    return first if isinstance(first, int) and all(each == first for each in others) else 0


def _output_projection(layer: nn.Module) -> nn.Module:
    """The module that takes all of a layer's heads side by side."""
    found = [
        child
        for module in layer.modules()
        if "attention" in type(module).__name__.lower()
        for name, child in module.named_children()
        if name in _OUTPUT_PROJECTIONS
    ]
    if len(found) != 1:
        raise InputError(f"A {type(layer).__name__} has {len(found)} output projections of heads.")
    return found[0]


def has_two_parts(layer: nn.Module) -> bool:
    """Whether a layer has one feed-forward block beside its attention, and no second one.

    Granite's shared experts and Gemma 4's routed ones are blocks that `mlp_input` does not reach.
    """
    blocks = [
        name
        for name, child in layer.named_children()
        if name in _FEED_FORWARD
        or re.search("(?i)(mlp|moe|experts)(block)?$", type(child).__name__)
    ]
    return len(blocks) == 1


def soft_cap(text: Any) -> float | None:
    """The bound that the model squeezes its attention's logits into, as Gemma 2 does."""
    return getattr(text, "attn_logit_softcapping", None)


def ignores_soft_cap(text: Any) -> bool:
    """Whether a built model has a soft cap, and attends by SDPA, which cannot apply one."""
    return bool(soft_cap(text)) and text._attn_implementation == "sdpa"


def may_pad(config: Any) -> bool:
    """Whether the model pads its input to a multiple of a window, as Longformer does."""
    return hasattr(text_config(config), "attention_window")


def was_misread(config: Any, site: str) -> bool:
    """Whether format 1 read this site wrongly, so that its caches and probes hold other states."""
    text = text_config(config)
    has_convolution = text.model_type == "deberta-v2" and getattr(text, "conv_kernel_size", 0) > 0
    return site == "residual" and (text.model_type in ("xlm", "flaubert") or has_convolution)


def active_stream(config: Any) -> int | None:
    """The index of the residual stream that the layers work on, if there are several (Gemma 3n)."""
    return getattr(text_config(config), "altup_active_idx", None)


def site_width(tower: Any, site: str) -> int:
    """The width that a site's states are expected to have. An unknown site is refused."""
    module = site_modules(tower, site)[0]
    hidden = hidden_width(tower.config)
    if site in USUAL_SITES:
        return hidden
    conv1d_width = getattr(module, "nf", hidden)  # GPT-2's name for `out_features`.
    return int(getattr(module, "out_features", conv1d_width))


def hidden_width(config: Any) -> int:
    return int(getattr(text_config(config), "hidden_size", 1))


def _site_in_layer(layer: nn.Module, number: int, site: str) -> nn.Module:
    """The layer's module for a site, which is named by its path or by the end of its path."""
    if site == "residual":
        return layer
    inside: dict[str, nn.Module] = {name: module for name, module in layer.named_modules() if name}
    if site == "mlp_input":
        # The layer's direct children come before modules that are nested deeper.
        names = sorted(_FEED_FORWARD, key=lambda name: name not in inside)
        lacking = "MLP block, whose input is the default site"
    else:
        names = [site]
        lacking = f"site {site!r}"
    for name in names:
        if name in inside:
            return inside[name]
        found = [path for path in inside if path.endswith(f".{name}")]
        if len(found) == 1:
            return inside[found[0]]
        if found and site != "mlp_input":
            raise InputError(f'The site "{site}" is ambiguous. Pass one of: {", ".join(found)}.')
    raise InputError(
        f"Layer {number}, a {type(layer).__name__}, has no {lacking}. "
        f"Pass --data.site residual, or one of: {', '.join(inside)}."
    )


def narrowest_window(text: Any) -> float:
    """The model's smallest sliding window or attention chunk, in tokens. Infinite without one."""
    by_layer = _layer_configs(text)
    windows = [getattr(layer, name, None) for layer in by_layer for name in _WINDOWS]
    return _smallest_limit(windows) or math.inf


def has_experts(text: Any) -> bool:
    """Whether the model is a mixture of experts, whose routers pick each token's MLPs."""
    return any(value and re.search("expert|moe", name) for name, value in text.to_dict().items())


def is_hybrid(text: Any) -> bool:
    """Whether any layer is recurrent or a convolution. A masked token still moves its state."""
    names = [name for name, value in text.to_dict().items() if value]
    names += [text.model_type, *(getattr(text, "layer_types", None) or ())]
    return any(re.search("conv|mamba|state_size|linear_|hybrid|rwkv|lstm", each) for each in names)


def misread_window(text: Any) -> float:
    """The length from which even a single prompt's mask may be misread: see `is_misread_length`.

    A single prompt gets a mask only once it fills a sliding window.
    """
    heads = [getattr(layer, "num_key_value_heads", None) for layer in _layer_configs(text)]
    return narrowest_window(text) if 1 in heads else math.inf


def longest_batchable(text: Any) -> float:
    """The longest prompt that can be batched with others. Infinite for most models.

    Past this length, dynamic RoPE and LongRoPE rescale all positions by a batch's longest prompt.
    """
    limits = []
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for each in (rope, *by_layer_type):
        if each.get("rope_type") in ("dynamic", "longrope"):
            limits += [each.get("original_max_position_embeddings"), _max_positions(text)]
    return _smallest_limit(limits) or math.inf


def context_length(text: Any, tokenizer: Any) -> int | None:
    """The length that the model was trained for. T5 states it only in its tokenizer."""
    return _max_positions(text) or _smallest_limit([tokenizer.model_max_length])


def runs_past_context(text: Any) -> bool:
    """Whether the model runs at all past its context. One with a table of positions does not."""
    return bool(getattr(text, "rope_parameters", None)) or _max_positions(text) is None


def _layer_configs(text: Any) -> Any:
    """Each layer's configuration, or only the tower's if its layers are all alike."""
    return text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]


def _max_positions(text: Any) -> int | None:
    count = _smallest_limit(
        [getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len")]
    )
    if count and any(name in text.model_type for name in _LATE_POSITIONS):
        return count - int(text.pad_token_id) - 1
    return count


def _smallest_limit(limits: list[Any]) -> int | None:
    """The smallest limit that is set. Configs write "no limit" as None, -1 or a huge number."""
    real = [each for each in limits if isinstance(each, int) and 0 < each < 10**9]
    return min(real, default=None)
