"""Tiny random models of real architectures, and a tokenizer for them."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from cd_lightning.data import geography
from cd_lightning.data.catalogue import CATALOGUE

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
FAMILIES = {
    "llama": _GATED,
    "gemma": {**_GATED, "head_dim": 8},
    "gemma2": {**_GATED, "head_dim": 8, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "qwen2": _GATED,
    "mistral": _GATED,
    "olmo2": _GATED,
    "phi3": _GATED,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.15},
    "bloom": {},
    "lfm2": {**_GATED, "layer_types": ["conv", "full_attention", "conv"]},
}


@cache
def tokenizer():
    """Byte-level BPE that starts each prompt with a BOS, and pads with its EOS."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    texts = [row["statement"] for row in geography.statements(geography.TABLE)]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<eos>", "<bos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts + 50 * [each.template for each in CATALOGUE.values()], trainer)
    bpe.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>"
    )


def model(family="llama", seed=0, **changes):
    config = transformers.AutoConfig.for_model(family, **{**_SIZES, **FAMILIES[family], **changes})
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, family="llama", seed=0, **changes):
    model(family, seed, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
