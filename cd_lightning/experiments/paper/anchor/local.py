"""Asks a local LLM, by reading the probability of each answer's first token."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import listed
from cd_lightning.experiments.paper.anchor.question import Question
from cd_lightning.experiments.paper.anchor.replies import Reply, ReplyCache
from cd_lightning.llm.answers import ROWS_AT_ONCE, AnswerScorer
from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.drafts import Texts
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import Passes
from cd_lightning.llm.requests import Read, Request
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.runs.given_llm import llm_settings
from cd_lightning.store.computing import gather_checked
from cd_lightning.store.extraction import check_finite, without_casting_notes


class LocalClient:
    """Asks a local LLM. As in extraction, prefixes are shared and the self-check runs."""

    def __init__(
        self,
        data: DataSettings,
        question: Question,
        texts: Sequence[Texts],
        device: torch.device,
        dry_run: bool = False,
    ) -> None:
        llm = SavedLlm(llm_settings(data), device, with_head=True)
        self._llm = llm
        if not llm.is_causal:
            raise InputError(f"{data.llm} is no decoder, and gives no next token. Ask another.")
        llm.settings = replace(llm.settings, chat_template=bool(llm.tokenizer.chat_template))
        prompts = llm.tokenize(question.template, texts)
        self.questions = prompts.ids
        self._tokens = answer_tokens(llm.tokenizer, question.answers)
        weights = "" if dry_run else llm.fingerprint
        used = llm.settings
        self.settings: dict[str, Any] = {
            "revision": used.revision,
            "weights": weights,
            "dtype": used.dtype,
            "quantization": used.quantization,
            "max_tokens": used.max_tokens,
        }
        self.replies = ReplyCache(
            data.cache_dir, [weights, used.dtype, used.quantization, self._tokens]
        )
        self.notices = [*llm.notices, *prompts.notices]
        if not used.chat_template:
            message = "The LLM has no chat template, so it got the bare prompt, and may not answer."
            self.notices.append(Notice("no_chat_template", message))

    def ask(self, show: Callable[[int], object]) -> None:
        """Asks the questions that have no reply, and calls `show` with how many are done."""
        group = ProcessGroup()
        work = partial(self._ask_unanswered, group.advance)
        gather_checked(group, self._llm, [self.replies], work, show)

    def _ask_unanswered(self, advance: Callable[[int], object]) -> None:
        """Asks all questions without a reply, which is all of them once replies were taken back."""
        questions = self.replies.lacking(self.questions)
        with without_casting_notes(), self._llm.loaded() as llm:
            batcher = Batcher(Passes(llm, max_prompts=ROWS_AT_ONCE), causal=True)
            scorer = AnswerScorer(llm)
            for batch in batcher.batches([Request(ids, Read(HEAD)) for ids in questions]):
                if not batch.states:
                    continue
                states = torch.cat(list(batch.states.values()))
                by_token = scorer.log_probs(states, list(chain(*self._tokens))).exp()
                check_finite(by_token, self._llm.settings.dtype)
                by_answer = by_token.split(list(map(len, self._tokens)), dim=1)
                sums = torch.stack([each.sum(1) for each in by_answer], dim=1)
                for request, probabilities in zip(batch.states, sums.tolist(), strict=True):
                    self.replies.add(request.ids, Reply(probabilities=probabilities))
                advance(len(batch.states))
        self.notices += batcher.notices


def answer_tokens(tokenizer: Any, answers: Sequence[str]) -> list[list[int]]:
    """For each answer, the ids of the tokens that count as its beginning.

    They are the first tokens of its spellings: as given, capitalized and in lower case, each with
    and without a leading space. A token that several answers share counts for none.
    """

    def first_token(spelling: str) -> int | None:
        ids = tokenizer(spelling, add_special_tokens=False)["input_ids"]
        return ids[0] if ids and tokenizer.decode(ids[:1]).strip() else None

    candidates = []
    for answer in answers:
        words = [answer, answer.capitalize(), answer.lower()]
        spellings = words + [f" {word}" for word in words]
        candidates.append({token for token in map(first_token, spellings) if token is not None})
    n_answers = Counter(token for each in candidates for token in each)
    tokens = [sorted(token for token in each if n_answers[token] == 1) for each in candidates]
    if any(first_token(answer) not in own for answer, own in zip(answers, tokens, strict=True)):
        raise InputError(
            f"The answers {listed(answers)} do not each begin with a token of their own. Choose "
            "other words, with --answers LABEL=WORD."
        )
    return tokens
