"""A local LLM's probabilities of the answers' first tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cd_lightning.anchoring.kept import KeptReplies, Reply
from cd_lightning.anchoring.question import Question
from cd_lightning.base.errors import InputError, Notice
from cd_lightning.base.precision import exact_products
from cd_lightning.base.words import listed
from cd_lightning.llm import architecture
from cd_lightning.llm.batching import Batcher
from cd_lightning.llm.cache import StateSpec
from cd_lightning.llm.extraction import check_finite, without_casting_notes
from cd_lightning.llm.options import LlmOptions, TokenIds
from cd_lightning.llm.origin import StoredLlm
from cd_lightning.llm.passes import Passes
from cd_lightning.llm.prompts import Prompter, Texts
from cd_lightning.llm.sites import HEAD, Sites

PROMPTS_AT_ONCE = 128  # Each has a logit for the whole vocabulary.


class LocalSpeaker:
    """The prompts go the way of the probes' states, with shared prefixes and the self-check."""

    def __init__(
        self, options: LlmOptions, question: Question, texts: Sequence[Texts], device: torch.device
    ) -> None:
        self._origin, self._device = StoredLlm(options), device
        config, tokenizer = self._origin.config, self._origin.tokenizer()
        if architecture.is_encoder(config):
            raise InputError(f"{options.llm} is no decoder, and gives no next token. Ask another.")
        text, chat = architecture.text_config(config), bool(tokenizer.chat_template)
        prompter = Prompter(tokenizer, text, question.template, chat, options.max_tokens)
        prompts = prompter(texts)
        self._tokens = answer_tokens(tokenizer, question.answers)
        dtype = self._origin.dtype(device)
        self._spec = StateSpec(
            self._origin.fingerprint(), dtype, options.quantization, HEAD, "last", 1
        )
        self.questions = prompts.ids
        self.settings: dict[str, Any] = {
            "revision": self._origin.commit,
            "weights": self._spec.weights,
            "dtype": dtype,
            "quantization": options.quantization,
            "max_tokens": prompts.max_tokens,
        }
        speaker = [self._spec.weights, dtype, options.quantization, self._tokens]
        self.kept = KeptReplies(options.cache_dir, speaker)
        self.notices = [*self._origin.notices, *prompts.notices]
        if not chat:
            message = "The LLM has no chat template, so it got the bare prompt, and may not answer."
            self.notices.append(Notice("no_chat_template", message))

    def ask(self, questions: Sequence[TokenIds], advance: Callable[[int], object]) -> None:
        with without_casting_notes(), self._origin.running(self._spec, self._device) as running:
            llm = running.tower
            batcher = Batcher(llm, Passes(llm, Sites(llm, HEAD, 1), "last", PROMPTS_AT_ONCE), True)
            for batch in batcher.batches(questions):
                if not batch.prompts:
                    continue
                odds = _next_token(llm, batch.states[:, 0])
                check_finite(odds, self._spec.dtype)
                sums = torch.stack([odds[:, tokens].sum(1) for tokens in self._tokens], dim=1)
                for prompt, probabilities in zip(batch.prompts, sums.tolist(), strict=True):
                    self.kept.add(prompt, Reply(probabilities=probabilities))
                advance(len(batch.prompts))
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


@torch.no_grad()
@exact_products()
def _next_token(llm: Any, states: Tensor) -> Tensor:
    """[prompts, width] -> probabilities: [prompts, vocabulary].

    The states take one token's place at the head, so that the model's own caps and scales follow.
    """

    def instead(_: object, given: tuple[Tensor, ...]) -> Tensor:
        return states[None].to(given[0])

    token = torch.zeros(1, 1, dtype=torch.long, device=architecture.input_device(llm))
    with llm.get_output_embeddings().register_forward_pre_hook(instead):
        logits: Tensor = llm(input_ids=token, use_cache=False).logits[0]
    return logits.cpu().double().softmax(-1)
