"""From texts to token ids: the template, the chat template, and cuts to fit the context."""

import copy
import hashlib
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import WHOLE_PROMPT, RecordedSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.examples import Mark
from cd_lightning.data.template import Template
from cd_lightning.llm.architecture import context_length, runs_past_context
from cd_lightning.llm.chat import ChatTemplate
from cd_lightning.llm.drafts import MISSING, Draft, Texts
from cd_lightning.llm.special_tokens import SpecialTokens
from cd_lightning.llm.token_ids import SharedIds, TokenIds, shared_length

TEXTS_AT_ONCE = 256  # The tokenizer keeps about 100 bytes per token while it works.
NO_ROOM = "whose prompt was cut where its answer follows"
SAME_ANSWERS = "whose answers are empty or have the same tokens"
AnswerIds = tuple[TokenIds, ...]
"""A row's answers, one for each class."""


@dataclass(frozen=True)
class Prompts:
    """Each row's prompt as token ids. `texts` are as they went in, and `cut` says where they were.

    Attributes:
        spans: Each row's tokens to read, or why it cannot be used. None is the whole prompt.
        answers: Each row's, as they follow its prompt. Empty in a run without answers.
    """

    texts: list[Texts]
    ids: list[TokenIds]
    cut: list[bool]
    notices: list[Notice]
    spans: list[range | str | None]
    answers: list[AnswerIds] = field(default_factory=list)

    @property
    def n_cut(self) -> int:
        return sum(self.cut)

    def only(self, rows: Sequence[int]) -> "Prompts":
        lists = {name: getattr(self, name) for name in ("texts", "ids", "cut", "spans", "answers")}
        kept: dict[str, Any] = {k: [own[at] for at in rows] for k, own in lists.items() if own}
        return replace(self, **kept)


def private_copy(tokenizer: Any) -> Any:
    """A user's tokenizer, or a copy if it has padding or truncation, which a call would reset."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    has_settings = backend is not None and (backend.padding or backend.truncation)
    return copy.deepcopy(tokenizer) if has_settings else tokenizer


class _Encoded(NamedTuple):
    """`offsets` are the characters of the text's own tokens, the first of which is at `moved`."""

    text: str
    ids: TokenIds
    offsets: list[tuple[int, int]]
    moved: int


class PromptTokenizer:
    """Turns rows' texts into prompts of token ids. `config` is the text tower's."""

    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        template: Template,
        settings: RecordedSettings,
        causal: bool = True,
        has_answers: bool = False,
    ) -> None:
        self._tokenizer, self._config, self._template = tokenizer, config, template
        self._context = context_length(config, tokenizer)
        max_tokens = settings.max_tokens
        self._limit, self._span = max_tokens or self._context, settings.span
        self._shared: dict[int, int] = {}
        is_chat, self._is_thinking = settings.chat_template, False
        self._chat: ChatTemplate | None = None
        if is_chat:
            self._chat = ChatTemplate(tokenizer, template.is_conversation, has_answers)
        self._special = SpecialTokens(
            tokenizer, settings.special_tokens or "standard", causal, is_chat
        )
        if self._span != WHOLE_PROMPT and not getattr(tokenizer, "is_fast", False):
            raise InputError(
                "The LLM's tokenizer does not say which characters its tokens hold, so no span can "
                "be found. Leave out --data.span, or pass a fast tokenizer."
            )
        if self._beyond_context(self._limit or 0) and not runs_past_context(config):
            raise InputError(
                f"--data.max_tokens is {max_tokens}, but the LLM has only {self._context} "
                "positions. Pass that many or fewer."
            )

    def __call__(
        self,
        texts: Sequence[Texts],
        marks: Sequence[Mark | None] | None = None,
        answers: Sequence[Texts] | None = None,
    ) -> Prompts:
        """Rows with the same texts, such as the words of a sentence, are tokenized once."""
        marks = marks or [None] * len(texts)
        rows = defaultdict(list)
        for row, each in enumerate(texts):
            rows[each, answers[row] if answers else ()].append(row)
        if answers:
            self._make_room({each for own in answers for each in own})
        found: dict[int, tuple[Draft, TokenIds, range | str | None, AnswerIds]] = {}
        distinct = list(rows)
        for start in range(0, len(distinct), TEXTS_AT_ONCE):
            some = distinct[start : start + TEXTS_AT_ONCE]
            whole = [Draft.of(own, self._template, self._chat) for own, _ in some]
            for given, draft, prompt in zip(some, *self._fitted(whole), strict=True):
                fault = None
                answer_ids = AnswerIds()
                if answers:
                    prompt, answer_ids = self._answered(prompt, given[1])
                    fault = self._fault_of_answers(draft, prompt, answer_ids, given[1])
                for row in rows[given]:
                    span = fault or self._tokens_of(draft, marks[row], prompt)
                    found[row] = draft, prompt.ids, span, answer_ids
        in_order = (found[row] for row in range(len(texts)))
        drafts, ids, spans, answered = map(list, zip(*in_order, strict=True))
        if not all(ids):
            raise InputError(
                f'The prompt "{shown(drafts[ids.index(())].text())}" has no tokens, '
                "and so no state. Leave it out, or add words to --data.template."
            )
        if max(self._shared) >= self._config.vocab_size:
            raise InputError(
                "The tokenizer does not belong to the model: it gives ids past the model's "
                "vocabulary. Save the model's own tokenizer beside its weights."
            )
        kept = [each.texts for each in drafts]
        cut = [each.texts != each.whole for each in drafts]
        notices = self._notices(ids, sum(cut)) + self._special.notices(kept, self._shared)
        return Prompts(kept, ids, cut, notices, spans, answered if answers else [])

    def _make_room(self, answers: Iterable[str]) -> None:
        """Lowers the limit, so that all but the last token of an answer fit into the context."""
        if self._context is None or self._beyond_context(self._limit or 0):
            return
        encoded = self._tokenizer(list(answers), add_special_tokens=False, verbose=False)
        room = self._context + 1 - max(map(len, encoded["input_ids"]))
        self._limit = max(1, min(self._limit or room, room))

    def _answered(self, prompt: _Encoded, answers: Texts) -> tuple[_Encoded, AnswerIds]:
        """The prompt as far as its tokens stay when an answer follows, and each answer's rest."""
        texts = [prompt.text + each for each in answers]
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        wholes = [self._special.around(each, closes=False)[0] for each in encoded]
        end = min(min(shared_length(prompt.ids, each), len(each) - 1) for each in wholes)
        shorter = prompt._replace(ids=SharedIds(prompt.ids[:end]))
        return shorter, tuple(tuple(each[end:]) for each in wholes)

    def _fault_of_answers(
        self, draft: Draft, prompt: _Encoded, answers: AnswerIds, texts: Texts
    ) -> str | None:
        if len(set(answers)) < len(answers) or not all(texts):
            return SAME_ANSWERS
        needed = len(prompt.ids) + max(map(len, answers)) - 1
        is_too_long = self._beyond_context(needed) and not self._beyond_context(self._limit or 0)
        return NO_ROOM if is_too_long or draft.lost_its_end() else None

    def _tokens_of(self, draft: Draft, mark: Mark | None, prompt: _Encoded) -> range | str | None:
        """A token is in the span if it holds any of its characters."""
        if self._span == WHOLE_PROMPT:
            return None
        if isinstance(place := draft.place(self._span, mark, prompt.text), str):
            return place
        first = bisect_right(prompt.offsets, place[0], key=lambda token: token[1])
        stop = bisect_left(prompt.offsets, place[1], key=lambda token: token[0])
        span = range(max(0, first + prompt.moved), min(stop + prompt.moved, len(prompt.ids)))
        return span or MISSING

    def _tokenize(self, drafts: Sequence[Draft]) -> list[_Encoded]:
        """Tokenizes whole prompts, since tokens merge across the seam between template and text."""
        prompts = [each.text() for each in drafts]
        has_span = self._span != WHOLE_PROMPT
        self._is_thinking |= any(p.rfind("<think>") > p.rfind("</think>") for p in prompts)
        options = {"return_attention_mask": False, "return_offsets_mapping": has_span}
        encoded = self._tokenizer(prompts, add_special_tokens=False, verbose=False, **options)
        found = []
        for at, (ids, moved) in enumerate(map(self._special.around, encoded["input_ids"])):
            # One object per id, and not per token, takes a fifth of the memory.
            shared = tuple(map(self._shared.setdefault, ids, ids))
            offsets = encoded["offset_mapping"][at] if has_span else []
            own = SharedIds(shared) if has_span else shared
            found.append(_Encoded(prompts[at], own, offsets, moved))
        return found

    def _fitted(self, drafts: list[Draft]) -> tuple[list[Draft], list[_Encoded]]:
        """Drops the texts' last tokens, and looks again, since the seam may now merge otherwise."""
        encoded = self._tokenize(drafts)
        limit = self._limit or math.inf
        for row, each in enumerate(encoded):
            if len(each.ids) > limit and drafts[row].turns:
                drafts[row] = self._without_oldest_turns(drafts[row], limit)
                (encoded[row],) = self._tokenize([drafts[row]])
        while long := [row for row, each in enumerate(encoded) if len(each.ids) > limit]:
            ends = iter(self._token_ends([text for row in long for text in drafts[row].texts]))
            for row in long:
                own = [next(ends) for _ in drafts[row].texts]
                excess = len(encoded[row].ids) - limit
                drafts[row] = drafts[row].cut_to(self._cut(drafts[row], own, int(excess)))
            for row, each in zip(long, self._tokenize([drafts[row] for row in long]), strict=True):
                encoded[row] = each
        return drafts, encoded

    def _without_oldest_turns(self, draft: Draft, limit: float) -> Draft:
        """Drops as few exchanges as make a conversation fit, and at most all but the last."""

        def fits(dropped: range) -> bool:
            return len(self._tokenize([draft.without(dropped)])[0].ids) <= limit

        if not (choices := draft.shorter_histories()):
            return draft
        return draft.without(choices[min(bisect_left(choices, True, key=fits), len(choices) - 1)])

    def _cut(self, draft: Draft, ends: list[list[int]], excess: int) -> Texts:
        """The longest texts, down to one length at which `excess` tokens are gone."""
        texts = draft.texts
        uses = list(map(draft.uses, range(len(ends))))

        def fits(length: int) -> bool:
            gone = (use * max(0, len(own) - length) for use, own in zip(uses, ends, strict=True))
            return sum(gone) >= excess

        too_long = bisect_left(
            range(max(map(len, ends))), True, key=lambda length: not fits(length)
        )
        length = max(1, too_long - 1)
        cut = []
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
        if self._chat and self._chat.has_rewritten:
            message = "The LLM's chat template dropped or changed some turns, as it does in use."
            notices.append(Notice("turns_rewritten", message))
        if self._is_thinking:
            message = (
                "Prompts end inside <think>, so the last token is where the LLM begins to reason, "
                "and not where it answers. To read there, write the chat's markers and a closed "
                "<think></think> into --data.template, without --data.chat_template."
            )
            notices.append(Notice("inside_think", message))
        if n_cut:
            is_chat = self._template.is_conversation
            how = "conversations lost their oldest turns, or else were" if is_chat else "texts were"
            message = (
                f"{n_cut:,} of {len(ids):,} {how} cut at their end, to fit their prompts into "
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
