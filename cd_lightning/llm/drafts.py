"""A row on its way to a prompt: its texts, which may be cut, and the characters of its span."""

import json
from dataclasses import dataclass, replace
from typing import Self

from cd_lightning.data.conversations import ROLES, Message
from cd_lightning.data.examples import Mark
from cd_lightning.data.template import Template
from cd_lightning.llm.chat import ChatTemplate

Texts = tuple[str, ...]
"""A row's texts, one for each field of the template."""
Place = tuple[int, int]
MISSING, CUT_OFF = "whose span is empty or not in the prompt", "whose span was cut off"


@dataclass(frozen=True)
class Draft:
    """`texts` fill the template's fields, or are the contents of a conversation's `turns`.

    `whole` are the texts before any was cut.
    """

    template: Template
    chat: ChatTemplate | None
    turns: list[Message]
    whole: Texts
    texts: Texts

    @classmethod
    def of(cls, texts: Texts, template: Template, chat: ChatTemplate | None) -> Self:
        turns = json.loads(texts[0]) if template.is_conversation else []
        texts = tuple(each["content"] for each in turns) or texts
        return cls(template, chat, turns, texts, texts)

    def uses(self, field: int) -> int:
        """How often a text stands in the prompt."""
        return 1 if self.turns else self.template.slots.count(field)

    def cut_to(self, texts: Texts) -> Self:
        return replace(self, texts=texts)

    def text(self) -> str:
        return self.chat.text(self._messages()) if self.chat else self.template.render(self.texts)

    def place(self, span: str, mark: Mark, text: str) -> Place | str:
        """The span's characters in the prompt's `text`, or why it has none."""
        if mark is None and span in ROLES and (self.turns or span not in self.template.fields):
            return self._of_role(span, text)
        found = self._in_turns(str(mark)) if self.turns else self._in_template(span, mark)
        if isinstance(found, str):
            return found
        turn, (start, stop) = found
        if self.chat is None:
            return start, stop
        # The chat template may have trimmed the turn.
        content, around = (
            self._messages()[turn]["content"],
            self.chat.place(self._messages(), turn, text),
        )
        if around is None or (at := text.find(content.strip(), *around)) < 0:
            return MISSING
        shift = at - (len(content) - len(content.lstrip()))
        return max(around[0], start + shift), min(around[1], stop + shift)

    def _messages(self) -> list[Message]:
        if not self.turns:
            return [{"role": "user", "content": self.template.render(self.texts)}]
        return [turn | {"content": text} for turn, text in zip(self.turns, self.texts, strict=True)]

    def _of_role(self, role: str, text: str) -> Place | str:
        messages = self._messages()
        turn = max((at for at, each in enumerate(messages) if each["role"] == role), default=None)
        if turn is None or self.chat is None or not messages[turn]["content"].strip():
            return MISSING
        own = slice(turn, turn + 1) if self.turns else slice(None)
        if self.texts[own] != self.whole[own]:
            return CUT_OFF
        return self.chat.place(messages, turn, text) or MISSING

    def _in_turns(self, value: str) -> tuple[int, Place] | str:
        turn = max((at for at, each in enumerate(self.whole) if value in each), default=None)
        if turn is None or not value:
            return MISSING
        start = self.whole[turn].rindex(value)
        is_kept = start + len(value) <= len(self.texts[turn])
        return (turn, (start, start + len(value))) if is_kept else CUT_OFF

    def _in_template(self, span: str, mark: Mark) -> tuple[int, Place] | str:
        """It is found in the whole prompt, and then moved up by what was cut before it."""
        template, slots = self.template, self.template.places(self.whole)
        if isinstance(mark, str):
            start = template.render(self.whole).rfind(mark)
            stop = start + len(mark)
        else:
            field = 0 if mark else template.fields.index(span)
            start, stop = [at for at, n in zip(slots, template.slots, strict=True) if n == field][
                -1
            ]
            start, stop = (start + mark[0], start + mark[1]) if mark else (start, stop)
        if start < 0 or not template.render(self.whole)[start:stop].strip():
            return MISSING
        gone = [
            (begin + len(self.texts[n]), end)
            for (begin, end), n in zip(slots, template.slots, strict=True)
            if self.texts[n] != self.whole[n]
        ]
        if any(begin < stop and start < end for begin, end in gone):
            return CUT_OFF
        shift = sum(end - begin for begin, end in gone if end <= start)
        return 0, (start - shift, stop - shift)
