"""What every LLM offers a run, whether it lies in files or is in memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import picked
from cd_lightning.config.settings import DataSettings, RecordedSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.examples import Mark
from cd_lightning.data.template import Template
from cd_lightning.llm.architecture import context_length, is_encoder, text_config
from cd_lightning.llm.drafts import Texts
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.prompts import Prompts, PromptTokenizer, tokens_fingerprint
from cd_lightning.llm.token_ids import TokenIds

# Its tokens tell tokenizers apart, in a fraction of the time that their vocabularies would take.
_TOKENIZER_TRIAL = "The City of Köln isn't in 日本: 1,234.5% true?\n  Yes."


class Llm(ABC):
    """An LLM with its tokenizer, of which much can be asked before any weights are loaded.

    Attributes:
        settings: With the name, revision, dtype, pooling and length limit as they will be used.
        config: That of the whole model.
        owns_weights: Whether they are loaded for the run, and so can be freed after it.
    """

    owns_weights = True

    def __init__(
        self, settings: DataSettings, config: Any, tokenizer: Any, device: torch.device, **own: Any
    ) -> None:
        self.config, self.tokenizer, self.device = config, tokenizer, device
        self.is_causal = not is_encoder(config)
        self._text = text_config(config)
        if settings.answers and not self.is_causal:
            raise InputError(
                f"{own.get('llm', settings.llm)} is an encoder, which gives no next token. Leave "
                "out --data.answers, or pass a decoder as --data.llm."
            )
        self.n_layers: int = self._text.num_hidden_layers
        self.notices: list[Notice] = []
        self.settings = picked(
            RecordedSettings,
            settings,
            pooling=settings.pooling or ("last" if self.is_causal else "mean"),
            special_tokens=settings.special_tokens or "standard",
            max_tokens=settings.max_tokens or context_length(self._text, tokenizer),
            **own,
        )

    def tokenize(
        self,
        template: Template,
        texts: Sequence[Texts],
        marks: Sequence[Mark | None] | None = None,
        answers: Sequence[Texts] | None = None,
    ) -> Prompts:
        arguments = (self.tokenizer, self._text, template, self.settings, self.is_causal)
        return PromptTokenizer(*arguments, has_answers=answers is not None)(texts, marks, answers)

    def marked(self, ids: TokenIds, read: Sequence[int]) -> str:
        """A prompt on one line, with brackets around the tokens that are read."""
        parts = (ids[: read[0]], ids[read[0] : read[-1] + 1], ids[read[-1] + 1 :])
        before, inside, after = (self.tokenizer.decode(each) for each in parts)
        before = before if len(before) <= 40 else f"...{before[-37:]}"
        inside = inside if len(inside) <= 40 else f"{inside[:18]}...{inside[-19:]}"
        return f"{shown(before)}[[{shown(inside)}]]{shown(after, 24)}"

    def tokenizer_fingerprint(self) -> str:
        return tokens_fingerprint([self.tokenizer(_TOKENIZER_TRIAL, verbose=False)["input_ids"]])

    def head_fingerprint(self) -> str:
        """A hash of whatever changes the answers' scores, and is not in `fingerprint`."""
        return ""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the weights, and of whatever else in the model changes its states."""

    @abstractmethod
    def site_width(self) -> int:
        """The width that the states are expected to have. A wrong site is refused."""

    @abstractmethod
    def n_parameters(self) -> int | None:
        """The text tower's, if they can be counted."""

    @abstractmethod
    def loaded(self) -> AbstractContextManager[LoadedLlm]:
        """The model, ready to run while the context lasts. With answers, it has its head."""
