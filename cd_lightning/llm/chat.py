"""Renders conversations with the model's chat template, and finds a turn in the rendered text."""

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
# Overrides the templates' `strftime_now`. It is a macro, since transformers passes no function in.
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format | replace('%-', '%')"
_FIXED_CLOCK += "".join(f" | replace('%{c}', '{CHAT_DATE:%{c}}')" for c in "aAbBdDeFHImMpSTyY")
_FIXED_CLOCK += " }}{% endmacro %}\n"
_PLACEHOLDER = "\U000f0000"  # A private-use character, which no real text has.


class ChatTemplate:
    """A tokenizer's chat template.

    With `has_answers`, a final turn of the assistant is left open, so that an answer continues it.

    Attributes:
        has_rewritten: Whether the template has dropped or changed any turn so far.
    """

    def __init__(self, tokenizer: Any, for_conversations: bool, has_answers: bool = False) -> None:
        if not tokenizer.chat_template:
            if for_conversations:
                advice = "Conversations need"
            else:
                advice = "Leave out --data.chat_template, or pass"
            raise InputError(
                f"The LLM's tokenizer has no chat template. {advice} an instruction-tuned "
                "--data.llm."
            )
        self._tokenizer = tokenizer
        self._has_answers = has_answers
        self.has_rewritten = False
        if for_conversations:
            self._advice = "Mend the conversations' roles, or pass another --data.llm"
        else:
            self._advice = (
                "Leave out --data.chat_template, and write the chat's markers into --data.template"
            )

    def text(self, messages: Sequence[Message]) -> str:
        """Renders a conversation. Unless the assistant spoke last, it ends where a reply begins."""
        text = self._rendered(messages)
        contents = [each["content"].strip() for each in messages]
        is_kept = [content in text for content in contents if content]
        # A template for images and text may expect a list of parts, and drop a plain string.
        if is_kept and not any(is_kept):
            raise InputError(
                f"The LLM's chat template drops or changes the prompt. {self._advice}."
            )
        for message in messages:
            for call in message.get("tool_calls", ()):
                is_kept.append(str(call["function"].get("name", "")) in text)
        self.has_rewritten |= not all(is_kept)
        return text

    def place(self, messages: Sequence[Message], turn: int, text: str) -> tuple[int, int] | None:
        """The start and stop of a turn's content in the rendered `text`. None if it was dropped.

        The turn is rendered again with a placeholder, to see which characters change. A search
        would not do, since the content may have been trimmed, or may occur in two turns.
        """
        with_placeholder = list(messages)
        with_placeholder[turn] = messages[turn] | {"content": _PLACEHOLDER}
        changed = self._rendered(with_placeholder)
        if _PLACEHOLDER not in changed:
            return None
        start = shared_length(text, changed)
        stop = len(text) - shared_length(text[start:][::-1], changed[start:][::-1])
        return start, stop

    def end_of_turn(self) -> int | None:
        """The special token that closes the assistant's turn, which a model's settings may lack."""
        turns: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": _PLACEHOLDER},
        ]
        after = self._rendered(turns).partition(_PLACEHOLDER)[2].lstrip()
        ids = self._tokenizer(after, add_special_tokens=False, verbose=False)["input_ids"]
        return ids[0] if ids and ids[0] in self._tokenizer.added_tokens_decoder else None

    def _rendered(self, messages: Sequence[Message]) -> str:
        tools = messages[0].get(TOOLS)
        messages = [{key: each[key] for key in each if key != TOOLS} for each in messages]
        last = messages[-1]
        is_open = self._has_answers and last["role"] == "assistant" and "tool_calls" not in last
        if is_open and not last["content"].strip():
            messages = messages[:-1]
            is_open = False
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                continue_final_message=is_open,
                tokenize=False,
                chat_template=_FIXED_CLOCK + self._tokenizer.get_chat_template(tools=tools),
            )
        except Exception as error:  # A template may raise whatever it likes.
            roles = listed(each["role"] for each in messages)
            raise InputError(
                f"The LLM's chat template failed: {described(error)}, on the turns {roles}. "
                f"{self._advice}."
            ) from error
        return text
