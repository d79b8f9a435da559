"""The answers that an LLM could go on with: their tokens, and the head that scores them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cd_lightning.base.devices import exact_inference
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import shown
from cd_lightning.llm.architecture import input_device
from cd_lightning.llm.hooks import replaced_forward
from cd_lightning.llm.prompts import TokenIds

ROWS_AT_ONCE = 128  # Each has a logit for the whole vocabulary.


def continuations(tokenizer: Any, answers: Sequence[str]) -> list[TokenIds]:
    """Each answer's tokens as they follow a prompt, where a tokenizer puts no space before them."""

    def tokens(text: str) -> TokenIds:
        return tuple(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    found: list[TokenIds] = []
    for answer in answers:
        before = tokens(context := "The" if answer[0].isspace() else "The\n")
        whole = tokens(context + answer)
        own = whole[len(before) :] if whole[: len(before)] == before else tokens(answer)
        if not own or own in found:
            twin = f'those of "{shown(answers[found.index(own)])}"' if own else "none"
            raise InputError(
                f'The tokens of the answer "{shown(answer)}" are {twin}. Give each label an answer '
                "of its own in --data.answers."
            )
        found.append(own)
    return found


def logits_of(llm: Any, states: Tensor, tokens: Sequence[int] | None = None) -> Tensor:
    """The head's input, [rows, width] -> float64 logits: [rows, vocabulary or those `tokens`].

    The states take one token's place at the head, so that the model's own caps and scales follow.
    """
    head, device = llm.get_output_embeddings(), input_device(llm)
    forward = head.forward

    def instead(given: Tensor) -> Tensor:
        own = states[None].to(given)
        if tokens is None:
            return forward(own)  # type: ignore[no-any-return]
        bias = None if head.bias is None else head.bias[list(tokens)]
        return nn.functional.linear(own, head.weight[list(tokens)], bias)

    token = torch.zeros(1, 1, dtype=torch.long, device=device)
    with exact_inference(device), replaced_forward(head, instead):
        logits: Tensor = llm(input_ids=token, use_cache=False).logits[0]
    return logits.cpu().double()


class AnswerScorer:
    """Turns the head's inputs into the answers' log-probabilities, up to a constant for each row.

    Attributes:
        stems: What follows the prompt at each place that is read: the answers' proper beginnings.
    """

    def __init__(self, llm: Any, answers: Sequence[TokenIds]) -> None:
        self._llm, self._answers = llm, answers
        self.stems = sorted({each[:end] for each in answers for end in range(len(each))})
        self._can_pick: bool | None = None

    def scores(self, states: Tensor) -> Tensor:
        """[rows, stems, width] -> [rows, answers]."""
        if len(self.stems) == 1:  # All answers share the softmax's divisor, so it is not needed.
            firsts = [each[0] for each in self._answers]
            if self._can_pick is None:
                self._can_pick = self._picks_rightly(states[:4, 0], firsts)
            if self._can_pick:
                return logits_of(self._llm, states[:, 0], firsts)
        scores = []
        for some in states.split(max(1, ROWS_AT_ONCE // len(self.stems))):
            logs = (
                logits_of(self._llm, some.flatten(0, 1))
                .log_softmax(-1)
                .unflatten(0, some.shape[:2])
            )
            sums = [
                sum(logs[:, self.stems.index(each[:at]), token] for at, token in enumerate(each))
                for each in self._answers
            ]
            scores.append(torch.stack(sums, dim=1))  # type: ignore[arg-type]
        return torch.cat(scores)

    def _picks_rightly(self, states: Tensor, tokens: list[int]) -> bool:
        """Whether a few rows of the head's weights give the logits that all of them do."""
        head = self._llm.get_output_embeddings()
        if type(head) is not nn.Linear or "forward" in vars(head):
            return False
        whole, tolerance = (
            logits_of(self._llm, states)[:, tokens],
            8 * torch.finfo(states.dtype).eps,
        )
        try:
            picked = logits_of(self._llm, states, tokens)
        except (RuntimeError, IndexError):  # What follows the head may need the whole vocabulary.
            return False
        return picked.shape == whole.shape and picked.allclose(
            whole, tolerance, max(tolerance, 1e-4)
        )
