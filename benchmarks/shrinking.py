"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.tiny import VOCABULARY

LAYERS, MOST_PARAMETERS = 4, 40e6
AUTO_CLASSES = {
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_DEPTHS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth"
_DEPTHS += " layers num_decoder_layers num_encoder_layers num_blocks"
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
    "decoder_vocab_size entity_vocab_size unpadded_vocab_size",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim lru_width "
    "word_embed_proj_dim attention_hidden_size out_hidden_size input_embedding_size "
    "output_embedding_size true_hidden_size intra_bottleneck_size pooler_hidden_size",
    48: "intermediate_size ffn_dim d_ff n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size dff dim_ff "
    "ffn_hidden_size intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size "
    "moe_shared_expert_intermediate_size",
    8: "head_dim d_kv d_head dim_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input global_head_dim "
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size laurel_rank "
    "index_head_dim swa_head_dim linear_head_dim",
    16: "qk_head_dim attention_head_dim mamba_headdim "
    "kv_lora_rank q_lora_rank mamba_d_head mamba_head_dim o_lora_rank",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads rotary_dim "
    "decoder_attention_heads num_key_value_heads num_local_experts num_experts n_routed_experts "
    "linear_num_key_heads linear_num_value_heads mamba_n_heads mamba_num_heads moe_num_experts "
    "linear_num_heads index_n_heads n_mamba_heads",
    2: "num_experts_per_token num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "index_kv_heads num_group n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "pad_token_id pad_index num_kv_shared_layers decoder_start_token_id",
}
_IN_SECTIONS = r"glm(4v|_ocr|ga)|qwen2(_5)?_(vl|omni)"  # Their RoPE has parts for time and images.
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= dict.fromkeys(_DEPTHS.split(), LAYERS)
# What a shrunken default gets wrong, or would leave untried.
_OWN: dict[str, dict[str, Any]] = {
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "deberta-v2": {"conv_kernel_size": 3},
    "longformer": {"attention_window": 16},
    "led": {"attention_window": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "xmod": {"default_language": "en_XX"},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 64},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local"] * LAYERS},
    "dots1": {"n_shared_experts": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0},
    "falcon_h1": {"mamba_d_ssm": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def model_types() -> list[str]:
    return sorted({name for mapping in AUTO_CLASSES.values() for name in mapping})


def tiny_model(model_type: str) -> Any:
    """The first shrunken model that runs on text alone. Otherwise the last failure is raised."""
    kind = next(name for name, mapping in AUTO_CLASSES.items() if model_type in mapping)
    auto = getattr(transformers, kind)
    failure = Exception()
    for changes in _attempts(model_type):
        try:
            config = transformers.AutoConfig.for_model(model_type, **changes)
            with torch.device("meta"):
                if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
                    raise MemoryError("It stays large.")
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=torch.float32).eval()
            if not own_hidden_states(model, [5, 6, 7, 8, 9]).isfinite().all():
                raise ArithmeticError("Its states are not finite.")
        except Exception as error:
            failure = error
        else:
            return model
    raise failure


@torch.no_grad()
def own_hidden_states(model: Any, ids: list[int]) -> torch.Tensor:
    """What the whole model reports for one prompt: [states, tokens, width]."""
    given = {"input_ids": torch.tensor([ids])}
    given["attention_mask"] = torch.ones_like(given["input_ids"])
    if model.config.is_encoder_decoder or "ConditionalGeneration" in type(model).__name__:
        takes_more = "decoder_input_ids" in inspect.signature(model.forward).parameters
        given |= {"decoder_input_ids": given["input_ids"]} if takes_more else {}
    output = model(**given, output_hidden_states=True, use_cache=False)
    states = output.get("encoder_hidden_states") or output["hidden_states"]
    # Gemma 3n's first stream is taken. Other models' streams are joined, and match nothing.
    firsts = [each[0] if each.ndim == 4 and len(each) > 1 else each for each in states]
    flat = [each[:, : len(ids)].reshape(len(ids), -1) for each in firsts]
    return torch.stack([each for each in flat if each.shape == flat[1].shape])


def _attempts(model_type: str) -> Iterator[dict[str, Any]]:
    usual = transformers.AutoConfig.for_model(model_type).to_dict()
    for head_width in (8, 16, 128):
        for fills in (False, True):
            changes = _shrunken(usual, head_width, fills)
            del changes["model_type"]
            yield changes


def _shrunken(config: dict[str, Any], head_width: int, fills: bool) -> dict[str, Any]:
    """Shrinks a config. With `fills`, it also sets the sizes that the default leaves open."""
    depth = next((config[name] for name in _DEPTHS.split() if config.get(name)), None)
    small = {}
    for name, value in config.items():
        size = head_width if name == "head_dim" else _SMALL.get(name)
        if name == "per_layer_config":
            continue
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = _shrunken(value, head_width, fills)
        elif isinstance(value, list) and len(value) == depth:
            value = [size] * LAYERS if size else (value * LAYERS)[: LAYERS - 1] + value[-1:]
        elif size is not None and (type(value) is int or (fills and value is None)):
            value = size
        elif name == "rope_parameters" and re.match(_IN_SECTIONS, config.get("model_type", "")):
            value = (value or {}) | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        elif name.endswith(("token_id", "token_index")) and value is not None:
            value = value if type(value) is int and value < 3 else VOCABULARY - 1
        small[name] = value
    return small | _OWN.get(config.get("model_type", ""), {})
