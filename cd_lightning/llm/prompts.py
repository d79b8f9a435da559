"""From texts to token ids: the template, the chat template, and cuts to fit the context."""

import copy
import hashlib
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from cd_lightning.config.errors import InputError, Notice, described
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.template import Template
from cd_lightning.llm.architecture import context_length, runs_past_context
from cd_lightning.llm.special_tokens import SpecialTokens

TokenIds = tuple[int, ...]
Texts = tuple[str, ...]
"""A row's texts, one for each field of the template."""

TEXTS_AT_ONCE = 256  # The tokenizer keeps about 100 bytes per token while it works.
# Some chat templates print today's date, which would change the states every day. This is the date
# that Llama 3's templates fall back on.
CHAT_DATE = datetime(2024, 7, 26)
# As a macro, since transformers passes no function into a template.
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format | replace('%-', '%')"
_FIXED_CLOCK += "".join(f" | replace('%{c}', '{CHAT_DATE:%{c}}')" for c in "aAbBdDeFHImMpSTyY")
_FIXED_CLOCK += " }}{% endmacro %}\n"


@dataclass(frozen=True)
class Prompts:
    """Each row's prompt as token ids. `texts` are as they went in, `n_cut` of them cut."""

    texts: list[Texts]
    ids: list[TokenIds]
    n_cut: int
    notices: list[Notice]


def private_copy(tokenizer: Any) -> Any:
    """A user's tokenizer, or a copy if it has padding or truncation, which a call would reset."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    has_settings = backend is not None and (backend.padding or backend.truncation)
    return copy.deepcopy(tokenizer) if has_settings else tokenizer


class PromptTokenizer:
    """Turns rows' texts into prompts of token ids. `config` is the text tower's."""

    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        template: Template,
        settings: RecordedSettings,
        causal: bool = True,
    ) -> None:
        self._tokenizer, self._config, self._template = tokenizer, config, template
        self._chat, max_tokens = settings.chat_template, settings.max_tokens
        self._context = context_length(config, tokenizer)
        self._limit = max_tokens or self._context
        self._shared: dict[int, int] = {}
        mode, self._is_thinking = settings.special_tokens or "standard", False
        self._special = SpecialTokens(tokenizer, mode, causal, self._chat)
        if self._chat and not tokenizer.chat_template:
            raise InputError(
                "The LLM's tokenizer has no chat template. Leave out --data.chat_template, or "
                "pass an instruction-tuned --data.llm."
            )
        if self._beyond_context(self._limit or 0) and not runs_past_context(config):
            raise InputError(
                f"--data.max_tokens is {max_tokens}, but the LLM has only {self._context} "
                "positions. Pass that many or fewer."
            )

    def __call__(self, texts: Sequence[Texts]) -> Prompts:
        kept: list[Texts] = []
        ids: list[TokenIds] = []
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            some_texts, some_ids = self._fitted(texts[start : start + TEXTS_AT_ONCE])
            kept += some_texts
            ids += some_ids
        if not all(ids):
            raise InputError(
                f'The prompt "{shown(self._template.render(kept[ids.index(())]))}" has no tokens, '
                "and so no state. Leave it out, or add words to --data.template."
            )
        if max(self._shared) >= self._config.vocab_size:
            raise InputError(
                "The tokenizer does not belong to the model: it gives ids past the model's "
                "vocabulary. Save the model's own tokenizer beside its weights."
            )
        n_cut = sum(short != whole for short, whole in zip(kept, texts, strict=True))
        notices = self._notices(ids, n_cut) + self._special.notices(kept, self._shared)
        return Prompts(kept, ids, n_cut, notices)

    def _tokenize(self, texts: Sequence[Texts]) -> list[TokenIds]:
        """Tokenizes whole prompts, since tokens merge across the seam between template and text."""
        prompts = list(map(self._template.render, texts))
        prompts = self._as_chats(prompts) if self._chat else prompts
        self._is_thinking |= any(p.rfind("<think>") > p.rfind("</think>") for p in prompts)
        encoded = self._tokenizer(
            prompts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        whole = (self._special.around(ids)[0] for ids in encoded["input_ids"])
        # One object per id, and not per token, takes a fifth of the memory.
        return [tuple(map(self._shared.setdefault, ids, ids)) for ids in whole]

    def _as_chats(self, prompts: Sequence[str]) -> list[str]:
        try:
            chats: list[str] = self._tokenizer.apply_chat_template(
                [[{"role": "user", "content": prompt}] for prompt in prompts],
                add_generation_prompt=True,
                tokenize=False,
                chat_template=_FIXED_CLOCK + self._tokenizer.get_chat_template(),
            )
        except Exception as error:  # A template may raise whatever it likes.
            raise InputError(
                f"The LLM's chat template failed: {described(error)}. Leave out "
                "--data.chat_template, and write the chat's markers into --data.template."
            ) from error
        # A template for images and text may expect a list of parts, and drop a plain string.
        if any(prompt.strip() not in chat for prompt, chat in zip(prompts, chats, strict=True)):
            raise InputError(
                "The LLM's chat template drops or changes the prompt. Leave out "
                "--data.chat_template, and write the chat's markers into --data.template."
            )
        return chats

    def _fitted(self, texts: Sequence[Texts]) -> tuple[list[Texts], list[TokenIds]]:
        """Drops the texts' last tokens, and looks again, since the seam may now merge otherwise."""
        kept, ids, limit = list(texts), self._tokenize(texts), self._limit or math.inf
        while long := [row for row, each in enumerate(ids) if len(each) > limit]:
            ends = iter(self._token_ends([text for row in long for text in kept[row]]))
            for row in long:
                own = [next(ends) for _ in kept[row]]
                kept[row] = self._cut(kept[row], own, int(len(ids[row]) - limit))
            for row, each in zip(long, self._tokenize([kept[row] for row in long]), strict=True):
                ids[row] = each
        return kept, ids

    def _cut(self, texts: Texts, ends: list[list[int]], excess: int) -> Texts:
        """The longest texts, down to one length at which `excess` tokens are gone."""
        uses = [self._template.slots.count(field) for field in range(len(texts))]

        def fits(length: int) -> bool:
            gone = (use * max(0, len(own) - length) for use, own in zip(uses, ends, strict=True))
            return sum(gone) >= excess

        too_long = bisect_left(
            range(max(map(len, ends))), True, key=lambda length: not fits(length)
        )
        length, cut = max(1, too_long - 1), []
        for text, own in zip(texts, ends, strict=True):
            # Several tokens may make up one character, and then end in the same place.
            shorter = [end for end in own if 0 < end < len(text)]
            keeps_all = len(own) <= length or not shorter
            cut.append(text if keeps_all else text[: shorter[min(length, len(shorter)) - 1]])
        if tuple(cut) == texts:
            raise InputError(
                f"In {self._limit} tokens the template leaves no room for the text. "
                "Raise --data.max_tokens, or shorten --data.template."
            )
        return tuple(cut)

    def _token_ends(self, texts: list[str]) -> list[list[int]]:
        """In characters. If the tokenizer does not say, its tokens count as equally long."""
        fast = getattr(self._tokenizer, "is_fast", False)
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_offsets_mapping=fast, verbose=False
        )
        if fast:
            return [[end for _, end in spans] for spans in encoded["offset_mapping"]]
        return [
            [math.ceil(len(text) * (place + 1) / len(ids)) for place in range(len(ids))]
            for text, ids in zip(texts, encoded["input_ids"], strict=True)
        ]

    def _beyond_context(self, length: int) -> bool:
        return self._context is not None and length > self._context

    def _notices(self, ids: Sequence[TokenIds], n_cut: int) -> list[Notice]:
        notices = []
        if self._is_thinking:
            message = (
                "Prompts end inside <think>, so the last token is where the LLM begins to reason, "
                "and not where it answers. To read there, write the chat's markers and a closed "
                "<think></think> into --data.template, without --data.chat_template."
            )
            notices.append(Notice("inside_think", message))
        if n_cut:
            message = (
                f"{n_cut:,} of {len(ids):,} texts were cut at their end, to fit their prompts into "
                f"{self._limit:,} tokens. The template is whole."
            )
            notices.append(Notice("truncated", message))
        if beyond := sum(self._beyond_context(len(each)) for each in ids):
            message = (
                f"{beyond:,} of {len(ids):,} prompts are longer than the {self._context:,} tokens "
                "that the LLM was trained for. Leave out --data.max_tokens to cut them there."
            )
            notices.append(Notice("beyond_context", message))
        return notices


def tokens_fingerprint(prompts: Iterable[TokenIds]) -> str:
    digest = hashlib.sha256()
    for ids in prompts:
        digest.update(np.array([len(ids), *ids], dtype="<u4").tobytes())
    return digest.hexdigest()
