"""Scores candidate answers to a prompt, from the states that enter the LLM's head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cd_lightning.llm.architecture import input_device
from cd_lightning.llm.hooks import plain_pass, replaced_forward
from cd_lightning.llm.token_ids import TokenIds

ROWS_AT_ONCE = 128  # Few, since each row has a logit for every token of the vocabulary.


def logits_of(llm: Any, states: Tensor, tokens: Sequence[int] | None = None) -> Tensor:
    """Applies the LM head: states, [rows, width] -> float64 logits, [rows, vocabulary or `tokens`].

    The model runs on one dummy token, and `states` replace that token's input to the head. So any
    cap or scale that the model applies to its logits is applied here too.
    """
    head = llm.get_output_embeddings()
    forward = head.forward

    def head_on_states(dummy_states: Tensor) -> Tensor:
        inputs = states[None].to(dummy_states)
        if tokens is None:
            return forward(inputs)  # type: ignore[no-any-return]
        bias = None if head.bias is None else head.bias[list(tokens)]
        return nn.functional.linear(inputs, head.weight[list(tokens)], bias)

    with replaced_forward(head, head_on_states):
        logits: Tensor = plain_pass(llm, [0], input_device(llm)).logits[0]
    return logits.cpu().double()


def likeliest_tokens(llm: Any, states: Sequence[Tensor]) -> list[int]:
    """Each prompt's likeliest next token. The first of its `states`, [any, width], is read."""
    at_ends = torch.stack([own[0] for own in states])
    parts = (logits_of(llm, rows).argmax(1) for rows in at_ends.split(ROWS_AT_ONCE))
    return torch.cat(list(parts)).tolist()


def answer_prefixes(answers: Sequence[TokenIds]) -> list[TokenIds]:
    """All proper prefixes of the answers, including the empty one.

    To score the answers, the head is read once after the prompt plus each of these stems.
    """
    return sorted({each[:end] for each in answers for end in range(len(each))})


class AnswerScorer:
    """Turns the head's inputs into answers' log-probabilities, up to a constant for each row."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._can_slice_head: bool | None = None

    def scores(
        self, states: Sequence[Tensor], answers: Sequence[Sequence[TokenIds]]
    ) -> list[Tensor]:
        """Each prompt's scores, [trials, answers], from its states, [trials × prefixes, width].

        A trial, such as an edit, has a state for each of the `answer_prefixes`. Each use of the
        head costs a pass of the model, so all answers of one token share one.
        """
        short = [at for at, own in enumerate(answers) if all(len(each) == 1 for each in own)]
        found = {}
        if short:
            tokens = sorted({answer for at in short for answer in answers[at]})
            together = self._scores(torch.cat([states[at] for at in short]), tokens)
            parts = together.split([len(states[at]) for at in short])
            for at, part in zip(short, parts, strict=True):
                found[at] = part[:, [tokens.index(answer) for answer in answers[at]]]
        return [
            found[at] if at in found else self._scores(states[at], answers[at])
            for at in range(len(answers))
        ]

    def _scores(self, states: Tensor, answers: Sequence[TokenIds]) -> Tensor:
        stems = answer_prefixes(answers)
        # Answers of one token share the softmax's divisor, so only their own logits are needed.
        if len(stems) == 1:
            first_tokens = [each[0] for each in answers]
            if self._can_slice_head is None:
                self._can_slice_head = self._sliced_head_agrees(states[:4], first_tokens)
            if self._can_slice_head:
                return logits_of(self._llm, states, first_tokens)
        scores = []
        for rows in states.split(len(stems) * max(1, ROWS_AT_ONCE // len(stems))):
            log_probs = logits_of(self._llm, rows).log_softmax(-1)
            log_probs = log_probs.unflatten(0, (-1, len(stems)))  # [trials, stems, vocabulary]
            by_answer = []
            for answer in answers:
                own_stems = [stems.index(answer[:end]) for end in range(len(answer))]
                by_answer.append(log_probs[:, own_stems, list(answer)].sum(1))
            scores.append(torch.stack(by_answer, dim=1))
        return torch.cat(scores)

    def _sliced_head_agrees(self, states: Tensor, tokens: list[int]) -> bool:
        """Whether the head's rows for `tokens` alone give the same logits as the whole head.

        states: [rows, width].
        """
        head = self._llm.get_output_embeddings()
        if type(head) is not nn.Linear or "forward" in vars(head):
            return False
        whole = logits_of(self._llm, states)[:, tokens]
        tolerance = 8 * torch.finfo(states.dtype).eps
        try:
            sliced = logits_of(self._llm, states, tokens)
        except (RuntimeError, IndexError):  # What follows the head may need the whole vocabulary.
            return False
        if sliced.shape != whole.shape:
            return False
        return sliced.allclose(whole, rtol=tolerance, atol=max(tolerance, 1e-4))
