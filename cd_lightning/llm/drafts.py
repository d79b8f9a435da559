"""A row on its way to a prompt: its texts, which may be cut, and the characters of its span."""

import json
from dataclasses import dataclass, field, replace
from typing import Self

from cd_lightning.data.conversations import ROLES, TOOLS, Message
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

    Attributes:
        whole: The texts before any was cut.
        dropped: The turns that were dropped to make room. Their texts are empty.
    """

    template: Template
    chat: ChatTemplate | None
    turns: list[Message]
    whole: Texts
    texts: Texts
    dropped: range = range(0)
    _turn_places: dict[int, tuple[Place, int] | None] = field(default_factory=dict, init=False)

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

    def shorter_histories(self) -> list[range]:
        """Ever more of the oldest turns: from after any system prompt up to a turn of the user."""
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
            return is_open and self.texts[-1] != self.whole[-1]
        last = self.template.slots[-1]
        return not self.template.parts[-1].strip() and self.texts[last] != self.whole[last]

    def text(self) -> str:
        return self.chat.text(self._messages()) if self.chat else self.template.render(self.texts)

    def place(self, span: str, mark: Mark | None, text: str) -> Place | str:
        """The span's characters in the prompt's `text`, or why it has none."""
        if mark is None and span in ROLES and (self.turns or span not in self.template.fields):
            return self._of_role(span, text)
        if mark is None:
            number = self.template.fields.index(span)
            mark = Mark(number, 0, len(self.whole[number]))
        if not self.whole[mark.field][mark.start : mark.stop].strip():
            return MISSING
        if mark.stop > len(self.texts[mark.field]):
            return CUT_OFF
        shift = 0
        if not self.turns:
            slots = zip(self.template.slots, self.template.places(self.texts), strict=True)
            shift, _ = dict(slots)[mark.field]  # A field's last slot.
        if self.chat is None:
            return mark.start + shift, mark.stop + shift
        if (found := self._turn_place(mark.field if self.turns else 0, text)) is None:
            return MISSING
        (first, last), start = found
        return max(first, start + shift + mark.start), min(last, start + shift + mark.stop)

    def _messages(self) -> list[Message]:
        if not self.turns:
            return [{"role": "user", "content": self.template.render(self.texts)}]
        turns = enumerate(zip(self.turns, self.texts, strict=True))
        kept = [turn | {"content": text} for at, (turn, text) in turns if at not in self.dropped]
        if TOOLS in self.turns[0]:
            kept[0][TOOLS] = self.turns[0][TOOLS]
        return kept

    def _among_kept(self, turn: int) -> int:
        return turn - len(self.dropped) if turn >= self.dropped.stop else turn

    def _turn_place(self, turn: int, text: str) -> tuple[Place, int] | None:
        """A turn's characters in `text`, and where it would begin had it not been trimmed."""
        if turn not in self._turn_places:
            assert self.chat is not None
            messages = self._messages()
            number = self._among_kept(turn)
            content = messages[number]["content"]
            self._turn_places[turn] = None
            around = self.chat.place(messages, number, text)
            if around is not None and (at := text.find(content.strip(), *around)) >= 0:
                self._turn_places[turn] = around, at - (len(content) - len(content.lstrip()))
        return self._turn_places[turn]

    def _of_role(self, role: str, text: str) -> Place | str:
        roles = [each["role"] for each in self.turns] or ["user"]
        turn = max((at for at, each in enumerate(roles) if each == role), default=None)
        if turn is None or self.chat is None:
            return MISSING
        own = slice(turn, turn + 1) if self.turns else slice(None)
        if self.texts[own] != self.whole[own]:
            return CUT_OFF
        messages = self._messages()
        number = self._among_kept(turn)
        if turn in self.dropped or not messages[number]["content"].strip():
            return MISSING
        return self.chat.place(messages, number, text) or MISSING
