"""All that is settled about the states before the weights load: the prompts and the cache's key."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from cd_lightning.data.template import Template
from cd_lightning.llm import architecture
from cd_lightning.llm.borrowed import BorrowedLlm
from cd_lightning.llm.cache import StateCache, StateSpec
from cd_lightning.llm.extraction import Extractor
from cd_lightning.llm.options import LlmOptions, TokenIds
from cd_lightning.llm.origin import Origin, StoredLlm
from cd_lightning.llm.prompts import Prompter, Prompts, Texts

# Its tokens tell tokenizers apart, in a fraction of the time that their vocabularies would take.
_TOKENIZER_TRIAL = "The City of Köln isn't in 日本: 1,234.5% true?\n  Yes."


@dataclass(frozen=True)
class StatePlan:
    """`width` is the one that the states are expected to have. `tokenizer` is a fingerprint."""

    origin: Origin
    cache: StateCache
    width: int
    prompts: Prompts
    tokenizer: str

    def extractor(self, device: torch.device, memory: float) -> Extractor:
        return Extractor(self.origin, self.cache, self.width, device, memory)

    def down_to(self, layer: int) -> "StatePlan":
        spec = replace(self.cache.spec, layers=layer + 1)
        return replace(self, cache=StateCache(self.cache.root, spec))


def plan_states(
    options: LlmOptions, template: Template, texts: Sequence[Texts], device: torch.device
) -> StatePlan:
    """The quick checks come first, so that a mistake does not wait for the weights' download."""
    origin: Origin = StoredLlm(options) if options.model is None else BorrowedLlm(options)
    text, tokenizer = architecture.text_config(origin.config), origin.tokenizer()
    prompts = Prompter(tokenizer, text, template, options.chat_template, options.max_tokens)(texts)
    width = origin.site_width(options.site)
    spec = StateSpec(
        weights=origin.fingerprint(),
        dtype=origin.dtype(device),
        quantization=origin.quantization,
        site=options.site,
        pooling=options.pooling or ("mean" if architecture.is_encoder(origin.config) else "last"),
        layers=text.num_hidden_layers,
    )
    trial = tokens_fingerprint([tokenizer(_TOKENIZER_TRIAL, verbose=False)["input_ids"]])
    return StatePlan(origin, StateCache(options.cache_dir, spec), width, prompts, trial)


def tokens_fingerprint(prompts: Iterable[TokenIds]) -> str:
    digest = hashlib.sha256()
    for ids in prompts:
        digest.update(np.array([len(ids), *ids], dtype="<u4").tobytes())
    return digest.hexdigest()
