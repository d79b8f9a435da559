"""A row's prompt before it is tokenized: its texts, its chat template, and where its span lies."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import accumulate, chain
from typing import Any, Self

from cd_lightning.config.errors import InputError, described
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.conversations import ROLES, TOOLS, Message
from cd_lightning.data.examples import Mark
from cd_lightning.data.template import Template
from cd_lightning.llm.token_ids import shared_length

# Some chat templates print today's date, which would change the states every day. This is the date
# that Llama 3's templates fall back on.
CHAT_DATE = datetime(2024, 7, 26)
# Overrides the templates' `strftime_now`. It is a macro, since transformers passes no function in.
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format | replace('%-', '%')"
_FIXED_CLOCK += "".join(f" | replace('%{c}', '{CHAT_DATE:%{c}}')" for c in "aAbBdDeFHImMpSTyY")
_FIXED_CLOCK += " }}{% endmacro %}\n"
_PLACEHOLDER = "\U000f0000"  # A private-use character, which no real text has.
Texts = tuple[str, ...]
"""A row's texts, one for each field of the template."""
Place = tuple[int, int]
"""The start and stop of some characters in a prompt."""
# Reasons to leave a row out. Each is shown after a count of rows.
SPAN_MISSING = "whose span is empty or not in the prompt"
SPAN_CUT_OFF = "whose span was cut off"


class ChatTemplate:
    """A tokenizer's chat template.

    With `is_open`, a final turn of the assistant is left open, so that the LLM continues it.
    `arguments` are values for the template's own variables.

    Attributes:
        has_rewritten: Whether the template has dropped or changed any turn so far.
    """

    def __init__(
        self,
        tokenizer: Any,
        for_conversations: bool,
        is_open: bool = False,
        arguments: dict[str, Any] | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            if for_conversations:
                advice = "Conversations need"
            else:
                advice = "Leave out --data.chat_template, or pass"
            raise InputError(
                f"The LLM's tokenizer has no chat template. {advice} an instruction-tuned "
                "--data.llm."
            )
        self._arguments = arguments or {}
        for name in self._arguments:
            if name not in re.findall(r"\w+", str(tokenizer.chat_template)):
                raise InputError(
                    f'The LLM\'s chat template has no "{shown(name)}", so that would change '
                    "nothing. Check its spelling in --data.chat_arguments, or leave it out."
                )
        self._tokenizer = tokenizer
        self._is_open = is_open
        self.has_rewritten = False
        if for_conversations:
            self._advice = "Fix the conversations' roles, or pass another --data.llm"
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

    def place(self, messages: Sequence[Message], turn: int, text: str) -> Place | None:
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

    def places(self, messages: Sequence[Message], text: str) -> list[tuple[int, Place]]:
        """The `place` of every turn that has content and was kept, with the turn's number.

        Most templates only put marks between the contents, so that one rendering finds them all.
        """
        turns = [at for at, each in enumerate(messages) if each["content"].strip()]
        hollow = list(messages)
        for at in turns:
            hollow[at] = messages[at] | {"content": _PLACEHOLDER}
        *marks, end = self._rendered(hollow).split(_PLACEHOLDER)
        contents = [messages[at]["content"] for at in turns]
        for written in (contents, map(str.strip, contents)):
            parts = list(chain(*zip(marks, written, strict=False)))
            if len(marks) == len(turns) and "".join(parts) + end == text:
                edges = list(accumulate(map(len, parts)))
                return list(zip(turns, zip(edges[::2], edges[1::2], strict=True), strict=True))
        return [(at, place) for at in turns if (place := self.place(messages, at, text))]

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
        is_open = self._is_open and last["role"] == "assistant" and "tool_calls" not in last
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
                **self._arguments,
            )
        except Exception as error:  # A template may raise whatever it likes.
            roles = listed(each["role"] for each in messages)
            raise InputError(
                f"The LLM's chat template failed: {described(error)}, on the turns {roles}. "
                f"{self._advice}."
            ) from error
        return text


@dataclass(frozen=True)
class Draft:
    """One row's prompt as text, in a form that can be shortened and rendered again.

    Attributes:
        turns: The messages, if the row is a conversation. Otherwise empty.
        uncut: The texts before any was cut.
        texts: The values of the template's fields, or the contents of the turns.
        dropped: The turns that were dropped to make room. Their texts are empty.
    """

    template: Template
    chat: ChatTemplate | None
    turns: list[Message]
    uncut: Texts
    texts: Texts
    dropped: range = range(0)
    _turn_places: dict[int, tuple[Place, int] | None] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, texts: Texts, template: Template, chat: ChatTemplate | None) -> Self:
        turns = json.loads(texts[0]) if template.is_conversation else []
        texts = tuple(each["content"] for each in turns) or texts
        return cls(template, chat, turns, texts, texts)

    def occurrences(self, field: int) -> int:
        """How often a field's text occurs in the prompt."""
        return 1 if self.turns else self.template.slots.count(field)

    def droppable_turns(self) -> list[range]:
        """The ranges of oldest turns that could be dropped, from the shortest to the longest.

        Each starts after any system prompt, and stops before a turn of the user.
        """
        roles = [each["role"] for each in self.turns]
        first = next((at for at, role in enumerate(roles) if role != "system"), 0)
        return [range(first, at) for at in range(first + 1, len(roles)) if roles[at] == "user"]

    def without(self, turns: range) -> Self:
        texts = tuple("" if at in turns else text for at, text in enumerate(self.texts))
        return replace(self, texts=texts, dropped=turns)

    def lost_its_end(self) -> bool:
        """Whether a cut has taken the very end of the prompt, which an answer was to follow."""
        if self.chat is not None:
            is_open = bool(self.turns) and self.turns[-1]["role"] == "assistant"
            return is_open and self.texts[-1] != self.uncut[-1]
        last = self.template.slots[-1]
        return not self.template.parts[-1].strip() and self.texts[last] != self.uncut[last]

    def text(self) -> str:
        return self.chat.text(self._messages()) if self.chat else self.template.render(self.texts)

    def place(self, span: str, mark: Mark | None, text: str) -> Place | str:
        """The span's characters in the prompt's `text`, or why it has none."""
        if mark is None and span in ROLES and (self.turns or span not in self.template.fields):
            return self._role_place(span, text)
        if mark is None:
            number = self.template.fields.index(span)
            mark = Mark(number, 0, len(self.uncut[number]))
        if not self.uncut[mark.field][mark.start : mark.stop].strip():
            return SPAN_MISSING
        if mark.stop > len(self.texts[mark.field]):
            return SPAN_CUT_OFF
        field_start = 0
        if not self.turns:
            slots = zip(self.template.slots, self.template.places(self.texts), strict=True)
            field_start, _ = dict(slots)[mark.field]  # Of a repeated field, the last occurrence.
        in_turn = field_start + mark.start, field_start + mark.stop
        found = self._in_prompt([in_turn], mark.field if self.turns else 0, text)
        return found[0] if found else SPAN_MISSING

    def slot_places(self, text: str) -> list[Place] | None:
        """The characters in the prompt's `text` of each of the template's slots, if it has them."""
        return self._in_prompt(self.template.places(self.texts), 0, text)

    def own_places(self, text: str) -> list[tuple[int, Place]]:
        """Where the uncut row's texts stand in `text`, each with its field's or turn's number."""
        if self.turns and self.chat:
            return self.chat.places(self.turns, text)
        return list(zip(self.template.slots, self.slot_places(text) or (), strict=False))

    def _in_prompt(self, places: list[Place], turn: int, text: str) -> list[Place] | None:
        """Turns places in a turn's content into places in `text`. None if the turn is not there."""
        if self.chat is None:
            return places
        if turn not in self._turn_places:
            self._turn_places[turn] = self._find_turn(turn, text)
        found = self._turn_places[turn]
        if found is None:
            return None
        (turn_start, turn_stop), shift = found
        return [(max(turn_start, shift + a), min(turn_stop, shift + b)) for a, b in places]

    def _messages(self) -> list[Message]:
        if not self.turns:
            return [{"role": "user", "content": self.template.render(self.texts)}]
        turns = enumerate(zip(self.turns, self.texts, strict=True))
        kept = [turn | {"content": text} for at, (turn, text) in turns if at not in self.dropped]
        if TOOLS in self.turns[0]:
            kept[0][TOOLS] = self.turns[0][TOOLS]
        return kept

    def _index_among_kept(self, turn: int) -> int:
        return turn - len(self.dropped) if turn >= self.dropped.stop else turn

    def _find_turn(self, turn: int, text: str) -> tuple[Place, int] | None:
        """A turn's characters in `text`, and where it would begin had it not been trimmed."""
        assert self.chat is not None
        messages = self._messages()
        number = self._index_among_kept(turn)
        content = messages[number]["content"]
        place = self.chat.place(messages, number, text)
        if place is None:
            return None
        start = text.find(content.strip(), *place)
        if start < 0:
            return None
        leading_spaces = len(content) - len(content.lstrip())
        return place, start - leading_spaces

    def _role_place(self, role: str, text: str) -> Place | str:
        """The characters of a role's last turn in `text`, or why it has none."""
        roles = [each["role"] for each in self.turns] or ["user"]
        turn = max((at for at, each in enumerate(roles) if each == role), default=None)
        if turn is None or self.chat is None:
            return SPAN_MISSING
        its_texts = slice(turn, turn + 1) if self.turns else slice(None)
        if self.texts[its_texts] != self.uncut[its_texts]:
            return SPAN_CUT_OFF
        messages = self._messages()
        number = self._index_among_kept(turn)
        if turn in self.dropped or not messages[number]["content"].strip():
            return SPAN_MISSING
        return self.chat.place(messages, number, text) or SPAN_MISSING
