"""From prompts to token ids, with the checks that need no weights."""

from collections.abc import Sequence
from typing import Any

from cd_lightning.base.errors import InputError, Notice
from cd_lightning.llm.architecture import context_length, extrapolates

TokenIds = tuple[int, ...]


def tokenize(tokenizer: Any, prompts: Sequence[str]) -> list[TokenIds]:
    """Whole prompts, since tokens merge across the seam between template and text."""
    encoded = tokenizer(list(prompts), return_attention_mask=False, verbose=False)
    return [tuple(ids) for ids in encoded["input_ids"]]


def check_tokens(prompts: Sequence[TokenIds], config: Any) -> list[Notice]:
    if not all(prompts) or max(map(max, prompts)) >= config.vocab_size:
        raise InputError(
            "The tokenizer does not belong to the model: it gives a prompt no tokens, or ids past "
            "the model's vocabulary. Save the model's own tokenizer beside its weights."
        )
    context = context_length(config)
    too_long = [len(ids) for ids in prompts if context is not None and len(ids) > context]
    if not too_long:
        return []
    fact = (
        f"{len(too_long)} of {len(prompts)} prompts are longer than the LLM's context of "
        f"{context} tokens (the longest has {max(too_long)})."
    )
    if not extrapolates(config):
        raise InputError(f"{fact} Pass a --data.llm with a longer context.")
    return [Notice("beyond_context", f"{fact} It was not trained at such lengths.")]
