"""Tiny random models of real architectures, and a tokenizer for them."""

from collections import defaultdict
from copy import deepcopy
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from cd_lightning.data import geography
from cd_lightning.data.catalogue import CATALOGUE
from tests.oracles import states_of_equal_lengths

VOCABULARY = 600
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "initializer_range": 0.15,  # Large enough that attention matters to the states.
}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2}
WINDOW = 12
_WINDOWED = {**_GATED, "head_dim": 8, "sliding_window": WINDOW}
_MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
FAMILIES = {
    "llama": _GATED,
    "llama3": {**_GATED, "rope_parameters": _LLAMA_3_ROPE},
    "gemma": {**_GATED, "head_dim": 8},
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": {**_WINDOWED, "layer_types": _MIXED, "query_pre_attn_scalar": 8},
    "qwen2": _GATED,  # Qwen 1.5 too.
    "qwen3": {**_WINDOWED, "use_sliding_window": True, "layer_types": _MIXED},
    "mistral": _WINDOWED,
    "mixtral": {**_WINDOWED, "num_local_experts": 4},
    "gpt_oss": {**_WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {
        **_GATED,
        "head_dim": 8,
        "attention_chunk_size": WINDOW,
        "intermediate_size_mlp": 48,
        "num_local_experts": 4,
        "no_rope_layers": [1, 0, 1],
    },
    "olmo2": _GATED,
    "phi3": {**_GATED, "sliding_window": WINDOW},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.15},
    "bloom": {},
    "lfm2": {**_GATED, "layer_types": ["conv", "full_attention", "conv"]},
    "mamba": {"state_size": 4},
    "bert": {"intermediate_size": 48},
    "roberta": {"intermediate_size": 48, "pad_token_id": 1, "bos_token_id": 0},
    "t5": {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 3, "decoder_start_token_id": 0},
}
_PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
# Only some tests take these.
UNUSUAL = {
    "gemma4_text": {**_WINDOWED, **_PER_LAYER, "global_head_dim": 16},
    "gemma3n_text": {
        **_WINDOWED,
        **_PER_LAYER,
        "num_kv_shared_layers": 0,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0] * 3,
    },
    "granitemoe": {**_GATED, "num_local_experts": 4},
    "granitemoeshared": {**_GATED, "num_local_experts": 4, "shared_intermediate_size": 48},
    "falcon_h1": {
        **_GATED,
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
    },
}
ENCODERS = ("bert", "roberta", "t5")
# Each multimodal checkpoint's text tower, and the type of its vision tower.
MULTIMODAL = {
    "gemma3": ("gemma3_text", "siglip_vision_model"),
    "llava": ("llama", "clip_vision_model"),
    "mistral3": ("mistral", "pixtral"),
}
# As deep as the text tower, so that counting layers cannot tell the two apart.
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
_HEADS = {
    "bert": "AutoModelForMaskedLM",
    "roberta": "AutoModelForMaskedLM",
    "t5": "AutoModelForSeq2SeqLM",
    **dict.fromkeys(MULTIMODAL, "AutoModelForImageTextToText"),
}
DECODERS = [name for name in (*FAMILIES, *MULTIMODAL) if name not in ENCODERS]
CANNOT_SHARE = ("bloom", "lfm2", "mamba")  # Prefix sharing fails their self-check.


@cache
def tokenizer(around="<bos> $A"):
    """A byte-level BPE that pads with its EOS. `around` puts special tokens around the text, $A."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    texts = geography.statements().texts("statement")
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<eos>", "<bos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    templates = [each.template for name, each in CATALOGUE.items() if name != "indirect_object"]
    bpe.train_from_iterator(texts + 50 * templates, trainer)
    bpe.post_processor = processors.TemplateProcessing(
        around, special_tokens=[("<bos>", 1), ("<eos>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>"
    )


def config(family="llama", **changes):
    make = transformers.AutoConfig.for_model
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        towers = {"text_config": config(text, **changes), "vision_config": make(vision, **_VISION)}
        return make(family, **towers, mm_tokens_per_image=4)
    kind = "llama" if family == "llama3" else family
    return make(kind, **deepcopy({**_SIZES, **(FAMILIES | UNUSUAL)[family], **changes}))


def auto_class(family):
    return getattr(transformers, _HEADS.get(family, "AutoModelForCausalLM"))


def attention(family):
    return "eager" if family == "gemma2" else None  # SDPA would drop its soft cap.


def model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    options = {"attn_implementation": attention(family)}
    return auto_class(family).from_config(config(family, **changes), **options).eval()


def states(prompts, site="mlp_input", pooling="last"):
    """The plain states of the default model, for prompts as text."""
    prompts = list(prompts)
    known = _KNOWN_STATES[site, pooling]
    by_length = defaultdict(dict)
    for prompt in prompts:
        if prompt not in known:
            ids = tokenizer()(prompt)["input_ids"]
            by_length[len(ids)][prompt] = ids
    for alike in by_length.values():
        found = states_of_equal_lengths(_default_model(), list(alike.values()), site, pooling)
        known.update(zip(alike, found, strict=True))
    return torch.stack([known[prompt] for prompt in prompts])


_KNOWN_STATES = defaultdict(dict)  # By site and pooling, and then by prompt.
_default_model = cache(model)


def save(folder, family="llama", seed=0, **changes):
    model(family, seed, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
