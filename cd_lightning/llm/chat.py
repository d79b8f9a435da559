"""Conversations as text, by the model's chat template, and where a turn lies in that text."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from cd_lightning.config.errors import InputError, described
from cd_lightning.config.wording import listed
from cd_lightning.data.conversations import TOOLS, Message
from cd_lightning.llm.token_ids import shared_length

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
    """A tokenizer's chat template. It `has_rewritten` once it has dropped or changed a turn.

    If an answer is to follow, a last turn of the assistant's is left open.
    """

    def __init__(self, tokenizer: Any, for_conversations: bool, has_answers: bool = False) -> None:
        self._has_answers = has_answers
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
        calls = (call for each in messages for call in each.get("tool_calls", ()))
        kept += [str(call["function"].get("name", "")) in text for call in calls]
        self.has_rewritten |= not all(kept)
        return text

    def place(self, messages: Sequence[Message], turn: int, text: str) -> tuple[int, int] | None:
        """The characters of `text` that a turn's content became, if it was kept.

        They are what changes with the content, which may have been trimmed, or stand in two turns.
        """
        others = [*messages[:turn], messages[turn] | {"content": _STAND_IN}, *messages[turn + 1 :]]
        if _STAND_IN not in (changed := self._rendered(others)):
            return None
        start = shared_length(text, changed)
        stop = len(text) - shared_length(text[start:][::-1], changed[start:][::-1])
        return start, stop

    def _rendered(self, messages: Sequence[Message]) -> str:
        tools = messages[0].get(TOOLS)
        messages = [{key: each[key] for key in each if key != TOOLS} for each in messages]
        last = messages[-1]
        goes_on = self._has_answers and last["role"] == "assistant" and "tool_calls" not in last
        if goes_on and not last["content"].strip():
            messages, goes_on = messages[:-1], False
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                continue_final_message=goes_on,
                tokenize=False,
                chat_template=_FIXED_CLOCK + self._tokenizer.get_chat_template(tools=tools),
            )
        except Exception as error:  # A template may raise whatever it likes.
            roles = listed(each["role"] for each in messages)
            raise InputError(
                f"The LLM's chat template failed: {described(error)}, on the turns {roles}. "
                f"{self._cure}."
            ) from error
        return text
