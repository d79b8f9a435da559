"""Conversations as text, by the model's chat template, and where a turn lies in that text."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from cd_lightning.config.errors import InputError, described
from cd_lightning.config.wording import listed
from cd_lightning.data.conversations import Message

# Some chat templates print today's date, which would change the states every day. This is the date
# that Llama 3's templates fall back on.
CHAT_DATE = datetime(2024, 7, 26)
# As a macro, since transformers passes no function into a template.
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format | replace('%-', '%')"
_FIXED_CLOCK += "".join(f" | replace('%{c}', '{CHAT_DATE:%{c}}')" for c in "aAbBdDeFHImMpSTyY")
_FIXED_CLOCK += " }}{% endmacro %}\n"
_STAND_IN = "\U000f0000"  # Of private use, and so in no text.
_CURE = "Leave out --data.chat_template, and write the chat's markers into --data.template"


class ChatTemplate:
    """A tokenizer's chat template. It `has_rewritten` once it has dropped or changed a turn."""

    def __init__(self, tokenizer: Any, for_conversations: bool) -> None:
        if not tokenizer.chat_template:
            cure = (
                "Conversations need"
                if for_conversations
                else "Leave out --data.chat_template, or pass"
            )
            raise InputError(
                f"The LLM's tokenizer has no chat template. {cure} an instruction-tuned --data.llm."
            )
        self._tokenizer, self.has_rewritten = tokenizer, False
        self._cure = "Mend the conversations' roles, or pass another --data.llm"
        self._cure = self._cure if for_conversations else _CURE

    def text(self, messages: Sequence[Message]) -> str:
        """Unless the assistant has the last word, it ends where its answer would begin."""
        text = self._rendered(messages)
        kept = [each["content"].strip() in text for each in messages if each["content"].strip()]
        # A template for images and text may expect a list of parts, and drop a plain string.
        if kept and not any(kept):
            raise InputError(f"The LLM's chat template drops or changes the prompt. {self._cure}.")
        self.has_rewritten |= not all(kept)
        return text

    def place(self, messages: Sequence[Message], turn: int, text: str) -> tuple[int, int] | None:
        """The characters of `text` that a turn's content became, if it was kept.

        They are what changes with the content, which may have been trimmed, or stand in two turns.
        """
        others = [*messages[:turn], messages[turn] | {"content": _STAND_IN}, *messages[turn + 1 :]]
        if _STAND_IN not in (changed := self._rendered(others)):
            return None
        start = _in_common(text, changed)
        stop = len(text) - _in_common(text[start:][::-1], changed[start:][::-1])
        return start, stop

    def _rendered(self, messages: Sequence[Message]) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                tokenize=False,
                chat_template=_FIXED_CLOCK + self._tokenizer.get_chat_template(),
            )
        except Exception as error:  # A template may raise whatever it likes.
            roles = listed(each["role"] for each in messages)
            raise InputError(
                f"The LLM's chat template failed: {described(error)}, on the turns {roles}. "
                f"{self._cure}."
            ) from error
        return text


def _in_common(first: str, second: str) -> int:
    """How many characters both begin with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
