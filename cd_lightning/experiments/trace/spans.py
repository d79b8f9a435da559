"""Cuts a prompt into the spans that a trace reads and patches."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

from cd_lightning.config.settings import WHOLE_PROMPT
from cd_lightning.config.wording import shown
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.examples import Example
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.template import TEXT, Template
from cd_lightning.llm.token_ids import TokenIds, shared_length
from cd_lightning.runs.plan import Plan

LAST_TOKEN = WHOLE_PROMPT
AROUND_DIFFERENCE = ("before", "difference", "after")


class SpanCutter:
    """Cuts prompts of one template into spans, in the order in which they stand.

    The spans are the template's fields, each stretch of fixed text around them, and the last token.
    If the only field is `{text}`, it is cut in three at the twins' difference.

    Args:
        is_blank: Whether a token is only whitespace. Such a one belongs to the field after it.

    Attributes:
        names: Those of all spans. A stretch is named by its text, in quotes.
    """

    def __init__(self, template: Template, is_chat: bool, is_blank: Callable[[int], bool]) -> None:
        self._is_blank = is_blank
        self._cuts_text = [template.fields[slot] for slot in template.slots] == [TEXT]
        self._has_opening = is_chat or bool(template.parts[0].strip())
        stretches = [f'"{shown(part.strip() or part, 30)}"' for part in template.parts]
        if is_chat:  # The chat's markers are fixed text too.
            stretches[0] = stretches[0] if template.parts[0].strip() else "(start of the chat)"
            stretches[-1] = stretches[-1] if template.parts[-1].strip() else "(end of the turn)"
        names = stretches[:1]
        for slot, stretch in zip(template.slots, stretches[1:], strict=True):
            names += AROUND_DIFFERENCE if self._cuts_text else [template.fields[slot]]
            names.append(stretch)
        self.names = [*_numbered(names), LAST_TOKEN]

    def spans(self, prompt: TokenIds, slots: Sequence[range], twin: TokenIds | None) -> list[range]:
        """Each span's tokens, which may be none. `slots` has the tokens of the template's slots.

        Without a `twin`, all of `{text}` counts as the difference.
        """
        length = len(prompt)
        fields = [range(min(each.start, length), min(each.stop, length)) for each in slots]
        if self._cuts_text:
            (text,) = fields
            changed = difference(prompt, twin) if twin else text
            spans = [
                range(min(text.start, changed.start)),
                range(min(text.start, changed.start), changed.start),
                changed,
                range(changed.stop, max(text.stop, changed.stop)),
            ]
        else:
            spans = []
            for field in fields:
                stretch = range(spans[-1].stop if spans else 0, field.start)
                # " 3" may be a space and a digit, where " -3" is " -" and a digit.
                while field and stretch and self._is_blank(prompt[stretch[-1]]):
                    stretch = stretch[:-1]
                spans += [stretch, range(stretch.stop, field.stop)]
        if not self._has_opening:  # It would be only the token that begins every prompt.
            spans[0] = range(0)
        return [*spans, range(spans[-1].stop, length), range(length - 1, length)]


class RowCutter:
    """Cuts the prompts of a plan's rows into spans."""

    def __init__(self, plan: Plan, rows: LabelledRows) -> None:
        llm = plan.extractor.llm
        self._plan = plan
        is_blank = cache(lambda token: not llm.tokenizer.decode([token]).strip())
        self._cutter = SpanCutter(rows.template, rows.settings.chat_template, is_blank)
        self.names = self._cutter.names
        answers = [plan.tokenized[row.id].answers for row in rows.rows]
        slots = llm.prompt_tokenizer(rows.template, is_open=True).slot_tokens(rows.texts(), answers)
        self._slots = {row.id: own for row, own in zip(rows.rows, slots, strict=True)}

    def spans(self, row: Example, twin: Example | None) -> list[range]:
        prompts = self._plan.prompts
        twin_ids = prompts[twin.id] if twin else None
        return self._cutter.spans(prompts[row.id], self._slots[row.id], twin_ids)

    def texts(self, row: Example, twin: Example) -> list[tuple[str, str]]:
        """Each span's text in a row and in its twin. Empty if the dataset's text is not to show."""
        if is_confidential(self._plan.given.dataset):
            return [("", "")] * len(self.names)
        return list(zip(self._texts(row, twin), self._texts(twin, row), strict=True))

    def _texts(self, row: Example, twin: Example) -> list[str]:
        decode = self._plan.extractor.llm.tokenizer.decode
        prompt = self._plan.prompts[row.id]
        return [decode(prompt[span.start : span.stop]) for span in self.spans(row, twin)]


def difference(prompt: TokenIds, twin: TokenIds) -> range:
    """The prompt's tokens from the first to the last that differ from the twin's.

    Where one only inserts tokens, a neighbour is taken in, so that both have some.
    """
    shorter = min(len(prompt), len(twin))
    before = min(shared_length(prompt, twin), shorter - 1)
    after = min(shared_length(prompt[::-1], twin[::-1]), shorter - before - 1)
    return range(before, len(prompt) - after)


def _numbered(names: list[str]) -> list[str]:
    """The names, with a number after any that occurs twice or is the last token's."""
    counts = Counter([*names, LAST_TOKEN])
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} ({seen[name]})" if counts[name] > 1 else name)
    return numbered
