"""From texts to token ids: the template, the chat template, and cuts to fit the context."""

import copy
import hashlib
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import WHOLE_PROMPT
from cd_lightning.config.wording import shown
from cd_lightning.data.conversations import ROLES
from cd_lightning.data.examples import Mark
from cd_lightning.data.template import Template
from cd_lightning.llm.architecture import context_length, runs_past_context
from cd_lightning.llm.drafts import SPAN_MISSING, ChatTemplate, Draft, Place, Texts
from cd_lightning.llm.generation.reasoning import ends_in_reasoning
from cd_lightning.llm.special_tokens import SpecialTokens
from cd_lightning.llm.token_ids import SharedIds, TokenIds, shared_length
from cd_lightning.llm.whole_prompts import WholePrompt

TEXTS_AT_ONCE = 256  # The tokenizer keeps about 100 bytes per token while it works.
# Reasons to leave a row out. Each is shown after a count of rows.
NO_ROOM = "whose prompt was cut where its answer follows"
SAME_ANSWERS = "whose answers are empty or have the same tokens"
AnswerIds = tuple[TokenIds, ...]
"""A row's answers, one for each class."""


@dataclass(frozen=True)
class Prompts:
    """A dataset's tokenized prompts. Each list but `notices` has one item per row.

    Attributes:
        texts: The row's texts as they went into the prompt, after any cut.
        ids: The prompt's token ids.
        cut: Whether the row's texts were cut to fit.
        spans: The positions to read, None for the whole prompt, or why the row cannot be used.
        answers: The answers' tokens, as they follow the prompt. Empty in a run without answers.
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
        """The prompts of the given rows."""
        return replace(
            self,
            texts=[self.texts[row] for row in rows],
            ids=[self.ids[row] for row in rows],
            cut=[self.cut[row] for row in rows],
            spans=[self.spans[row] for row in rows],
            answers=[self.answers[row] for row in rows] if self.answers else [],
        )


def private_copy(tokenizer: Any) -> Any:
    """Copies a user's tokenizer if it is set to pad or truncate, since a call would reset that."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    has_settings = backend is not None and (backend.padding or backend.truncation)
    return copy.deepcopy(tokenizer) if has_settings else tokenizer


class _Encoded(NamedTuple):
    """One tokenized prompt.

    Attributes:
        offsets: The start and stop in `text` of each of its tokens. Empty if no span is read.
        shift: What to add to an index into `offsets` to get the token's position in `ids`, where
            special tokens may have been added or removed.
    """

    text: str
    ids: TokenIds
    offsets: list[Place]
    shift: int

    def tokens_at(self, place: Place) -> range:
        """The positions of the tokens that hold any of some characters."""
        first_character, stop_character = place
        first = bisect_right(self.offsets, first_character, key=lambda token: token[1])
        stop = bisect_left(self.offsets, stop_character, key=lambda token: token[0])
        return range(max(0, first + self.shift), min(stop + self.shift, len(self.ids)))


class PromptTokenizer:
    """Turns rows' texts into prompts of token ids. `config` is the text tower's configuration."""

    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        template: Template,
        chat: ChatTemplate | None,
        special: SpecialTokens,
        max_tokens: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._template = template
        self._chat = chat
        self._special = special
        self._is_fast = getattr(tokenizer, "is_fast", False)
        self._context = context_length(config, tokenizer) or math.inf
        self._limit = max_tokens or self._context
        is_past_context = self._limit > self._context
        if is_past_context and not runs_past_context(config):
            raise InputError(
                f"--data.max_tokens is {max_tokens}, but the LLM has only {self._context} "
                "positions. Pass that many or fewer."
            )
        # What a prompt and whatever follows it must fit into.
        self._positions = math.inf if is_past_context else self._context
        self._response_tokens = 0
        self._needs_offsets = False
        self._seen_ids: dict[int, int] = {}  # Maps each id to the one `int` object that is kept.
        self._ends_inside_think = False

    def __call__(
        self,
        texts: Sequence[Texts],
        marks: Sequence[Mark | None] | None = None,
        answers: Sequence[Texts] | None = None,
        span: str = WHOLE_PROMPT,
        response_tokens: int = 0,
    ) -> Prompts:
        """Tokenizes all rows. `marks` locate their spans, and `answers` follow their prompts.

        `response_tokens` are left free for a response. Rows with the same texts, such as the words
        of one sentence, are tokenized once.
        """
        if span != WHOLE_PROMPT:
            self._ask_for_offsets("Leave out --data.span, or pass a fast tokenizer")
        self._response_tokens = response_tokens
        self._make_room(self._longest(answers) - 1 if answers else response_tokens)
        marks = marks or [None] * len(texts)
        rows_by_content = defaultdict(list)
        for row, row_texts in enumerate(texts):
            row_answers = answers[row] if answers else ()
            rows_by_content[row_texts, row_answers].append(row)
        found: dict[int, tuple[Draft, TokenIds, range | str | None, AnswerIds]] = {}
        fitted = self._fitted([row_texts for row_texts, _ in rows_by_content])
        for content, (draft, prompt) in zip(rows_by_content, fitted, strict=True):
            _, row_answers = content
            fault = None
            answer_ids = AnswerIds()
            if answers:
                prompt, answer_ids = self._split_off_answers(prompt, row_answers)
                fault = self._fault_of_answers(draft, prompt, answer_ids, row_answers)
            elif response_tokens:
                prompt = self._without_last_space(prompt)
                fault = NO_ROOM if draft.lost_its_end() else None
            for row in rows_by_content[content]:
                tokens = fault or _span_tokens(draft, span, marks[row], prompt)
                found[row] = draft, prompt.ids, tokens, answer_ids
        in_order = (found[row] for row in range(len(texts)))
        drafts, ids, spans, answered = map(list, zip(*in_order, strict=True))
        if not all(ids):
            raise InputError(
                f'The prompt "{shown(drafts[ids.index(())].text())}" has no tokens, '
                "and so no state. Leave it out, or add words to --data.template."
            )
        if max(self._seen_ids) >= self._config.vocab_size:
            raise InputError(
                "The tokenizer does not belong to the model: it gives ids past the model's "
                "vocabulary. Save the model's own tokenizer beside its weights."
            )
        kept = [each.texts for each in drafts]
        cut = [each.texts != each.uncut for each in drafts]
        notices = self._notices(ids, sum(cut)) + self._special.notices(kept, self._seen_ids)
        return Prompts(kept, ids, cut, notices, spans, answered if answers else [])

    def slot_tokens(self, texts: Sequence[Texts], answers: Sequence[Texts]) -> list[list[range]]:
        """For each row, the tokens of each of the template's slots, in its prompt as it is cut.

        An empty text has no tokens. Its range still says where it stands.
        """
        self._ask_for_offsets("Pass a fast tokenizer")
        self._make_room(self._longest(answers) - 1)
        return [_slot_tokens(draft, prompt) for draft, prompt in self._fitted(texts)]

    def whole(
        self,
        texts: Sequence[Texts],
        marks: Sequence[Mark | None],
        answers: Texts,
        span: str,
        is_asked: bool,
    ) -> Iterator[WholePrompt]:
        """Yields each row's prompt with nothing cut. Its `spans` are empty if it lacks the span.

        It ends as it would before any `answers`, or if it `is_asked`, before a response.
        """
        self._ask_for_offsets("Pass a fast tokenizer")
        self._limit = math.inf
        for mark, (draft, prompt) in zip(marks, self._fitted(texts), strict=True):
            if answers:
                prompt, _ = self._split_off_answers(prompt, answers)
            elif is_asked:
                prompt = self._without_last_space(prompt)
            yield self._whole(draft, prompt, span, mark)

    def _whole(self, draft: Draft, prompt: _Encoded, span: str, mark: Mark | None) -> WholePrompt:
        places = draft.own_places(prompt.text)
        roles = {at: turn["role"] for at, turn in enumerate(draft.turns)}
        if roles and mark is None and span in ROLES:
            spans = [prompt.tokens_at(place) for at, place in places if roles[at] == span]
        else:
            found = _span_tokens(draft, span, mark, prompt) or range(len(prompt.ids))
            spans = [] if isinstance(found, str) else [found]
        spans = list(filter(None, spans))
        spoken = (prompt.tokens_at(place) for at, place in places if roles.get(at) != "system")
        opening = max(each.start for each in [next(spoken, range(0)), *spans[:1]])

        # The tokenizer's offsets lack the special tokens that were put around the text.
        n_before = max(0, prompt.shift)
        own = prompt.offsets[max(0, -prompt.shift) : len(prompt.ids) - prompt.shift]
        spell = self._tokenizer.convert_ids_to_tokens
        before = spell(list(prompt.ids[:n_before]))
        after = spell(list(prompt.ids[n_before + len(own) :]))
        start = len("".join(before))
        offsets = [
            *pairwise(accumulate(map(len, before), initial=0)),
            *((start + first, start + stop) for first, stop in own),
            *pairwise(accumulate(map(len, after), initial=start + len(prompt.text))),
        ]
        return WholePrompt(
            ids=prompt.ids,
            text="".join([*before, prompt.text, *after]),
            offsets=np.array(offsets, dtype=np.int32),
            spans=spans,
            places=[(at, (start + first, start + stop)) for at, (first, stop) in places],
            opening=opening,
            closing=len(after),
        )

    def _ask_for_offsets(self, advice: str) -> None:
        if not self._is_fast:
            raise InputError(
                "The LLM's tokenizer does not say which characters its tokens hold, so no span can "
                f"be found. {advice}."
            )
        self._needs_offsets = True

    def _longest(self, answers: Sequence[Texts]) -> int:
        """The most tokens that any of the rows' answers has."""
        distinct = list(set(chain(*answers)))
        encoded = self._tokenizer(distinct, add_special_tokens=False, verbose=False)
        return max(map(len, encoded["input_ids"]))

    def _make_room(self, tokens: int) -> None:
        """Lowers the limit, so that so many more tokens fit into the context."""
        self._limit = max(1, min(self._limit, self._positions - tokens))

    def _fitted(self, texts: Sequence[Texts]) -> Iterator[tuple[Draft, _Encoded]]:
        """Yields each row's draft, cut to the limit, with its tokens."""
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            some = texts[start : start + TEXTS_AT_ONCE]
            uncut = [Draft.of(row_texts, self._template, self._chat) for row_texts in some]
            yield from zip(*self._fit_to_limit(uncut), strict=True)

    def _without_last_space(self, prompt: _Encoded) -> _Encoded:
        """Drops a last token that is only a space, since a word's token brings its own space."""
        if len(prompt.ids) < 2 or not prompt.text.endswith(" "):
            return prompt
        is_space = not self._tokenizer.decode(prompt.ids[-1:]).strip(" ")
        return prompt._replace(ids=SharedIds(prompt.ids[:-1])) if is_space else prompt

    def _split_off_answers(self, prompt: _Encoded, answers: Texts) -> tuple[_Encoded, AnswerIds]:
        """Tokenizes the prompt with each answer appended, and splits the tokens into the two.

        An answer may merge with the prompt's last token, such as a trailing space. So the prompt
        keeps only the tokens that no answer changes, and the rest count as the answers'.

        A number that most answers go on with stays whole, though 13 and 00 would merge into 1300.
        """
        texts = [prompt.text + answer for answer in answers]
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        wholes = [self._special.around(ids, closes=False)[0] for ids in encoded]
        if prompt.text[-1:].isdigit():
            length = len(prompt.ids)
            merging = [at for at, ids in enumerate(wholes) if tuple(ids[:length]) != prompt.ids]
            if 2 * len(merging) < len(answers):
                for at in merging:
                    alone = self._tokenizer.encode(answers[at], add_special_tokens=False)
                    wholes[at] = [*prompt.ids, *alone]
        unchanged = min(shared_length(prompt.ids, whole) for whole in wholes)
        end = min(unchanged, min(map(len, wholes)) - 1)  # Each answer keeps at least one token.
        shorter = prompt._replace(ids=SharedIds(prompt.ids[:end]))
        return shorter, tuple(tuple(whole[end:]) for whole in wholes)

    def _fault_of_answers(
        self, draft: Draft, prompt: _Encoded, answers: AnswerIds, texts: Texts
    ) -> str | None:
        """Why a row's answers cannot be scored, or None if they can."""
        if len(set(answers)) < len(answers) or not all(texts):
            return SAME_ANSWERS
        needed = len(prompt.ids) + max(map(len, answers)) - 1
        return NO_ROOM if needed > self._positions or draft.lost_its_end() else None

    def _tokenize(self, drafts: Sequence[Draft]) -> list[_Encoded]:
        """Tokenizes whole prompts, since tokens merge across the seam between template and text."""
        prompts = [each.text() for each in drafts]
        self._ends_inside_think |= any(map(ends_in_reasoning, prompts))
        options = {"return_attention_mask": False, "return_offsets_mapping": self._needs_offsets}
        encoded = self._tokenizer(prompts, add_special_tokens=False, verbose=False, **options)
        found = []
        for row, prompt in enumerate(prompts):
            with_special, shift = self._special.around(encoded["input_ids"][row])
            # One `int` object per distinct id, and not per token, takes a fifth of the memory.
            ids = tuple(map(self._seen_ids.setdefault, with_special, with_special))
            if self._needs_offsets:
                found.append(
                    _Encoded(prompt, SharedIds(ids), encoded["offset_mapping"][row], shift)
                )
            else:
                found.append(_Encoded(prompt, ids, [], shift))
        return found

    def _fit_to_limit(self, drafts: list[Draft]) -> tuple[list[Draft], list[_Encoded]]:
        """Shortens the drafts until their prompts fit the limit. Returns them with their tokens.

        A conversation first loses its oldest turns. Then texts are cut at their end. That is
        repeated, since a cut text may merge differently with the template.
        """
        encoded = self._tokenize(drafts)
        limit = self._limit
        are_most_too_long = 2 * sum(len(each.ids) > limit for each in encoded) > len(encoded)
        if are_most_too_long and 2 * self._response_tokens > self._positions:
            raise InputError(
                f"--data.max_new_tokens is {self._response_tokens:,}, but the LLM has only "
                f"{self._context:,} positions for the prompt and its response. Pass fewer."
            )
        for row, each in enumerate(encoded):
            if len(each.ids) > limit and drafts[row].turns:
                drafts[row] = self._without_oldest_turns(drafts[row])
                (encoded[row],) = self._tokenize([drafts[row]])
        while too_long := [row for row, each in enumerate(encoded) if len(each.ids) > limit]:
            texts = [text for row in too_long for text in drafts[row].texts]
            all_ends = iter(self._token_ends(texts))
            for row in too_long:
                ends = [next(all_ends) for _ in drafts[row].texts]
                excess = int(len(encoded[row].ids) - limit)
                drafts[row] = replace(drafts[row], texts=self._cut(drafts[row], ends, excess))
            encoded_again = self._tokenize([drafts[row] for row in too_long])
            for row, each in zip(too_long, encoded_again, strict=True):
                encoded[row] = each
        return drafts, encoded

    def _without_oldest_turns(self, draft: Draft) -> Draft:
        """Drops as few exchanges as make a conversation fit, and at most all but the last."""

        def fits(dropped: range) -> bool:
            return len(self._tokenize([draft.without(dropped)])[0].ids) <= self._limit

        choices = draft.droppable_turns()
        if not choices:
            return draft
        first_that_fits = bisect_left(choices, True, key=fits)
        return draft.without(choices[min(first_that_fits, len(choices) - 1)])

    def _cut(self, draft: Draft, ends: list[list[int]], excess: int) -> Texts:
        """Cuts the longest texts to one common length, so that the prompt loses `excess` tokens.

        `ends` has, for each text, the character at which each of its tokens ends.
        """
        texts = draft.texts
        occurrences = [draft.occurrences(number) for number in range(len(ends))]

        def saves_too_few(length: int) -> bool:
            saved = 0
            for count, token_ends in zip(occurrences, ends, strict=True):
                saved += count * max(0, len(token_ends) - length)
            return saved < excess

        first_too_long = bisect_left(range(max(map(len, ends))), True, key=saves_too_few)
        length = max(1, first_too_long - 1)
        cut = []
        for text, token_ends in zip(texts, ends, strict=True):
            # Several tokens may make up one character, and then end in the same place.
            cut_points = [end for end in token_ends if 0 < end < len(text)]
            if len(token_ends) <= length or not cut_points:
                cut.append(text)
            else:
                cut.append(text[: cut_points[:length][-1]])
        if tuple(cut) == texts:
            raise InputError(
                f"In {self._limit} tokens the template leaves no room for the text. "
                "Raise --data.max_tokens, or shorten --data.template."
            )
        return tuple(cut)

    def _token_ends(self, texts: list[str]) -> list[list[int]]:
        """For each text, the character at which each of its tokens ends.

        A slow tokenizer gives no offsets, so its tokens count as equally long.
        """
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_offsets_mapping=self._is_fast, verbose=False
        )
        if self._is_fast:
            return [[end for _, end in spans] for spans in encoded["offset_mapping"]]
        return [
            [math.ceil(len(text) * (place + 1) / len(ids)) for place in range(len(ids))]
            for text, ids in zip(texts, encoded["input_ids"], strict=True)
        ]

    def _notices(self, ids: Sequence[TokenIds], n_cut: int) -> list[Notice]:
        notices = []
        if self._chat and self._chat.has_rewritten:
            message = "The LLM's chat template dropped or changed some turns, as it does in use."
            notices.append(Notice("turns_rewritten", message))
        if self._ends_inside_think:
            message = (
                "Prompts end inside <think> or a mark like it, so the last token is where the LLM "
                "begins to reason, and not where it answers. To read there, turn reasoning off in "
                "--data.chat_arguments, or write the chat's markers and a closed <think></think> "
                "into --data.template, without --data.chat_template."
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
        if beyond := sum(len(each) > self._context for each in ids):
            message = (
                f"{beyond:,} of {len(ids):,} prompts are longer than the {self._context:,} tokens "
                "that the LLM was trained for. Leave out --data.max_tokens to cut them there."
            )
            notices.append(Notice("beyond_context", message))
        return notices


def _span_tokens(
    draft: Draft, span: str, mark: Mark | None, prompt: _Encoded
) -> range | str | None:
    """The positions of the tokens that hold any of the span's characters.

    None means the whole prompt, and a string says why the row has no span.
    """
    if span == WHOLE_PROMPT:
        return None
    place = draft.place(span, mark, prompt.text)
    if isinstance(place, str):
        return place
    return prompt.tokens_at(place) or SPAN_MISSING


def _slot_tokens(draft: Draft, prompt: _Encoded) -> list[range]:
    if draft.turns:  # A conversation is one text, with the chat's markers in it.
        return [range(len(prompt.ids))]
    places = draft.slot_places(prompt.text)
    if places is None:
        raise InputError(
            f'The chat template rewrites the prompt "{shown(draft.texts[0])}", so its spans cannot '
            "be found. Write the chat's markers into --data.template, without --data.chat_template."
        )
    slots = []
    for start, stop in places:
        tokens = prompt.tokens_at((start, stop))
        is_blank = not prompt.text[start:stop].strip()
        slots.append(range(tokens.start, tokens.start) if is_blank else tokens)
    return slots


def tokens_fingerprint(prompts: Iterable[TokenIds]) -> str:
    digest = hashlib.sha256()
    for ids in prompts:
        digest.update(np.array([len(ids), *ids], dtype="<u4").tobytes())
    return digest.hexdigest()
