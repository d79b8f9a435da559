"""Scores candidate answers to a prompt, from the states that enter the LLM's head."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from cd_lightning.base.devices import to_device
from cd_lightning.llm.hooks import plain_pass, replaced_forward
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.token_ids import TokenIds

ROWS_AT_ONCE = 256  # Few, since each row has a logit for every token of the vocabulary.


def answer_prefixes(answers: Sequence[TokenIds]) -> list[TokenIds]:
    """All proper prefixes of the answers, including the empty one.

    To score the answers, the head is read once after the prompt plus each of these stems.
    """
    return sorted({each[:end] for each in answers for end in range(len(each))})


class AnswerScorer:
    """Applies the LM head to states. Only the tokens that are asked for leave its device."""

    def __init__(self, llm: LoadedLlm) -> None:
        self._llm = llm
        self._head = llm.tower.get_output_embeddings()
        self._can_slice_head: bool | None = None
        self._body_output: list[Any] = []

    def scores(
        self, states: Sequence[Tensor], answers: Sequence[Sequence[TokenIds]]
    ) -> list[Tensor]:
        """Each prompt's scores, [trials, answers], from its states, [prefixes × trials, width].

        A score is a log-probability, up to a constant for each trial. A trial, such as an edit,
        has a state for each of the `answer_prefixes`. All answers of one token are scored at once.
        """
        short = [at for at, own in enumerate(answers) if all(len(each) == 1 for each in own)]
        found = {}
        if short:
            tokens = sorted({token for at in short for (token,) in answers[at]})
            together = self._of_single_tokens(torch.cat([states[at] for at in short]), tokens)
            parts = together.split([len(states[at]) for at in short])
            for at, part in zip(short, parts, strict=True):
                found[at] = part[:, [tokens.index(token) for (token,) in answers[at]]]
        return [
            found[at] if at in found else self._of_several_tokens(states[at], answers[at])
            for at in range(len(answers))
        ]

    def log_probs(self, states: Tensor, tokens: Sequence[int]) -> Tensor:
        """states: [rows, width] -> [rows, tokens], in float64 and on the CPU."""
        parts = []
        for rows in states.split(ROWS_AT_ONCE):
            logits = self._logits(rows)
            columns = to_device(torch.tensor(tokens), logits.device)
            wide = torch.promote_types(logits.dtype, torch.float32)
            parts.append(logits.log_softmax(1, wide).index_select(1, columns))
        return torch.cat(parts).cpu().double()

    def likeliest_tokens(self, states: Sequence[Tensor]) -> list[int]:
        """Each prompt's likeliest next token. The first of its `states`, [any, width], is read."""
        at_ends = torch.stack([own[0] for own in states])
        parts = [self._logits(rows).argmax(1) for rows in at_ends.split(ROWS_AT_ONCE)]
        return torch.cat(parts).tolist()

    def _of_single_tokens(self, states: Tensor, tokens: list[int]) -> Tensor:
        """Answers of one token share the softmax's divisor, so only their own logits are needed."""
        if self._can_slice_head is None:
            self._can_slice_head = self._sliced_head_agrees(states[:4], tokens)
        if not self._can_slice_head:
            return self.log_probs(states, tokens)
        return self._logits(states, tokens).cpu().double()

    def _of_several_tokens(self, states: Tensor, answers: Sequence[TokenIds]) -> Tensor:
        stems = answer_prefixes(answers)
        tokens = sorted({token for answer in answers for token in answer})
        log_probs = self.log_probs(states, tokens).view(len(stems), -1, len(tokens))
        by_answer = []
        for answer in answers:
            own_stems = [stems.index(answer[:end]) for end in range(len(answer))]
            by_answer.append(log_probs[own_stems, :, list(map(tokens.index, answer))].sum(0))
        return torch.stack(by_answer, dim=1)

    def _sliced_head_agrees(self, states: Tensor, tokens: list[int]) -> bool:
        """Whether the head's rows for `tokens` alone give the same logits as the whole head.

        states: [rows, width].
        """
        if type(self._head) is not nn.Linear or "forward" in vars(self._head):
            return False
        whole = self._logits(states)
        tolerance = 8 * torch.finfo(states.dtype).eps
        try:
            sliced = self._logits(states, tokens)
        except (RuntimeError, IndexError):  # What follows the head may need the whole vocabulary.
            return False
        if sliced.shape != (len(states), len(tokens)):
            return False
        return sliced.allclose(whole[:, tokens], rtol=tolerance, atol=max(tolerance, 1e-4))

    def _logits(self, states: Tensor, tokens: list[int] | None = None) -> Tensor:
        """states: [rows, width] -> logits on the device: [rows, vocabulary or `tokens`].

        The model is called on one dummy token, and `states` replace that token's input to the head.
        So any cap or scale that the model applies to its logits is applied here too. Its layers run
        only in the first call, whose output then stands for them.
        """
        head = self._head
        forward = head.forward

        def head_on_states(dummy_states: Tensor) -> Tensor:
            inputs = to_device(states[None], dummy_states.device).to(dummy_states.dtype)
            if tokens is None:
                return forward(inputs)  # type: ignore[no-any-return]
            bias = None if head.bias is None else head.bias[tokens]
            return nn.functional.linear(inputs, head.weight[tokens], bias)

        def body_once(*args: Any, **kwargs: Any) -> Any:
            self._body_output = self._body_output or [run_body(*args, **kwargs)]
            return self._body_output[0]

        with replaced_forward(head, head_on_states), ExitStack() as stack:
            if self._body is not None:
                run_body = self._body.forward
                stack.enter_context(replaced_forward(self._body, body_once))
            logits: Tensor = plain_pass(self._llm.tower, [0], self._llm.device).logits[0]
        return logits

    @cached_property
    def _body(self) -> nn.Module | None:
        """The innermost module that runs all layers, unless it holds the head too."""
        first_layer = self._llm.layers[0]
        for module in self._llm.tower.modules():
            lists = (each for each in module.children() if isinstance(each, nn.ModuleList))
            if any(first_layer in each for each in lists):
                return None if self._head in module.modules() else module
        return None
