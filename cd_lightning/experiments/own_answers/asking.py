"""Lets the LLM respond to a run's prompts: in its own words, or with its likeliest letter."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import xxhash

from cd_lightning.config.fields import Tag, values
from cd_lightning.experiments.own_answers.choices import choices_in
from cd_lightning.experiments.own_answers.settings import AnswerSettings
from cd_lightning.llm.answers import AnswerScorer, answer_prefixes
from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.generation.greedy import Generated
from cd_lightning.llm.generation.reasoning import check_answers_at_once
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import Passes
from cd_lightning.llm.prompts import AnswerIds, tokens_fingerprint
from cd_lightning.llm.requests import Read, Request
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.runs.answers import prompt_end
from cd_lightning.runs.device_lines import show_device
from cd_lightning.runs.plan import DraftPlan
from cd_lightning.runs.planning import NotStoredError, resolved_settings
from cd_lightning.store.responses import Responses, ResponseStore

ROWS_AT_ONCE = 64  # A killed run loses the letters of so many prompts.
LETTER_TOKENS = 8  # The most tokens of a letter, with what it takes from the prompt's end.
_LET_IT_REASON = "let it reason, with --data.grader options and a high --data.max_new_tokens"


def responses_to(draft: DraftPlan) -> Responses:
    """The LLM's responses, in the order of the draft's rows. All ranks must call it together."""
    if draft.context.weights == "":
        raise NotStoredError
    settings = draft.extractor.llm.settings
    if not AnswerSettings.of(draft.loaded.settings).picks_letter:
        return generated(draft, settings.stop, settings.max_new_tokens)
    prompts, letters = draft.context.group.on_each(lambda: _with_letters(draft))
    made = _asked(draft, LetterStore(draft, dict(zip(prompts, letters, strict=True))), prompts)
    return replace(made, each=[replace(each, is_cut_off=False) for each in made.each])


def generated(draft: DraftPlan, stops: Sequence[str] | None, most_tokens: int) -> Responses:
    """Like `responses_to`, for responses in the LLM's own words that end as is said here."""
    prompts = [draft.prompts[row.id] for row in draft.loaded.rows]
    store = ResponseStore(draft.extractor, draft.context.weights, stops, most_tokens)
    return _asked(draft, store, prompts)


def _asked(draft: DraftPlan, store: ResponseStore, prompts: Sequence[TokenIds]) -> Responses:
    context = draft.context
    facts = {"weights": draft.source.weights, "prompts": tokens_fingerprint(prompts)}
    context.group.check_same(values(resolved_settings(draft), Tag.STATES, but=Tag.NAME) | facts)
    if context.only_stored and not store.holds_all(prompts):
        raise NotStoredError
    if context.shows_progress:
        show_device(draft.extractor.llm, context)  # Before the longest wait.
    return store.respond(prompts, context.group, context.progress)


def _with_letters(draft: DraftPlan) -> tuple[list[TokenIds], list[AnswerIds]]:
    """Each row's prompt, and the tokens with which each of its letters would follow that."""
    rows = draft.loaded
    choices = choices_in(rows.row_log.table, AnswerSettings.of(rows.settings).choices_column or "")
    letters = []
    for row in rows.rows:
        space = " " if prompt_end(rows, row.texts)[-1:].strip(" \n\t([") else ""
        letters.append(tuple(space + letter for letter in choices[row.id].letters))
    prompts = draft.extractor.llm.tokenize(rows.template, rows.texts(), answers=letters)
    return prompts.ids, prompts.answers


class LetterStore(ResponseStore):
    """Each prompt's likeliest letter, with the log of its share among the `letters` on offer."""

    content = "likeliest letters"

    def __init__(self, draft: DraftPlan, letters: Mapping[TokenIds, AnswerIds]) -> None:
        super().__init__(draft.extractor, draft.context.weights, (), LETTER_TOKENS)
        self._letters = letters

    def digest(self, prompt: TokenIds) -> bytes:
        return xxhash.xxh3_128_digest(repr((tuple(prompt), self._letters[prompt])).encode())

    def batches(
        self, llm: LoadedLlm, prompts: list[TokenIds]
    ) -> Iterator[dict[TokenIds, Generated]]:
        batcher = Batcher(Passes(llm), causal=True)
        scorer = AnswerScorer(llm)
        tokenizer = self._extractor.llm.tokenizer
        longest_first = prompts[::-1]  # So that one self-check holds for all.
        for start in range(0, len(prompts), ROWS_AT_ONCE):
            some = longest_first[start : start + ROWS_AT_ONCE]
            letters = [self._letters[prompt] for prompt in some]
            requests = [
                [Request(prompt + stem, Read(HEAD)) for stem in answer_prefixes(own)]
                for prompt, own in zip(some, letters, strict=True)
            ]
            states = batcher.stacked(requests)
            likeliest = scorer.likeliest_tokens(states[:1])
            check_answers_at_once(tokenizer, some[:1], likeliest, _LET_IT_REASON, slice(None))
            by_prompt = scorer.scores(states, letters)
            batch = {}
            for prompt, own, scores in zip(some, letters, by_prompt, strict=True):
                share, best = scores[0].log_softmax(0).max(0)
                batch[prompt] = Generated(list(own[best]), [float(share)] * len(own[best]))
            yield batch
