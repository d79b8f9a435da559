"""A local LLM's probabilities of the answers' first tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import listed
from cd_lightning.experiments.anchor.question import Question
from cd_lightning.experiments.anchor.replies import Reply, ReplyCache
from cd_lightning.forward.batching import Batcher
from cd_lightning.forward.passes import Passes
from cd_lightning.forward.requests import Read, Request
from cd_lightning.llm.answers import ROWS_AT_ONCE, logits_of
from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.drafts import Texts
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.store.extraction import check_finite, without_casting_notes


class LocalClient:
    """Asks a local LLM, as the probes' states are made: with shared prefixes and the self-check."""

    def __init__(
        self,
        data: DataSettings,
        question: Question,
        texts: Sequence[Texts],
        device: torch.device,
        dry_run: bool = False,
    ) -> None:
        self._llm = llm = SavedLlm(data, device, with_head=True)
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

    def ask(self, questions: Sequence[TokenIds], advance: Callable[[int], object]) -> None:
        with without_casting_notes(), self._llm.loaded() as llm:
            batcher = Batcher(Passes(llm, most_prompts=ROWS_AT_ONCE), causal=True)
            for batch in batcher.batches([Request(ids, Read(HEAD)) for ids in questions]):
                if not batch.states:
                    continue
                odds = logits_of(llm.tower, torch.cat(list(batch.states.values()))).softmax(-1)
                check_finite(odds, self._llm.settings.dtype)
                sums = torch.stack([odds[:, tokens].sum(1) for tokens in self._tokens], dim=1)
                for request, probabilities in zip(batch.states, sums.tolist(), strict=True):
                    self.replies.add(request.ids, Reply(probabilities=probabilities))
                advance(len(batch.states))
        self.notices += batcher.notices


def answer_tokens(tokenizer: Any, answers: Sequence[str]) -> list[list[int]]:
    """Each answer's first tokens: as given, capitalized and small, with and without a space."""

    def first(spelling: str) -> int | None:
        ids = tokenizer(spelling, add_special_tokens=False)["input_ids"]
        return ids[0] if ids and tokenizer.decode(ids[:1]).strip() else None

    found = [
        {
            first(space + word)
            for word in (each, each.capitalize(), each.lower())
            for space in ("", " ")
        }
        for each in answers
    ]
    tokens = [
        sorted(each for each in own if each is not None and sum(each in o for o in found) == 1)
        for own in found
    ]
    if any(first(answer) not in own for answer, own in zip(answers, tokens, strict=True)):
        raise InputError(
            f"The answers {listed(answers)} do not each begin with a token of their own. Choose "
            "other words, with --answers LABEL=WORD."
        )
    return tokens
