"""The interface that a run needs of an LLM, whether it is saved in files or already in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DEFAULT_NEW_TOKENS, WHOLE_PROMPT
from cd_lightning.config.wording import shown
from cd_lightning.data.examples import Mark
from cd_lightning.data.template import Template
from cd_lightning.llm.architecture import context_length, ignores_soft_cap, is_encoder, text_config
from cd_lightning.llm.drafts import ChatTemplate, Texts
from cd_lightning.llm.generation.endings import LINE_END, Ending
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.prompts import Prompts, PromptTokenizer, tokens_fingerprint
from cd_lightning.llm.settings import LlmSettings
from cd_lightning.llm.special_tokens import SpecialTokens
from cd_lightning.llm.token_ids import TokenIds

# This text's tokens tell tokenizers apart, far faster than a hash of the vocabulary would.
_TOKENIZER_TRIAL = "The City of Köln isn't in 日本: 1,234.5% true?\n  Yes."


class Llm(ABC):
    """An LLM with its tokenizer. Only `loaded` loads weights, so a run can be planned without them.

    Attributes:
        settings: The settings as they will be used, with the name, revision, dtype, pooling and
            length limit resolved. Subclasses pass the ones that they resolve as keywords.
        config: The configuration of the whole model, and not only of its text tower.
        owns_weights: Whether the weights are loaded for the run, and so can be freed after it.
        weights_device: Where the LLM computes, or None if a device map decides that.
        is_kept: Whether weights that have been loaded stay loaded, until `release`.
        faults: The batching strategies that proved wrong on any rank.
    """

    owns_weights = True
    is_kept = False
    weights_device: torch.device | None

    def __init__(
        self,
        settings: LlmSettings,
        config: Any,
        tokenizer: Any,
        device: torch.device,
        **resolved: Any,
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.device = device
        self.is_causal = not is_encoder(config)
        self._text_config = text_config(config)
        self.n_layers: int = self._text_config.num_hidden_layers
        self.notices: list[Notice] = []
        self.faults: dict[str, str] = {}
        self.settings = replace(
            settings,
            pooling=settings.pooling or ("last" if self.is_causal else "mean"),
            special_tokens=settings.special_tokens or "standard",
            max_tokens=settings.max_tokens or context_length(self._text_config, tokenizer),
            max_new_tokens=settings.max_new_tokens or DEFAULT_NEW_TOKENS,
            **resolved,
        )

    def tokenize(
        self,
        template: Template,
        texts: Sequence[Texts],
        marks: Sequence[Mark | None] | None = None,
        answers: Sequence[Texts] | None = None,
        span: str = WHOLE_PROMPT,
        response_tokens: int = 0,
    ) -> Prompts:
        """The rows' prompts, with room in the context for their `answers` or for a response."""
        is_open = answers is not None or response_tokens > 0
        tokenizer = self.prompt_tokenizer(template, is_open)
        return tokenizer(texts, marks, answers, span, response_tokens)

    def prompt_tokenizer(self, template: Template, is_open: bool) -> PromptTokenizer:
        """With `is_open`, a conversation's last turn is one that the assistant goes on with."""
        settings = self.settings
        is_chat = settings.chat_template
        arguments = settings.chat_arguments
        chat = None
        if is_chat:
            chat = ChatTemplate(self.tokenizer, template.is_conversation, is_open, arguments)
        elif arguments:
            raise InputError("--data.chat_arguments needs --data.chat_template true.")
        special = SpecialTokens(self.tokenizer, settings.special_tokens, self.is_causal, is_chat)
        return PromptTokenizer(
            self.tokenizer, self._text_config, template, chat, special, settings.max_tokens
        )

    def prompt_preview(self, ids: TokenIds, read: Sequence[int]) -> str:
        """A prompt on one line, with brackets around the tokens that are read."""
        start = read[0]
        stop = read[-1] + 1
        before = self.tokenizer.decode(ids[:start])
        inside = self.tokenizer.decode(ids[start:stop])
        after = self.tokenizer.decode(ids[stop:])
        if len(before) > 40:
            before = f"...{before[-37:]}"
        if len(inside) > 40:
            inside = f"{inside[:18]}...{inside[-19:]}"
        return f"{shown(before)}[[{shown(inside)}]]{shown(after, 24)}"

    def tokenizer_fingerprint(self) -> str:
        return tokens_fingerprint([self.tokenizer(_TOKENIZER_TRIAL, verbose=False)["input_ids"]])

    def ending(self, stops: Sequence[str] | None) -> Ending:
        """The rule by which responses end. Without `stops`, a line end does it outside a chat."""
        is_chat = self.settings.chat_template
        sources = (self.tokenizer, self._text_config, self.generation_config())
        named = [getattr(each, "eos_token_id", None) for each in sources]
        if is_chat:
            named.append(ChatTemplate(self.tokenizer, for_conversations=False).end_of_turn())
        lists = (each if isinstance(each, list | tuple) else [each] for each in named)
        tokens = {token for own in lists for token in own if token is not None}
        usual = () if is_chat else LINE_END
        return Ending(self.tokenizer, tokens, usual if stops is None else stops)

    @contextmanager
    def loaded(self) -> Iterator[LoadedLlm]:
        """The model, ready to run while the context lasts. It has its head if the run needs it."""
        with self.kept(), self._ready() as llm:
            llm.check_results.faults |= self.faults
            llm.notices = []
            own_attention = llm.text._attn_implementation
            try:
                if ignores_soft_cap(llm.text):  # As transformers 5.17 would run Gemma 2.
                    llm.text._attn_implementation = "eager"
                yield llm
            finally:
                llm.text._attn_implementation = own_attention

    def restores_soft_cap(self) -> bool:
        """Whether `loaded` changes the model's attention, so that it has its soft cap."""
        return ignores_soft_cap(self._text_config)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """A context in which the weights are loaded at most once."""
        was_kept = self.is_kept
        self.is_kept = True
        try:
            yield
        finally:
            if not was_kept:
                self.release()

    def release(self) -> None:
        """Frees the weights that were kept."""
        self.is_kept = False

    def head_fingerprint(self) -> str:
        """A hash of whatever changes the answers' scores, and is not in `fingerprint`."""
        return ""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the weights, and of whatever else in the model changes its states."""

    @abstractmethod
    def generation_config(self) -> Any:
        """The model's own settings for `generate`, or None. Only their end tokens are used."""

    @abstractmethod
    def site_width(self) -> int:
        """The width that the states are expected to have. An unknown site is refused."""

    @abstractmethod
    def n_parameters(self) -> int | None:
        """The number of parameters in the text tower, or None if they cannot be counted."""

    @abstractmethod
    def _ready(self) -> AbstractContextManager[LoadedLlm]:
        """The model, loaded if need be, and in evaluation mode."""
