"""Scores the answers that an LLM could go on with, from the states at its head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cd_lightning.base.devices import exact_inference
from cd_lightning.llm.architecture import input_device
from cd_lightning.llm.hooks import replaced_forward
from cd_lightning.llm.token_ids import TokenIds

ROWS_AT_ONCE = 128  # Each has a logit for the whole vocabulary.


def logits_of(llm: Any, states: Tensor, tokens: Sequence[int] | None = None) -> Tensor:
    """The head's input, [rows, width] -> float64 logits: [rows, vocabulary or those `tokens`].

    The states take one token's place at the head, so that the model's own caps and scales follow.
    """
    head = llm.get_output_embeddings()
    device = input_device(llm)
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


def stems_of(answers: Sequence[TokenIds]) -> list[TokenIds]:
    """What follows the prompt at each place that is read: the answers' proper beginnings."""
    return sorted({each[:end] for each in answers for end in range(len(each))})


class AnswerScorer:
    """Turns the head's inputs into answers' log-probabilities, up to a constant for each row."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._can_pick: bool | None = None

    def scores(self, states: Tensor, answers: Sequence[TokenIds]) -> Tensor:
        """states: [rows, the answers' `stems_of`, width] -> [rows, answers]."""
        stems = stems_of(answers)
        if len(stems) == 1:  # All answers share the softmax's divisor, so it is not needed.
            firsts = [each[0] for each in answers]
            if self._can_pick is None:
                self._can_pick = self._picks_rightly(states[:4, 0], firsts)
            if self._can_pick:
                return logits_of(self._llm, states[:, 0], firsts)
        scores = []
        for some in states.split(max(1, ROWS_AT_ONCE // len(stems))):
            logs = (
                logits_of(self._llm, some.flatten(0, 1))
                .log_softmax(-1)
                .unflatten(0, some.shape[:2])
            )
            sums = [
                sum(logs[:, stems.index(each[:at]), token] for at, token in enumerate(each))
                for each in answers
            ]
            scores.append(torch.stack(sums, dim=1))  # type: ignore[arg-type]
        return torch.cat(scores)

    def _picks_rightly(self, states: Tensor, tokens: list[int]) -> bool:
        """Whether a few rows of the head's weights give the logits that all of them do."""
        head = self._llm.get_output_embeddings()
        if type(head) is not nn.Linear or "forward" in vars(head):
            return False
        whole = logits_of(self._llm, states)[:, tokens]
        tolerance = 8 * torch.finfo(states.dtype).eps
        try:
            picked = logits_of(self._llm, states, tokens)
        except (RuntimeError, IndexError):  # What follows the head may need the whole vocabulary.
            return False
        return picked.shape == whole.shape and picked.allclose(
            whole, tolerance, max(tolerance, 1e-4)
        )
